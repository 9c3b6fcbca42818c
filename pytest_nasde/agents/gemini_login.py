"""Which of the host's credentials Gemini CLI gets: those of one way to log in, and no others."""

import json
import time
from collections.abc import Mapping
from pathlib import Path

from pytest_nasde.agents.cli import Login
from pytest_nasde.agents.google_login import google_service_account
from pytest_nasde.benchmark.documents import read_document, shown
from pytest_nasde.benchmark.files import File
from pytest_nasde.errors import ConfigError

SUBSCRIPTION_FILE = ".gemini/oauth_creds.json"
AUTH_TYPE = "GEMINI_DEFAULT_AUTH_TYPE"

_KEYS = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
_USE_VERTEX = "GOOGLE_GENAI_USE_VERTEXAI"
_PLACE = ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION")
# The CLI gives a token up five minutes before it expires.
_LEAST_LIFE_SEC = 600


def gemini_login(host: Mapping[str, str], own: Mapping[str, str], where: str) -> Login:
    """`own` is the variant's `[env]`. If it holds a key, the host's keys stay out: they may be for another service."""
    if any(own.get(name) for name in _KEYS):
        host = {name: value for name, value in host.items() if name not in (*_KEYS, _USE_VERTEX)}
    given = {name: value.strip() for name, value in {**host, **own}.items() if value.strip()}
    if given.get(_USE_VERTEX, "").lower() in {"1", "true"}:
        return _vertex(given, where)
    if key := next((given[name] for name in _KEYS if name in given), None):
        env = {AUTH_TYPE: "gemini-api-key", "GEMINI_API_KEY": key, **_picked(given, "GOOGLE_GEMINI_BASE_URL")}
        return Login(env, frozenset({key}))
    if "GOOGLE_GEMINI_BASE_URL" in given:
        raise ConfigError(f"{where}: GOOGLE_GEMINI_BASE_URL needs GEMINI_API_KEY; a subscription would not use it")
    home = Path(host.get("GEMINI_CLI_HOME") or host.get("HOME") or Path.home())
    return _subscription(home / SUBSCRIPTION_FILE, given, where)


def _vertex(given: Mapping[str, str], where: str) -> Login:
    env = {AUTH_TYPE: "vertex-ai", _USE_VERTEX: "true", **_picked(given, "GOOGLE_VERTEX_BASE_URL")}
    if "GOOGLE_API_KEY" in given and "GOOGLE_APPLICATION_CREDENTIALS" not in given:
        return Login(env | _picked(given, "GOOGLE_API_KEY"), frozenset({given["GOOGLE_API_KEY"]}))
    file, secrets = google_service_account(given, where)
    if missing := [name for name in _PLACE if name not in given]:
        raise ConfigError(f"{where}: Vertex needs {' and '.join(missing)}, in the environment or in .env")
    return Login(env | _picked(given, *_PLACE), frozenset(secrets), [file])


def _subscription(path: Path, given: Mapping[str, str], where: str) -> Login:
    if not path.is_file():
        raise ConfigError(
            f"{where}: Gemini CLI has no login; set GEMINI_API_KEY in the environment or in .env, "
            "or run `gemini` and sign in with Google"
        )
    match saved := read_document(path):
        case {"access_token": str(token), "expiry_date": int(expiry_ms) | float(expiry_ms)} if token:
            if expiry_ms / 1000 < time.time() + _LEAST_LIFE_SEC:
                raise ConfigError(
                    f"{where}: the login in {shown(path)} has expired or is about to, and a sandbox cannot renew it; "
                    "run `gemini` once to renew it, or set GEMINI_API_KEY"
                )
        case _:
            raise ConfigError(f"{where}: {shown(path)} holds no login; run `gemini` and sign in with Google")
    kept = _picked(saved, "access_token", "expiry_date", "token_type", "scope")
    secrets = frozenset(value for name, value in saved.items() if name.endswith("_token") and isinstance(value, str))
    env = {AUTH_TYPE: "oauth-personal", "NO_BROWSER": "true", **_picked(given, "GOOGLE_CLOUD_PROJECT")}
    return Login(env, secrets, [File(SUBSCRIPTION_FILE, json.dumps(kept).encode())])


def _picked(given: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: given[name] for name in names if name in given}
