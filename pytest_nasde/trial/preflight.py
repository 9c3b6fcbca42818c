"""Whether a trial can run, found out before anything is built or paid for."""

import shutil
from collections.abc import Callable

from pytest_nasde.agents.base import Agent, Plan, traits_of
from pytest_nasde.agents.observing import direct_urls
from pytest_nasde.benchmark.fingerprints import environment_key
from pytest_nasde.benchmark.sources.starting_tree import pin_source
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import Findings
from pytest_nasde.host.run_state import RunState
from pytest_nasde.sandboxes.base import Keeps, LimitsModels, SandboxFactory, host_list_problems
from pytest_nasde.trial.treatment import check_treatment

Planner = Callable[[Task, Variant], tuple[Agent, Plan]]


def check_task(task: Task, run: RunState, findings: Findings) -> None:
    """It reads all of the task's files, which freezes them for the run."""
    findings.problems += dict.fromkeys(
        problem for part in task.parts for problem in (*part.unsupported(), *host_list_problems(part))
    )
    for part in task.parts:
        for table in ("environment", "verifier"):
            with findings.gathering():
                part.variables(table)
        with findings.gathering():
            _ = part.tests, part.seed_files, part.step_files, environment_key(part, run)
    if not shutil.which("git"):
        findings.problems.append("git is not on PATH; install it, as patches are made with it")
        return
    with findings.gathering():
        pin_source(task, run)


def check_agent(task: Task, variant: Variant, planner: Planner, findings: Findings) -> tuple[Agent, Plan] | None:
    with findings.gathering():
        agent, plan = planner(task, variant)
        findings.problems += _pairing_problems(task, variant, agent, plan)
        check_treatment(task, variant, plan, findings)
        return agent, plan
    return None


def sandbox_problems(task: Task, plan: Plan, sandboxes: SandboxFactory, *, keeps: bool = False) -> list[str]:
    """For its steps and separate verifiers too."""
    found = (sandboxes.problems(part, trusted=plan.trusted, plugins=plan.equipment.plugins) for part in task.parts)
    problems = list(dict.fromkeys(problem for own in found for problem in own))
    if isinstance(sandboxes, LimitsModels):
        problems += sandboxes.model_problems(task, direct_urls(plan, sandboxes))
    if keeps and not isinstance(sandboxes, Keeps):
        problems.append(
            f"--nasde-keep-failed: the sandbox {sandboxes.name} has no `keep` and `reopen` methods; drop the option"
        )
    return problems


def _pairing_problems(task: Task, variant: Variant, agent: Agent, plan: Plan) -> list[str]:
    if task.config.steps and not traits_of(agent).takes_steps:
        return [f"{task.where}: steps: cannot be replayed, as one patch holds them all"]
    if variant.config.api and not plan.gateway_urls:
        return [f"{variant.where}: api: would be ignored by {variant.config.agent}; remove it, or build on BaseAgent"]
    if plan.hides_tool_calls and any(c.is_required and c.type in {"tool_used", "tool_order"} for c in task.checks):
        return [
            f"{variant.where}: {task.name} checks tool calls, which this agent does not show; leave it out with `tasks`"
        ]
    if all((step.config.agent.network_mode or step.config.environment.network) == "public" for step in task.steps):
        return []
    restricted = f"{task.name} restricts the agent's network"
    proxies = [name for name in plan.env if name.lower() in {"http_proxy", "https_proxy", "all_proxy", "no_proxy"}]
    problems = [f"env.{name}: {restricted}, which takes a proxy of its own; remove it" for name in proxies]
    if plan.needs_model and not plan.model_urls:
        problems.append(f"{restricted}, and this agent's plan has no model_urls to keep open; add them")
    return [f"{variant.where}: {problem}" for problem in problems]
