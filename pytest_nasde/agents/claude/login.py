"""Which of the host's variables Claude Code gets: those of one way to log in, and no others."""

from collections.abc import Mapping, Sequence

from pytest_nasde.agents.cli import Login
from pytest_nasde.agents.credentials import ACCOUNT, ANTHROPIC, AWS, GOOGLE, filled, first_set, google_service_account
from pytest_nasde.errors import ConfigError

KEY, TOKEN = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"
BASE_URL, HEADERS = "ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS"

_SUBSCRIPTION = "CLAUDE_CODE_OAUTH_TOKEN"
_KEYS = (KEY, TOKEN, _SUBSCRIPTION)
_AWS_TOKEN = "AWS_BEARER_TOKEN_BEDROCK"
_AWS_KEYS = (_AWS_TOKEN, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PROVIDERS = ("BEDROCK", "VERTEX")
# No sandbox logs in to the others, but the host's token and headers may be for one of them.
_HOST_PROVIDERS = (*_PROVIDERS, "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_LOGINS = (*_KEYS, *(f"CLAUDE_CODE_USE_{provider}" for provider in _PROVIDERS))


def claude_login(host: Mapping[str, str], own: Mapping[str, str], where: str) -> Login:
    """`own` is the variant's `[env]`. If it holds a key, the host's keys stay out: they may be for another service."""
    host, has_own_login = filled(host), any(own.get(name) for name in _LOGINS)
    given = filled({name: value for name, value in host.items() if not (has_own_login and name in _LOGINS)} | dict(own))
    provider, files, secrets = _provider(given, _PROVIDERS), [], set[str]()
    address = _address_name(provider)
    to, hosts_address = given.get(address, ""), host.get(address, "")
    if provider == "BEDROCK":
        names = [*_AWS_KEYS, "AWS_REGION", "AWS_DEFAULT_REGION"]
        if not (given.keys() & _AWS_KEYS or _skips_auth(given, provider)):
            raise ConfigError(
                f"{where}: Bedrock needs {_AWS_TOKEN} or access keys, as no profile reaches the sandbox; "
                "`aws configure export-credentials --format env` prints them"
            )
        # Access keys only sign a request.
        if _AWS_TOKEN in given and _AWS_TOKEN not in own:
            AWS.check_own(where, _AWS_TOKEN, meant_for=hosts_address, to=to)
    elif provider == "VERTEX":
        names = ["CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"]
        names += [name for name in given if name.startswith("VERTEX_REGION_")]
        if not _skips_auth(given, provider):
            file, secrets = google_service_account(given, where)
            files.append(file)
            if ACCOUNT not in own:
                GOOGLE.check_own(where, ACCOUNT, meant_for=hosts_address, to=to)
    elif not (names := [name for name in _KEYS if name in given]):
        raise ConfigError(
            f"{where}: Claude Code has no login; set {KEY}, or {_SUBSCRIPTION} from "
            "`claude setup-token`, in the environment or in .env"
        )
    elif not has_own_login:
        names = [_hosts_key(host, names, to, where)]

    to = to or provider.title()
    router = _router(host, provider)
    if provider:
        names += [f"CLAUDE_CODE_USE_{provider}", f"CLAUDE_CODE_SKIP_{provider}_AUTH"]
        if _skips_auth(given, provider) and ANTHROPIC.may_send(given.get(TOKEN, ""), meant_for=router, to=to):
            names.append(TOKEN)
    # Headers that the host names no address for belong with its key.
    follow_the_login = not router and not (has_own_login and host.keys() & _KEYS)
    as_on_the_host = bool(provider) and provider == _provider(host, _PROVIDERS) and address not in own
    if follow_the_login or as_on_the_host or ANTHROPIC.same_service(router, to):
        names.append(HEADERS)
    names += [address, *(name for name in (TOKEN, HEADERS) if name in own)]
    env = {name: given[name] for name in names if name in given}
    return Login(env, frozenset(secrets | _secrets(env)), files)


def api_login(host: Mapping[str, str], where: str) -> Login | None:
    """For our own requests to Anthropic's API, or to `BASE_URL`. None without a key."""
    host = filled(host)
    to = host.get(BASE_URL, "")
    if not (keys := [name for name in (KEY, TOKEN) if name in host]):
        return None
    names = [_hosts_key(host, keys, to, where), BASE_URL]
    names += [HEADERS] if ANTHROPIC.same_service(_router(host, ""), to) else []
    env = {name: host[name] for name in names if name in host}
    return Login(env, frozenset(_secrets(env)))


def custom_headers(variables: Mapping[str, str]) -> dict[str, str]:
    lines = (line.partition(":") for line in variables.get(HEADERS, "").splitlines())
    return {name.strip(): value.strip() for name, colon, value in lines if colon}


def _hosts_key(host: Mapping[str, str], names: Sequence[str], to: str, where: str) -> str:
    """Only one: beside a router's token, a key of Anthropic's is for Anthropic, and the CLI would send both."""
    direct = first_set(host, BASE_URL, "ANTHROPIC_API_BASE")
    meant_for = {KEY: direct or _router(host, ""), TOKEN: _router(host, ""), _SUBSCRIPTION: host.get(BASE_URL, "")}
    names = sorted(names, key=lambda name: name != (KEY if ANTHROPIC.serves(to) else TOKEN))
    for name in names:
        if ANTHROPIC.may_send(host[name], meant_for=meant_for[name], to=to):
            return name
    raise ANTHROPIC.misdirected(where, names[0], meant_for=meant_for[names[0]], to=to)


def _router(host: Mapping[str, str], provider_in_use: str) -> str:
    """What the host's token and headers are for: an address, a provider's name, or a blank if the host does not say."""
    provider, direct = _provider(host, _HOST_PROVIDERS), (BASE_URL, "ANTHROPIC_API_BASE")
    if not provider:
        return first_set(host, *direct, *map(_address_name, _HOST_PROVIDERS))
    return first_set(host, _address_name(provider), *direct) or provider.title() * (provider != provider_in_use)


def _provider(variables: Mapping[str, str], among: Sequence[str]) -> str:
    return next((provider for provider in among if _is_on(variables, f"CLAUDE_CODE_USE_{provider}")), "")


def _address_name(provider: str) -> str:
    return f"ANTHROPIC_{provider.removeprefix('ANTHROPIC_')}_BASE_URL" if provider else BASE_URL


def _skips_auth(given: Mapping[str, str], provider: str) -> bool:
    return _is_on(given, f"CLAUDE_CODE_SKIP_{provider}_AUTH")


def _is_on(given: Mapping[str, str], name: str) -> bool:
    return given.get(name, "").lower() in {"1", "true", "yes", "on"}


def _secrets(env: Mapping[str, str]) -> set[str]:
    return {*(env[name] for name in (*_KEYS, *_AWS_KEYS, HEADERS) if name in env), *custom_headers(env).values()}
