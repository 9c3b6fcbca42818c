"""The usual variables of each model API, for a `command` agent or a class of the user's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_nasde.agents.credentials import ANTHROPIC, GOOGLE, OPENAI, Maker, filled, first_set
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError
from pytest_nasde.sandboxes.proxy.addresses import loopback_address

# An SDK does not start without a key, though a local server asks for none.
_NO_KEY = "none"


@dataclass(frozen=True)
class Api:
    maker: Maker
    address: str
    address_names: tuple[str, ...]
    key_names: tuple[str, ...]
    """Other names for one key, except for Anthropic's two, which travel in different headers."""


APIS = {
    "anthropic": Api(
        ANTHROPIC,
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    "openai": Api(OPENAI, "https://api.openai.com/v1", ("OPENAI_BASE_URL", "OPENAI_API_BASE"), ("OPENAI_API_KEY",)),
    "gemini": Api(
        GOOGLE,
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL",),
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
}


@dataclass
class Access:
    env: dict[str, str] = field(default_factory=dict, repr=False)
    urls: list[str] = field(default_factory=list)
    keys: dict[str, list[str]] = field(default_factory=dict)
    """The addresses that each key is for, by its variable."""
    secrets: set[str] = field(default_factory=set, repr=False)
    holds_other_key: bool = False
    """`[env]` has the key of an API that nothing names."""


def access_of(variant: Variant, own: Mapping[str, str]) -> Access:
    """`own` is the variant's `[env]`. For a command, an address in it names its API too, but brings no key."""
    access, own = Access(), filled(own)
    may_infer = variant.config.gateway and variant.config.agent == "command"
    for name, api in APIS.items():
        if name == variant.config.api:
            env = _variables(api, own, filled(variant.project.environ), variant.where)
        elif may_infer and first_set(own, *api.address_names).startswith(("http://", "https://")):
            env = {key: own[key] for key in (*api.address_names, *api.key_names) if key in own}
        else:
            access.holds_other_key |= any(key in own for key in api.key_names)
            continue
        access.env |= env
        access.urls += (urls := list(dict.fromkeys(env[key] for key in api.address_names if key in env)))
        access.keys |= {key: urls for key in api.key_names if key in env}
        access.secrets |= {env[key] for key in api.key_names if key in env and key not in own}
    return access


def _variables(api: Api, own: Mapping[str, str], host: Mapping[str, str], where: str) -> dict[str, str]:
    meant_for = first_set(host, *api.address_names)
    url = first_set(own, *api.address_names) or meant_for or api.address
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"{where}: {api.address_names[0]} should start with http:// or https://")
    addresses = dict.fromkeys(api.address_names, url)
    if keys := {name: own[name] for name in api.key_names if name in own}:
        return addresses | keys
    offered = [name for name in api.key_names if name in host]
    # A key of no known form may be for anything, so it does not follow an address that only the variant names.
    may_follow = api.maker.same_service(meant_for, url) or api.maker.serves(url)
    fitting = (name for name in offered if may_follow and api.maker.may_send(host[name], meant_for=meant_for, to=url))
    if name := next(fitting, None):
        return addresses | {name if api.maker is ANTHROPIC else api.key_names[0]: host[name]}
    if offered and not loopback_address(url):
        raise api.maker.misdirected(where, offered[0], meant_for=meant_for, to=url)
    if api.maker.serves(url):
        raise ConfigError(f"{where}: api: there is no key; set {api.key_names[0]} in the environment or in .env")
    return addresses | {api.key_names[0]: _NO_KEY}
