"""Plans an agent's run on a machine that has no key for it. Such a plan must never be run."""

import copy
from collections.abc import Mapping
from dataclasses import replace

from pytest_nasde.agents.base import Agent, Plan
from pytest_nasde.agents.cli import CliAgent, Login
from pytest_nasde.agents.providers import AnyModelAgent
from pytest_nasde.agents.registry import choose_agent
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variables import unset_variable
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Findings

_STAND_IN = "stand-in"
_MODELS = {"gemini": f"gemini-{_STAND_IN}"}
_PROVIDERS = ("anthropic", "openai", "gemini", "cursor")


def plan_without_keys(task: Task, variant: Variant, findings: Findings) -> tuple[Agent, Plan]:
    agent = choose_agent(variant)
    if isinstance(agent, CliAgent):
        if not variant.config.model:
            findings.warnings.append(f"{variant.where}: names no model, so a run needs --nasde-model")
            model = f"openai/{_STAND_IN}" if isinstance(agent, AnyModelAgent) else _MODELS.get(agent.name, _STAND_IN)
            config = variant.config.model_copy(update={"model": model})
            variant = replace(variant, config=config)
        agent = _logged_in(agent, variant)
    while True:
        try:
            return agent, agent.plan(task, variant)
        except ConfigError as error:
            unset = {name: _STAND_IN for problem in error.problems if (name := unset_variable(problem))}
            if unset.keys() <= variant.project.dotenv.keys():
                raise
        findings.warnings += [f"{variant.where}: a run needs ${{{name}}}, which is not set here" for name in unset]
        project = replace(variant.project, dotenv=variant.project.dotenv | unset)
        task, variant = replace(task, project=project), replace(variant, project=project)


def _logged_in(agent: CliAgent, variant: Variant) -> CliAgent:
    """A copy that reads none of the user's logins."""
    provider = (variant.config.model or "").partition("/")[0]
    keys = {f"{name.upper()}_API_KEY": _STAND_IN for name in (*_PROVIDERS, provider)}
    keyless = copy.copy(agent)

    def login(variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        return type(agent).login(keyless, variant, keys, {})

    keyless.login = login  # type: ignore[method-assign]
    return keyless
