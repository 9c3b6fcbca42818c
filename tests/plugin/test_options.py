import pytest


@pytest.mark.parametrize("option", ["attempts=0", "timeout=nan", "model=", "sandbox=dokcer", "jobs-dir=nasde.toml/x"])
def test_a_bad_value_is_refused_by_name(bench, option):
    bench.task()
    result = bench.run("oracle", f"--nasde-{option}")
    assert (result.code, result.trials) == (4, []), result
    assert f"--nasde-{option.partition('=')[0]}" in result.output.strip().partition("ERROR")[2]


def test_options_override_the_files(bench, tmp_path):
    bench.task()
    bench.variant(command='[ "$NASDE_MODEL $NASDE_EFFORT" = "big high" ] && touch done; sleep 600', model="small")
    bench.write({"pyproject.toml": "[tool.pytest]\nnasde_junit_properties = false\nnasde_progress_sec = 0\n"})
    overrides = ["--nasde-model=big", "--nasde-effort=high", "--nasde-timeout=2", f"--nasde-jobs-dir={tmp_path}/out"]
    result = bench.pytest("--nasde-all-variants", *overrides)
    assert [(case.outcome, case.properties) for case in result.cases] == [("passed", {})], result
    assert "ran out of time" in result.output
    assert len(list(tmp_path.glob("out/*/*/result.json"))) == 1
