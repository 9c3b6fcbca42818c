import pytest

from pytest_nasde.cli import main
from tests.rig.opik_server import OpikServer

SHOWS_SETTINGS = 'echo "$NASDE_MODEL $NASDE_EFFORT"; touch done'


def test_flags_reach_pytest_and_tasks_are_selected_exactly(bench, tmp_path):
    for name in ("fix", "fix-more", "other one"):
        bench.task(name)
    bench.variant("arm", command=SHOWS_SETTINGS)
    flags = ["--variant", "arm", "--tasks", "fix,other one", "--model", "m", "--effort", "low", "--timeout", 60]
    flags += ["--attempts", 2, "--workers", 2, "--without-eval", "--harbor-env", "local"]
    result = bench.nasde("run", "-C", "bench", *flags, "--", "--junitxml", "out.xml", cwd=tmp_path)
    assert result.code == 0, result
    ran = sorted((t.record.task, t.record.attempt, t.record.agent.reply.strip()) for t in result.trials)
    assert ran == [(task, attempt, "m low") for task in ("fix", "other one") for attempt in (1, 2)]
    assert "2 workers" in result.output
    assert (tmp_path / "out.xml").is_file()


def test_the_default_variant_runs_and_a_marker_narrows_the_tasks(bench):
    for name in ("a", "b", "c"):
        bench.task(name)
    bench.configure(defaults={"variant": "nop"})
    bench.write({"test_ordinary.py": "def test_it(): pass\n"})
    result = bench.nasde("run", "--tasks", "a,b", "--", "-m", 'not nasde(task="a")')
    assert (result.code, result.outcomes) == (1, {"b__nop__1": "failed"}), result


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-n", "3"], "--attempts N or --workers N"),
        (["-n3"], "--attempts N or --workers N"),
        (["--max-concurrent-eval", "5"], "--workers N"),
        (["--job-suffix", "x"], "--nasde-jobs-dir"),
        (["--tasks", "fixx"], "no task 'fixx'; did you mean 'fix'?"),
        (["--variant", "nop", "tasks/fix"], "tasks with --tasks"),
        ([], "no variant was chosen"),
    ],
)
def test_what_has_no_meaning_is_refused_before_any_trial(bench, capsys, flags, message):
    bench.task("fix")
    assert main(["run", "-C", str(bench.root), *flags]) == 4
    assert message in capsys.readouterr().err
    assert not bench.stored()


def test_run_and_eval_upload_with_opik(bench):
    bench.task()
    with OpikServer() as opik:
        bench.env = {"OPIK_URL_OVERRIDE": opik.url, "OPIK_API_KEY": "dummy", "OPIK_SENTRY_ENABLE": "false"}
        bench.env["OPIK_ANALYTICS_ENABLE"] = "false"
        assert bench.nasde("run", "--variant", "oracle").code == 0
        assert not opik.requests
        result = bench.nasde("eval", "latest", "--with-opik")
        assert (result.code, len(opik.all("traces"))) == (0, 1), result
        result = bench.nasde("run", "--variant", "oracle", "--with-opik")
        assert (result.code, len(opik.all("traces"))) == (0, 2), result
