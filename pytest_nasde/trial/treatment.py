"""The proof that an arm got what it was meant to test."""

from collections import Counter
from typing import Literal

from pytest_nasde.agents.base import AgentRun, Plan
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.traffic import Exchange
from pytest_nasde.results.records import PARTS, Part, Treatment

_ANSWERS: dict[bool | None, Literal["yes", "no", "unknown"]] = {True: "yes", False: "no", None: "unknown"}


def treatment_of(plan: Plan, run: AgentRun, first: Exchange | None) -> Treatment:
    """`first` is the first call of the agent's main conversation, if the gateway saw it."""
    equipment, calls = plan.equipment, run.trajectory.tool_calls
    uses = Counter(("skill", call.skill) for call in calls if call.skill)
    uses += Counter(("mcp_server", call.server) for call in calls if call.server)
    offered = [("skill", skill.full_name) for skill in equipment.skills]
    offered += [("mcp_server", name) for name in equipment.servers]
    offered += [("plugin", plugin.name) for plugin in equipment.plugins if ("plugin", plugin.name) in run.loaded]
    parts = []
    for kind, name in offered:
        loaded = run.loaded.get((kind, name), True if uses[kind, name] else None)
        counted = run.shows_use and kind != "plugin"
        parts.append(Part(kind=kind, name=name, loaded=_ANSWERS[loaded], uses=uses[kind, name] if counted else None))
    return Treatment(
        parts=parts,
        shows_use=run.shows_use,
        context_tokens=plan.context_tokens,
        permission_denials=run.permission_denials,
    )


def missing_treatment(treatment: Treatment) -> InfrastructureError | None:
    missing = [f"the {PARTS[part.kind]} {part.name!r}" for part in treatment.parts if part.loaded == "no"]
    return InfrastructureError(Fault.TREATMENT, f"the agent did not load {', '.join(missing)}") if missing else None
