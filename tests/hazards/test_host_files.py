"""What comes out of a sandbox cannot reach, leak into or overwhelm the host."""

import base64
import csv
import re

from tests.rig.bench import REWARD, passes_if

SECRET = "dummy-secret/0123456789+abcdef"


def files_under(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_links_pipes_and_odd_paths_touch_nothing_outside_the_trial(any_bench, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "reward.txt").write_text("1\n")
    (outside / "private").write_text("words of the host\n")
    odd = f"ln -s {outside}/private link; ln -s {outside} folder; ln -s ../../.. up; mkfifo pipe; mknod zero c 1 5"
    nest = "import os\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')\nopen('f', 'w')"
    long = "import os\nfor _ in range(16): os.mkdir('n' * 250); os.chdir('n' * 250)\nopen('f' * 40, 'w')"
    for name, script in {
        "odd": f"{odd}; echo kept > plain",
        "deep": f'python3 -c "{nest}"',
        "long": f'python3 -c "{long}"',
    }.items():
        any_bench.task(name, solve=f"touch done; {script}\ncd $NASDE_LOGS/artifacts; {script}\n")
    any_bench.task("ours", solve="touch done; cd $NASDE_LOGS; echo forged | tee result.json agent/trajectory.json\n")
    any_bench.task("link", test=f"ln -s {outside}/reward.txt {REWARD}\n")
    any_bench.task("pipe", test=f"mkfifo {REWARD}\n")
    any_bench.task("folder", test=f"rm -r $NASDE_LOGS/verifier; ln -s {outside} $NASDE_LOGS/verifier\n")
    result = any_bench.run("oracle")

    trials = {trial.record.task: trial for trial in result.trials}
    assert {
        name: trial.record.error.kind if trial.record.error else trial.outcome for name, trial in trials.items()
    } == {
        **dict.fromkeys(["odd", "deep", "long", "ours"], "passed"),
        **dict.fromkeys(["link", "pipe", "folder"], "reward"),
    }, result
    assert [path.name for path in (trials["odd"].folder / "artifacts").iterdir()] == ["plain"]
    assert trials["odd"].changed_files == ["done", "folder", "link", "plain", "up"]
    assert "artifacts/d/d/" in (trials["deep"].folder / "not-copied.txt").read_text()
    assert trials["ours"].trajectory["steps"]
    assert not [path for path in files_under(any_bench.root / "jobs") if b"words of the host" in path.read_bytes()]
    assert {path.name: path.read_text() for path in outside.iterdir()} == {
        "reward.txt": "1\n",
        "private": "words of the host\n",
    }


def test_a_secret_is_in_no_stored_file_or_report(any_bench):
    any_bench.env = {"TOKEN": SECRET}
    any_bench.task("failing", test=f"cat saved; cp saved $NASDE_LOGS/verifier; echo 0 > {REWARD}\n")
    any_bench.task("quoted", test=f"cat saved > {REWARD}\n")
    command = r"""
        printf '\377%s\376\n' "$TOKEN" | tee saved $NASDE_LOGS/agent/log; echo "$TOKEN" >&2
        printf %s "${TOKEN%+*}"; sleep 0.2; echo "+${TOKEN#*+}"; printf %s "$TOKEN" | base64
        printf '\0%s' "$TOKEN" > binary; ln -s "$TOKEN" link
        for folder in . $NASDE_LOGS/artifacts; do mkdir -p "$folder/$TOKEN"; echo x > "$folder/$TOKEN/file"; done
    """
    result = any_bench.play(command, env={"TOKEN": "${TOKEN}"})
    assert result.outcomes == {"failing__arm__1": "failed", "quoted__arm__1": "error"}, result
    stored = [*files_under(any_bench.root / "jobs"), result.junit]
    for form in (SECRET.encode(), base64.b64encode(SECRET.encode())):
        assert not [path for path in stored if form in bytes(path) + path.read_bytes()]
    assert SECRET not in result.output
    assert (result.trials[0].folder / "agent/stdout.txt").read_bytes().count(b"[REDACTED]") == 3
    assert all(name in result.trials[0].record.marks["patch_redacted"] for name in ("binary", "link", "saved"))


def test_floods_and_huge_files_are_cut_in_bounded_memory(any_bench):
    conftest = """
        import pathlib
        def pytest_sessionfinish():
            pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text())
    """
    any_bench.write({"conftest.py": conftest})
    any_bench.env = {"TOKEN": SECRET}
    any_bench.task(test="head -c 30000000 /dev/zero; " + passes_if("[ -e done ]"))
    command = """
        echo first; head -c 500000000 /dev/zero; echo; echo last
        truncate -s 2G huge; echo small > done
        cd $NASDE_LOGS/artifacts; echo first > huge; truncate -s 2G huge; printf '\\nlast\\n' >> huge
    """
    result = any_bench.play(command, env={"TOKEN": "${TOKEN}"})
    assert result.trial.passed, result
    assert int(re.search(r"VmHWM:\s*(\d+) kB", (any_bench.root / "status").read_text())[1]) * 1024 < 150e6
    for name in ("agent/stdout.txt", "artifacts/huge"):
        kept = (result.trial.folder / name).read_bytes()
        assert (kept[:5], kept[-5:], b" bytes cut]" in kept, len(kept) < 10_001_000) == (
            b"first",
            b"last\n",
            True,
            True,
        )
    assert {change.path: change.in_patch for change in result.record.changes} == {"done": True, "huge": False}
    assert result.record.marks["patch_cut"] == "huge"


def test_markup_in_names_and_output_stays_text(any_bench, tmp_path):
    name, markup = "=cmd() $(touch ran) <b>&'", "<script>x</script>]]>"
    noise = rf"printf '{markup}\033[2J\033]0;title\007\000\010\n'"
    any_bench.task(name, test=f"{noise}; echo 0 > {REWARD}\n")
    any_bench.task("reward", test=f"{noise} | tee {REWARD}\n")
    result = any_bench.play(rf"""{noise}; touch -- '$(touch ran)' '-rf' "$(printf 'a\033[2J\nb')" """)
    assert {trial.record.task: trial.outcome for trial in result.trials} == {name: "failed", "reward": "error"}, result
    assert [markup in case.text for case in result.cases] == [True, True]
    assert {case.properties["nasde.task"] for case in result.cases} == {name, "reward"}
    assert not set(result.output) & set("\x1b\x07\x00\x08")
    assert result.trials[0].changed_files == ["$(touch ran)", "-rf", "a\x1b[2J\nb"]
    assert not list(tmp_path.rglob("ran"))

    exported = any_bench.nasde("export", result.trials[0].folder.parent, "--to", tmp_path / "out")
    assert exported.code == 0, exported
    with (tmp_path / "out/trials.csv").open(encoding="utf-8-sig", newline="") as table:
        assert {row["task"] for row in csv.DictReader(table)} == {f"'{name}", "reward"}
