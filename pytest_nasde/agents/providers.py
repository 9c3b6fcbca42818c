"""Models named `provider/model`, for the CLIs that work with any maker's: their keys, addresses and APIs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from pytest_nasde.agents.cli import CliAgent, Login
from pytest_nasde.agents.credentials import ANTHROPIC, GOOGLE, OPENAI, Maker, first_set
from pytest_nasde.agents.models import named_urls
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError


@dataclass(frozen=True)
class _Provider:
    maker: Maker
    url: str
    model_starts: tuple[str, ...] = ()
    """Of the names that need no prefix."""


_PROVIDERS = {
    "openai": _Provider(OPENAI, "https://api.openai.com/v1", ("gpt-", "o1", "o3", "o4")),
    "anthropic": _Provider(ANTHROPIC, "https://api.anthropic.com", ("claude-",)),
    "gemini": _Provider(GOOGLE, "https://generativelanguage.googleapis.com/v1beta", ("gemini-",)),
    "openrouter": _Provider(Maker("OpenRouter", "openrouter.ai", ("sk-or-",)), "https://openrouter.ai/api/v1"),
    "deepseek": _Provider(Maker("DeepSeek", "deepseek.com"), "https://api.deepseek.com"),
    "xai": _Provider(Maker("xAI", "x.ai", ("xai-",)), "https://api.x.ai/v1"),
}


@dataclass(frozen=True)
class Model:
    provider: str
    name: str

    @classmethod
    def of(cls, variant: Variant) -> "Model":
        written = variant.config.model or ""
        if implied := next((name for name, own in _PROVIDERS.items() if written.startswith(own.model_starts)), None):
            return cls(implied, written)
        provider, _, name = written.partition("/")
        return cls("gemini" if provider == "google" else provider, name)

    def __str__(self) -> str:
        return f"{self.provider}/{self.name}"

    @property
    def catalogue_provider(self) -> str:
        """As OpenCode's and pi's lists of models spell it."""
        return "google" if self.provider == "gemini" else self.provider

    @property
    def key_variable(self) -> str:
        return f"{self.provider.upper()}_API_KEY"

    @property
    def url_variables(self) -> tuple[str, str]:
        return f"{self.provider.upper()}_API_BASE", f"{self.provider.upper()}_BASE_URL"

    @property
    def usual_url(self) -> str:
        return _PROVIDERS[self.provider].url

    def own_url(self, env: Mapping[str, str]) -> str:
        """Blank unless the user names one. Anthropic's is without `/v1`, as its SDK takes it."""
        url = first_set(env, *self.url_variables).rstrip("/")
        return url.removesuffix("/v1") if self.provider == "anthropic" else url

    def is_hosted_elsewhere(self, env: Mapping[str, str]) -> bool:
        """Not OpenAI's own, but behind its API. Of that, every server has Chat Completions, and few have Responses."""
        openais = self.name.startswith(_PROVIDERS["openai"].model_starts) and not self.name.startswith("gpt-oss")
        return self.provider == "openai" and not openais and not OPENAI.serves(self.own_url(env))


class AnyModelAgent(CliAgent):
    """Only the key and the address of the model's own provider are in its plan."""

    def model_urls(self, variant: Variant, env: Mapping[str, str]) -> Sequence[str]:
        return named_urls(env) or [f"https://{urlsplit(Model.of(variant).usual_url).netloc}"]

    def login(self, variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        model, where = Model.of(variant), variant.where
        if model.provider not in _PROVIDERS or not model.name:
            raise ConfigError(
                f"{where}: model: should start with one of {', '.join(f'{name}/' for name in _PROVIDERS)}; "
                "for any other service use openai/ and set OPENAI_API_BASE"
            )
        key, (base, alias) = model.key_variable, model.url_variables
        if not (secret := (own.get(key) or host.get(key, "")).strip()):
            raise ConfigError(f"{where}: {self.name} has no login; set {key} in the environment or in .env")
        url = first_set(own, base, alias) or first_set(host, base, alias)
        if not own.get(key):
            meant_for = first_set(host, base, alias, f"GOOGLE_{alias}")
            _PROVIDERS[model.provider].maker.check(where, key, secret, meant_for=meant_for, to=url)
        return Login({key: secret, **({base: url, alias: url} if url else {})}, frozenset({secret}))
