"""Turns a variant's `agent` into an agent."""

import pkgutil
from typing import cast

from pytest_nasde.agents.base import Agent
from pytest_nasde.benchmark.documents import suggest
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError

BUILT_IN = {
    "claude": "claude:Claude",
    "command": "scripts:Command",
    "nop": "scripts:Nop",
    "oracle": "scripts:Oracle",
}


def choose_agent(variant: Variant) -> Agent:
    name = variant.config.agent
    if name not in BUILT_IN:
        raise ConfigError(f"{variant.where}: agent: {name!r} is not supported; {suggest(name, list(BUILT_IN))}")
    if variant.config.command and name != "command":
        raise ConfigError(f'{variant.where}: command: would not be run by {name}; set agent = "command", or remove it')
    return cast(Agent, pkgutil.resolve_name(f"{__package__}.{BUILT_IN[name]}")())
