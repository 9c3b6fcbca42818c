"""Files as people save them."""

import hashlib

import pytest

from tests.rig.bench import REWARD, Bench, passes_if
from tests.rig.parts import BARE_IMAGE, IMAGE


def on_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def test_windows_files_and_odd_names_work_under_a_path_with_spaces(any_bench, tmp_path):
    bench = Bench(tmp_path / "my bench's (new)" / "bench é", any_bench.sandbox)
    for name, shebang in {"Café au lait": "", "bash": "#!/bin/bash -eu\n", "sh": "#!/bin/sh\n"}.items():
        bashism = "" if name == "sh" else "[[ a == a ]] || exit\n"
        test = on_windows(shebang + bashism + passes_if("[ -e done ]"))
        bench.task(name, test=test, solve=on_windows(f"{shebang}touch done\n"), instruction=on_windows("a\nb\n"))
    bench.variant(
        "Thé vert",
        command="[ \"$(tr -d '\\n')\" = ab ] && touch done",
    )
    for path in bench.root.rglob("*.toml"):
        path.write_bytes(on_windows(path.read_text()))
    result = bench.run("oracle,Thé vert")
    assert [trial.outcome for trial in result.trials] == ["passed"] * 6, result
    assert "Café au lait" in {case.properties["nasde.task"] for case in result.cases}


def test_an_instruction_arrives_whole_and_as_text(any_bench):
    for name, text in {"long": "é line\n" * 40_000 + "end", "dash": "--help $(exit) `x` '", "slash": "/clear"}.items():
        digest = hashlib.sha256(text.encode()).hexdigest()
        any_bench.task(name, instruction=text, test=passes_if(f'printf %s "$(cat got)" | sha256sum | grep {digest}'))
    result = any_bench.play("cat > got")
    assert [trial.outcome for trial in result.trials] == ["passed"] * 3, result


@pytest.mark.parametrize("workers", [(), ("-n", "2")])
def test_every_broken_task_is_named_before_any_trial(bench, workers):
    bench.task("good")
    bench.task("misspelt", agent={"timeout_secs": 2})
    bench.task("negative", agent={"timeout_sec": -5})
    bench.task("word", verifier={"timeout_sec": "ten"})
    bench.task("empty", instruction=" \n")
    bench.task("wide", instruction="Do it.".encode("utf-16"))
    result = bench.run("oracle", *workers)
    assert (result.code, result.trials) == (4, []), result
    files = [
        "misspelt/task.toml",
        "negative/task.toml",
        "word/task.toml",
        "empty/instruction.md",
        "wide/instruction.md",
    ]
    assert [
        part for part in (*files, "timeout_secs", "verifier.timeout_sec", "UTF-8") if part not in result.output
    ] == []


def test_unusual_images_work(docker_bench):
    images = {
        "user": (f"FROM {IMAGE}\nWORKDIR /app\nRUN chown nobody .\nUSER nobody", '[ "$(id -un)" = nobody ]'),
        "bare": (f"FROM {BARE_IMAGE}\nWORKDIR /app", "true"),
        "exits": (f'FROM {BARE_IMAGE}\nWORKDIR /app\nENTRYPOINT ["false"]', "true"),
        "service": (
            f'FROM {BARE_IMAGE}\nWORKDIR /app\nENTRYPOINT ["sh", "-c", "sleep 777 & exec \\"$@\\"", "-"]',
            "ps | grep 'sleep 77[7]'",
        ),
    }
    for name, (dockerfile, condition) in images.items():
        test = f"#!/bin/bash\necho 0 > {REWARD}\n" + passes_if(f"[ -e done ] && {condition}")
        docker_bench.task(name, test=test, files={"environment/Dockerfile": dockerfile}, nasde=None)
    result = docker_bench.run("oracle")
    assert [(trial.outcome, trial.record.marks) for trial in result.trials] == [("passed", {})] * 4, result
