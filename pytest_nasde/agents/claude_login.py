"""Which of the host's variables Claude Code gets: those of one way to log in, and no others."""

from collections.abc import Mapping

from pytest_nasde.agents.cli import Login
from pytest_nasde.agents.google_login import google_service_account
from pytest_nasde.errors import ConfigError

_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_SUBSCRIPTION = "CLAUDE_CODE_OAUTH_TOKEN"
_AWS_KEYS = ("AWS_BEARER_TOKEN_BEDROCK", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SECRETS = (*_KEYS, _SUBSCRIPTION, *_AWS_KEYS, "ANTHROPIC_CUSTOM_HEADERS")
_PROVIDERS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX")
_BEDROCK = (
    *_AWS_KEYS,
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "ANTHROPIC_BEDROCK_BASE_URL",
    "CLAUDE_CODE_SKIP_BEDROCK_AUTH",
)
_VERTEX = (
    "CLOUD_ML_REGION",
    "ANTHROPIC_VERTEX_PROJECT_ID",
    "ANTHROPIC_VERTEX_BASE_URL",
    "CLAUDE_CODE_SKIP_VERTEX_AUTH",
)


def claude_login(host: Mapping[str, str], own: Mapping[str, str], where: str) -> Login:
    """`own` is the variant's `[env]`. If it holds a key, the host's keys stay out: they may be for another service."""
    if any(own.get(name) for name in (*_KEYS, _SUBSCRIPTION, *_PROVIDERS)):
        host = {name: value for name, value in host.items() if name not in (*_KEYS, _SUBSCRIPTION, *_PROVIDERS)}
    given = {name: value.strip() for name, value in {**host, **own}.items() if value.strip()}
    names, files = ["ANTHROPIC_CUSTOM_HEADERS"], []
    secrets: set[str] = set()
    if _is_on(given, "CLAUDE_CODE_USE_BEDROCK"):
        names += ["CLAUDE_CODE_USE_BEDROCK", *_BEDROCK]
        if not (given.keys() & _AWS_KEYS or _is_on(given, "CLAUDE_CODE_SKIP_BEDROCK_AUTH")):
            raise ConfigError(
                f"{where}: Bedrock needs AWS_BEARER_TOKEN_BEDROCK or access keys, as no profile reaches the sandbox; "
                "`aws configure export-credentials --format env` prints them"
            )
    elif _is_on(given, "CLAUDE_CODE_USE_VERTEX"):
        names += ["CLAUDE_CODE_USE_VERTEX", *_VERTEX, *(name for name in given if name.startswith("VERTEX_REGION_"))]
        if not _is_on(given, "CLAUDE_CODE_SKIP_VERTEX_AUTH"):
            file, secrets = google_service_account(given, where)
            files.append(file)
    else:
        keys = [name for name in _KEYS if name in given] or [_SUBSCRIPTION]
        if keys[0] not in given:
            raise ConfigError(
                f"{where}: Claude Code has no login; set ANTHROPIC_API_KEY, or CLAUDE_CODE_OAUTH_TOKEN from "
                "`claude setup-token`, in the environment or in .env"
            )
        names += ["ANTHROPIC_BASE_URL", *keys]
    if "CLAUDE_CODE_SKIP_BEDROCK_AUTH" in given or "CLAUDE_CODE_SKIP_VERTEX_AUTH" in given:
        names.append("ANTHROPIC_AUTH_TOKEN")
    env = {name: given[name] for name in names if name in given}
    secrets.update(env[name] for name in _SECRETS if name in env)
    secrets.update(line.partition(":")[2].strip() for line in env.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines())
    return Login(env, frozenset(secrets), files)


def _is_on(given: Mapping[str, str], name: str) -> bool:
    return given.get(name, "").lower() in {"1", "true", "yes", "on"}
