from tests.rig.bench import KEY, REPOSITORY
from tests.rig.model import Mcp, Say, Shell, UseSkill
from tests.rig.parts import require_agent


def test_real_claude_code_uses_the_examples_skill_and_plugin(docker_bench, model):
    require_agent("claude")
    lines = [{"quantity": 1, "unit_cents": 105, "tax_percent": 10}] * 2
    model.script(
        UseSkill("change-book-format"),
        Shell("cat .claude/skills/change-book-format/references/first-book.json"),
        UseSkill("invoicer-kit:check-totals"),
        Mcp("plugin_invoicer-kit_calculator", "invoice_totals", {"lines": lines}),
        Say("Finished."),
    )
    docker_bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    options = ("--nasde-sandbox=docker", f"--nasde-jobs-dir={docker_bench.root}/jobs", "-p", "no:cacheprovider")
    options += ("--nasde-without-eval",)
    result = docker_bench.run("equipped", REPOSITORY / "example_benchmark/tasks/extract-totals", *options)

    assert (result.record.error, result.trial.changed_files) == (None, []), result
    expected = (
        "Be careful with money.",
        "Give each new key",
        '"issued_on"',
        "as literals",
        "net 210, tax 21, total 231",
    )
    assert [text for text in expected if text not in model.requests[-1].text] == []
    assert {part.name: (part.loaded, part.uses) for part in result.record.treatment.parts} == {
        "change-book-format": ("yes", 1),
        "invoicer-kit:check-totals": ("yes", 1),
        "calculator": ("yes", 1),
        "invoicer-kit": ("yes", None),
    }
