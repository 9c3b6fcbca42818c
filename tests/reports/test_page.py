"""The HTML report in a real browser, and the Markdown report."""

import html
import json
import os
import re
import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from pytest_nasde.comparison.observations import arms_of
from pytest_nasde.reports.charts import scatter
from pytest_nasde.reports.markdown import escaped
from tests.comparison.simulation import observation
from tests.reviewers.rubric import DIMENSIONS, verdict
from tests.rig.bench import KEY, Bench, passes_if
from tests.rig.model import Say, ScriptedModel
from tests.rig.parts import require, require_sandbox

HOSTILE = "<script>document.title='run'<\\script><img src=x onerror=alert(1)>]]>{{7*7}}"
CLOSING = "</pre></details></style><h1>injected</h1>\x1b[31m\x07"
TASK = "<i>a|b **c** [d](e) @team"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    require_sandbox("local")
    bench = Bench(tmp_path_factory.mktemp("report") / "bench")
    bench.write({"assessment_dimensions.json": DIMENSIONS, "app/hostile": HOSTILE + CLOSING})
    for name in (TASK, "b", "c"):
        test = "cat hostile; " + passes_if("[ -e done ]")
        bench.task(name, test=test, instruction=HOSTILE, files={"assessment_criteria.md": "Be fair."})
    bench.variant("good", command="touch done")
    bench.variant("<b>bad", command="cat hostile | tee conftest.py")
    with ScriptedModel() as model:
        reply = verdict(clarity=5, scope=15)
        reply["dimensions"]["clarity"]["reasoning"] = HOSTILE + CLOSING
        model.script(Say(json.dumps(reply)))
        bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
        outputs = ("--nasde-html=out/report.html", "--nasde-markdown=out/report.md", "--nasde-eval-repetitions=1")
        result = bench.run("<b>bad", "--nasde-baseline=good", "--nasde-attempts=2", *outputs)
    assert (result.code, len(result.trials)) == (1, 12), result
    return bench


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(None if program else "no Chromium is on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program, args=quiet, env={**os.environ})


def test_the_page_leads_with_the_verdict_and_hostile_text_stays_text(run, browser):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    address = (run.root / "out/report.html").as_uri()
    page.goto(address)
    assert page.locator("h1").all_inner_texts() == ["Gate failed, <b>bad against good: worse in pass rate"]
    assert page.locator("script, img").count() == 0
    assert page.locator(".forest .worse").first.inner_text().split()[:5] == ["pass", "rate", "100%", "→", "0%"]
    assert page.locator(".grid td:first-child").all_inner_texts() == [TASK, "b", "c"]
    assert (page.locator(".grid a.failed.marked").count(), page.locator(".bar").count()) == (6, 4)

    page.locator(".grid a.failed").first.click()
    trial = page.locator(".trial[open]")
    assert trial.locator("summary").first.inner_text().startswith(f"failed {TASK}")
    for label in ("Diff", "Test output", "Trajectory"):
        trial.locator("summary", has_text=label).click()
    for label in ("Reviews", "Diff", "Test output", "Trajectory"):
        assert HOSTILE + "</pre></details>" in trial.locator("details", has_text=label).inner_text()
    assert "the agent changed existing tests or test-runner settings (conftest.py)" in trial.inner_text()
    assert requests == [address]


def test_the_page_fits_a_phone_in_light_and_dark(run, browser):
    colours = set()
    for scheme in ("light", "dark"):
        page = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme=scheme)
        page.goto((run.root / "out/report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def rendered(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


def test_markdown_holds_the_verdict_and_only_our_own_markup(run):
    page = rendered((run.root / "out/report.md").read_text())
    assert "<strong>Gate failed, &lt;b&gt;bad against good: worse in pass rate</strong>" in page
    assert "<td>&lt;i&gt;a|b **c** [d](e) @\u200bteam</td>" in page
    ours = {"h2", "p", "strong", "ul", "li", "table", "thead", "tbody", "tr", "th", "td", "details", "summary"}
    assert set(re.findall(r"<(\w+)", page)) == ours


@pytest.mark.parametrize(
    "text", ["# a", "- a", "1. a", "`a`", "![a](b)", "~~a~~", "&amp;", "a\n\n> b", "<a@b.c>", "\\*a*"]
)
def test_escaped_markdown_is_one_plain_line(text):
    page = rendered(f"- {escaped(text)}")
    assert re.findall(r"<(\w+)", page) == ["ul", "li"]
    assert text.replace("\n", "\\n") in html.unescape(page).replace("\u200b", "")


def test_nasde_report_makes_the_same_report_from_the_stored_job(run):
    assert run.nasde("report", "latest", "--baseline=good", "--markdown=again.md", "--html=again.html").code == 0
    stored, live = ((run.root / name).read_text().splitlines() for name in ("again.md", "out/report.md"))
    assert sorted(stored) == sorted(live)
    assert run.nasde("report", "latest").code == 0
    assert "6 of 12 trials passed" in next(run.root.glob("jobs/*/report.html")).read_text()


def test_a_report_path_that_cannot_be_written_is_found_before_any_trial(run):
    result = run.run("good", "--nasde-html=tasks", "--nasde-markdown=nasde.toml/report.md", "--nasde-without-eval")
    assert (result.code, result.trials, result.output.count("a report cannot be written there")) == (4, [], 2)


def test_the_pareto_front_leaves_out_what_costs_more_for_less():
    variants = {"cheap": (0.5, 1), "wasteful": (0.4, 2), "best": (0.9, 3)}
    arms = arms_of(observation(scores={"d": s}, variant=name, cost_usd=cost) for name, (s, cost) in variants.items())
    assert [(p.variant, p.on_front) for p in scatter(arms).points] == [
        ("cheap", True),
        ("wasteful", False),
        ("best", True),
    ]
