import re

from tests.rig.bench import REPOSITORY, write


def test_the_manuals_own_sandbox_passes_the_contract_and_runs_a_trial(docker_bench, tmp_path):
    sandbox, contract = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-sandbox.md").read_text(), re.DOTALL)
    project = write(tmp_path / "project", {"boxes.py": sandbox, "test_boxes.py": contract})
    result = docker_bench.pytest(cwd=project)
    assert (result.code, len(result.cases) > 20) == (0, True), result.output

    docker_bench.write({"boxes.py": sandbox})
    docker_bench.task()
    record = docker_bench.run("oracle", "--nasde-sandbox=boxes:Boxes").record
    assert (record.outcome, record.sandbox) == ("passed", "boxes")
