"""Where a reviewer's and `nasde mine --describe`'s credentials go."""

import pytest

from pytest_nasde.agents.claude.login import api_login
from pytest_nasde.agents.models import AGENT_MODELS, CHATGPT_REVIEW_MODEL, CLAUDE_REVIEW_MODEL, CODEX_REVIEW_MODEL
from pytest_nasde.authoring.mining.instruction import Describer
from pytest_nasde.benchmark.project import load_project
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.results.pricing import price
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.reviewers.anthropic import client_for
from pytest_nasde.reviewers.registry import choose_reviewer
from tests.agents.test_codex import saved_login, token
from tests.reviewers.rubric import add_rubric, answer, verdict
from tests.rig.bench import KEY, Bench
from tests.rig.model import Call, ScriptedModel
from tests.rig.parts import require_agent

TOKEN = "token-for-the-gateway"
GATEWAY = "https://gateway.test"


def behind_gateway(provider, url):
    return {
        f"CLAUDE_CODE_USE_{provider}": "1",
        f"CLAUDE_CODE_SKIP_{provider}_AUTH": "1",
        f"ANTHROPIC_{provider}_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": TOKEN,
        "ANTHROPIC_CUSTOM_HEADERS": "X-Team: header-for-the-gateway",
        "ANTHROPIC_VERTEX_PROJECT_ID": "team",
        "CLOUD_ML_REGION": "us-east5",
        "AWS_REGION": "us-east-1",
    }


def project_with(bench, variables, **evaluation):
    bench.configure(evaluation=evaluation)
    bench.write({".env": "".join(f'{name}="{value}"\n' for name, value in variables.items())})
    return load_project(bench.root, Findings())


@pytest.mark.parametrize("provider", ["BEDROCK", "VERTEX"])
def test_a_gateways_token_reviews_through_that_gateway(bench, model, provider):
    require_agent("claude")
    bench.task()
    add_rubric(bench)
    model.script(Call("StructuredOutput", verdict(clarity=5, scope=15)))
    with ScriptedModel() as anthropic:
        bench.env = behind_gateway(provider, model.url) | {"ANTHROPIC_BASE_URL": anthropic.url}
        result = bench.play("touch done", "--nasde-eval-repetitions=1")
    assert (anthropic.requests, result.trial.score) == ([], 0.5), result
    assert model.requests[0].headers["authorization"] == f"Bearer {TOKEN}"


def test_beside_a_gateway_a_key_goes_to_anthropic_alone(bench, model):
    bench.task()
    add_rubric(bench)
    model.script(answer(clarity=5, scope=15))
    bench.env = behind_gateway("BEDROCK", GATEWAY) | {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": KEY}
    bench.env["ANTHROPIC_CUSTOM_HEADERS"] += f"\nauthorization: Bearer {TOKEN}"
    result = bench.play("touch done", "--nasde-eval-repetitions=1")
    assert result.trial.score == 0.5, result
    assert KEY in str(model.requests[0].headers)
    assert "for-the-gateway" not in str(model.requests[0].headers)


def test_a_gateways_token_in_the_place_of_a_key_is_not_sent_to_anthropic():
    with pytest.raises(ConfigError, match=r"ANTHROPIC_API_KEY is for gateway\.test"):
        api_login(behind_gateway("BEDROCK", GATEWAY) | {"ANTHROPIC_API_KEY": TOKEN}, "")


def test_a_gateway_with_anthropics_api_gets_its_token_and_headers(model):
    host = behind_gateway("BEDROCK", f"{model.url}/bedrock") | {"ANTHROPIC_BASE_URL": model.url}
    with client_for(api_login(host | {"ANTHROPIC_API_KEY": KEY}, ""), retries=0) as client:
        client.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": "Hello."}])
    headers = model.requests[0].headers
    assert (headers["authorization"], headers["x-team"]) == (f"Bearer {TOKEN}", "header-for-the-gateway")
    assert KEY not in str(headers)


def test_an_address_without_a_scheme_is_refused(tmp_path):
    project = project_with(Bench(tmp_path), {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": "gateway.test"})
    with pytest.raises(ConfigError, match="ANTHROPIC_BASE_URL should start with http"):
        choose_reviewer(project).prepare()


def test_the_api_reviewer_and_describe_refuse_a_gateways_token(tmp_path):
    project = project_with(Bench(tmp_path), behind_gateway("BEDROCK", GATEWAY), backend="anthropic")
    for start in (choose_reviewer(project).prepare, lambda: Describer("m", project)):
        with pytest.raises(ConfigError, match=r"AUTH_TOKEN is for gateway\.test, so it is not sent to Anthropic"):
            start()


@pytest.mark.parametrize(
    ("backend", "name", "variant"),
    [
        ("anthropic", "ANTHROPIC_API_KEY", {"agent": "claude", "env": {"ANTHROPIC_BASE_URL": GATEWAY}}),
        (
            "claude",
            "ANTHROPIC_AUTH_TOKEN",
            {
                "agent": "claude",
                "env": behind_gateway("BEDROCK", GATEWAY) | {"ANTHROPIC_AUTH_TOKEN": "${ANTHROPIC_AUTH_TOKEN}"},
            },
        ),
        (
            "codex",
            "OPENAI_API_KEY",
            {"command": "true", "env": {"OPENAI_API_BASE": GATEWAY, "KEY": "${OPENAI_API_KEY}"}},
        ),
    ],
)
def test_a_key_whose_address_is_in_a_variant_does_not_go_to_the_maker(bench, backend, name, variant):
    project = project_with(bench, {name: TOKEN}, backend=backend)
    bench.variant("unrelated", agent="claude", env={"SHOP_BASE_URL": GATEWAY})
    assert TOKEN in choose_reviewer(project).prepare().secrets
    bench.variant("gateway", **variant)
    with pytest.raises(ConfigError, match=rf"{name} is for the address in \S*gateway/variant.toml"):
        choose_reviewer(project).prepare()


def test_codex_reviews_with_a_model_that_its_login_can_use(tmp_path):
    bench, home = Bench(tmp_path / "bench"), {"CODEX_HOME": saved_login(tmp_path / "codex", token(86400))}
    assert choose_reviewer(project_with(bench, home, backend="codex")).model == CHATGPT_REVIEW_MODEL
    assert choose_reviewer(project_with(bench, home | {"OPENAI_API_KEY": KEY}, backend="codex")).model == "gpt-5.5"


def test_every_default_model_has_a_price():
    for name in (*AGENT_MODELS.values(), CLAUDE_REVIEW_MODEL, CODEX_REVIEW_MODEL, CHATGPT_REVIEW_MODEL):
        assert price(ModelCall(model=name, tokens=Tokens(input=1000)), {}), name
