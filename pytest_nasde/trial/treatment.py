"""The proof that an arm got what it was meant to test, as far as it can be had before anything is paid for."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from pytest_nasde.agents.base import AgentRun, Plan
from pytest_nasde.benchmark.equipment.listing import Seen, how_seen
from pytest_nasde.benchmark.equipment.skills import FOR_PATHS, Skill
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import Fault, Findings, InfrastructureError
from pytest_nasde.gateway.traffic import Exchange
from pytest_nasde.host.text import counted, some
from pytest_nasde.results.records import PARTS, Loaded, Part, Treatment

_ANSWERS: dict[bool | None, Literal["yes", "no", "unknown"]] = {True: "yes", False: "no", None: "unknown"}


def check_treatment(task: Task, variant: Variant, plan: Plan, findings: Findings) -> None:
    """What the files already show that the agent will keep from its model."""
    equipment, agent = plan.equipment, variant.config.agent
    withheld = [skill for skill in equipment.skills if skill.switches.intersection(plan.skill_switches) - {FOR_PATHS}]
    if problem := _why_vanilla(task, variant, plan, withheld):
        findings.problems.append(f"{variant.where}: {problem}")
    elif unnamed := [skill for skill in withheld if not _is_asked_for(skill, task)]:
        findings.warnings.append(
            f"{variant.where}: {agent} does not offer {_with_switches(unnamed)} to the model, "
            "except in a task whose instruction names it"
        )
    for plugin in equipment.plugins if plan.needs_model and not plan.loads_plugins else ():
        extras = f"its {', '.join(plugin.extras)}" if plugin.extras else "its files"
        if plugin.skills or plugin.servers:
            if plugin.extras:
                findings.warnings.append(f"{variant.where}: {agent} gets the plugin {plugin.name!r} without {extras}")
            continue
        nothing = f"{variant.where}: {agent} gets nothing of the plugin {plugin.name!r}"
        nothing += f": it has no skills or MCP servers, and only Claude Code loads {extras}"
        texts = [*(file.content for file in equipment.files), *(step.instruction.encode() for step in task.steps)]
        if plugin.name in equipment.own_plugins and not any(plugin.root.encode() in text for text in texts):
            findings.problems.append(f"{nothing}; remove it")
        else:
            findings.warnings.append(nothing)


def objection_to(call: Exchange, task: Task, variant: Variant, plan: Plan) -> InfrastructureError | None:
    """Why this first request should not be sent."""
    if not (call.text and plan.needs_model and plan.equipment.skills):
        return None
    treatment = treatment_of(task, plan, AgentRun(), call)
    absent = {part.name for part in treatment.parts if part.seen == "not_offered"}
    withheld = [own for own in plan.equipment.skills if own.full_name in absent and own.switches - {FOR_PATHS}]
    problem = _why_vanilla(task, variant, plan, withheld)
    return InfrastructureError(Fault.TREATMENT, problem) if problem else missing_treatment(treatment)


def treatment_of(task: Task, plan: Plan, run: AgentRun, first: Exchange | None) -> Treatment:
    """`first` is the first call of the agent's main conversation, if the gateway saw it."""
    equipment, calls = plan.equipment, run.trajectory.tool_calls
    uses = Counter(("skill", call.skill) for call in calls if call.skill)
    uses += Counter(("mcp_server", call.server) for call in calls if call.server)
    # Before its conversation, a CLI may ask a model for a title or a route.
    first = first if first and (first.tools or not (plan.needs_model and equipment.skills)) else None
    seen = _how_seen(task, plan, first.text) if first and first.text else {}

    def part(kind: str, name: str) -> Part:
        loaded = run.loaded.get((kind, name), True if uses[kind, name] else None)
        counts = run.shows_use and kind != "plugin"
        return Part(kind=kind, name=name, loaded=_ANSWERS[loaded], uses=uses[kind, name] if counts else None)

    parts = [part("skill", skill.full_name) for skill in equipment.skills]
    for skill, own in zip(equipment.skills, parts, strict=True):
        own.seen = seen.get(skill.full_name)
        own.loaded = "yes" if own.uses and own.loaded != "no" else _loaded(skill, own, task, plan)
    parts += [part("mcp_server", name) for name in equipment.servers]
    parts += [part("plugin", plugin.name) for plugin in equipment.plugins if ("plugin", plugin.name) in run.loaded]
    billed = first.calls[0].tokens if first and first.calls else None
    return Treatment(
        parts=parts,
        shows_use=run.shows_use,
        context_tokens=plan.context_tokens,
        # What the service's own searches find is billed as input too.
        first_request_tokens=billed.input if billed and billed.input and not billed.web_searches else None,
        permission_denials=run.permission_denials,
    )


def missing_treatment(treatment: Treatment) -> InfrastructureError | None:
    missing = [f"the {PARTS[part.kind]} {part.name!r}" for part in treatment.parts if part.loaded == "no"]
    return InfrastructureError(Fault.TREATMENT, f"the agent did not load {some(missing)}") if missing else None


def _loaded(skill: Skill, said: Part, task: Task, plan: Plan) -> Loaded:
    """`said` has the agent's own account. A CLI calls a skill loaded though its model never hears of it."""
    if said.loaded == "no":
        return "no"
    if said.seen is None:
        return "on_demand" if skill.switches.intersection(plan.skill_switches) else said.loaded
    if said.seen != "not_offered":
        return "yes"
    if not plan.needs_model:
        # A program of the user's may look for skills later on.
        return said.loaded
    return "on_demand" if skill.switches else "no"


def _how_seen(task: Task, plan: Plan, request: str) -> dict[str, Seen]:
    # One group: to take away a copy that was never sent would cancel the skill's own entry, and lose the trial.
    texts = [file.content.decode("utf-8-sig", "replace") for file in plan.equipment.read_up_front]
    written = [[step.instruction for step in task.steps], texts]
    return how_seen(plan.equipment.skills, request, written, prefixed=plan.loads_plugins)


def _why_vanilla(task: Task, variant: Variant, plan: Plan, withheld: Collection[Skill]) -> str | None:
    """Skills that are only for the user are common in a set-up. They are a mistake where they are all of it."""
    equipment, hidden = plan.equipment, {skill.full_name for skill in withheld if not _is_asked_for(skill, task)}
    plugins = [plugin for plugin in equipment.plugins if plugin.name in equipment.own_plugins]
    own = [skill for skill in equipment.skills if not skill.plugin and skill not in task.image_skills]
    own += [skill for plugin in plugins for skill in plugin.skills]
    has_more = bool(equipment.files or equipment.host_servers or equipment.claude_config)
    has_more |= any(plugin.servers or (plan.loads_plugins and plugin.extras) for plugin in plugins)
    if has_more or variant.omission or not own or any(skill.full_name not in hidden for skill in own):
        return None
    return (
        f"{variant.config.agent} does not offer {_with_switches(own)} to the model, and the variant gives it nothing "
        "else; remove that setting, or keep the variant to `tasks` whose instruction names the skill"
    )


def _is_asked_for(skill: Skill, task: Task) -> bool:
    return any(skill.is_named_in(step.instruction) for step in task.steps)


def _with_switches(skills: Sequence[Skill]) -> str:
    switches = sorted({switch for skill in skills for switch in skill.switches} - {FOR_PATHS})
    noun = "the skill" if len(skills) == 1 else f"the {counted(len(skills), 'skill')}"
    return f"{noun} {some([repr(skill.full_name) for skill in skills])} ({', '.join(switches)})"
