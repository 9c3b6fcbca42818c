"""Keeps a reviewer from sending to a model's maker what the host holds for a variant's router."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from pytest_nasde.agents.cli import CliAgent
from pytest_nasde.agents.credentials import ANTHROPIC, OPENAI
from pytest_nasde.agents.models import named_urls
from pytest_nasde.agents.registry import AGENTS, choose_agent
from pytest_nasde.benchmark.folders import variant_folders
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.variant import Overrides, Variant, load_variant
from pytest_nasde.errors import ConfigError, Findings

_SENT = {
    "ANTHROPIC_API_KEY": ANTHROPIC,
    "ANTHROPIC_AUTH_TOKEN": ANTHROPIC,
    "ANTHROPIC_CUSTOM_HEADERS": ANTHROPIC,
    "CODEX_API_KEY": OPENAI,
}


def check_against_variants(env: Mapping[str, str], project: Project, where: str) -> None:
    """`env` is the reviewer's login. A key whose address is only in a variant.toml looks like any other on the host."""
    doubtful = {env[name]: maker for name, maker in _SENT.items() if name in env and not maker.issued(env[name])}
    if named_urls(env) or not doubtful:
        return
    for variant, own in _variant_logins(project):
        for secret in doubtful.keys() & own.values():
            maker = doubtful[secret]
            addresses = named_urls({name: url for name, url in own.items() if name.startswith(maker.name.upper())})
            if not all(map(maker.serves, addresses)):
                name = next((name for name, value in project.environ.items() if value.strip() == secret), "the key")
                raise ConfigError(
                    f"{where}: {name} is for the address in {variant.where}, so it is not sent to {maker.name}; set "
                    f"{maker.name.upper()}_BASE_URL in the environment or in .env, or keep that credential in a "
                    "variable of another name, for the variant's [env] to refer to"
                )


def _variant_logins(project: Project) -> Iterator[tuple[Variant, dict[str, str]]]:
    for name, folder in variant_folders(project.root).items():
        # A broken variant is reported when it is run.
        with suppress(ConfigError):
            variant = load_variant(name, folder, project, Overrides(), Findings())
            own = variant.variables().values
            agent = choose_agent(variant) if AGENTS.is_built_in(variant.config.agent) else None
            if named_urls(own):
                inherited = agent.login(variant, project.environ, own).env if isinstance(agent, CliAgent) else {}
                yield variant, own | inherited
