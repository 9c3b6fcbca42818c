"""A CLI of which the gateway tells nearly everything. Its adapter starts it, and says what its tools are for."""

import json
import re
from abc import abstractmethod
from dataclasses import dataclass, field, replace

from pytest_nasde.agents.base import AgentRun, AgentSession
from pytest_nasde.agents.cli import UNUSABLE
from pytest_nasde.agents.events import no_answer
from pytest_nasde.agents.observing import trajectory_of, why_direct
from pytest_nasde.agents.providers import AnyModelAgent
from pytest_nasde.agents.trajectory import ToolCall
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.benchmark.equipment.skills import SKILL_FILE, Skill
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.base import Finished

_NEEDS_GATEWAY = "needs the gateway, to count its tokens and to tell an outage from a failure"


@dataclass
class Unseen:
    """What the wire does not show."""

    started: dict[str, bool] = field(default_factory=dict)
    """Whether each MCP server did."""
    inner_calls: dict[str, list[ToolCall]] = field(default_factory=dict)
    """By the id of the call whose script made them."""


class ObservedCli(AnyModelAgent):
    has_turn_limit = False

    @abstractmethod
    def work(self, session: AgentSession, unseen: Unseen) -> Finished:
        """Writes the settings and runs the CLI."""

    @abstractmethod
    def tool_prefix(self, server: str) -> str:
        """How the names of an MCP server's tools start."""

    def loads(self, call: ToolCall, skill: Skill) -> bool:
        """Whether a tool that the CLI has for skills gave the model this one."""
        return False

    def run(self, session: AgentSession) -> AgentRun:
        if reason := why_direct(session.plan, session.sandbox):
            raise InfrastructureError(Fault.SETUP, f"{self.name} {_NEEDS_GATEWAY}, but {reason}")
        # A user without a home of its own has been lent one, and the skills are there.
        plan = replace(session.plan, env={**session.plan.env, "HOME": session.home})
        done = self.work(replace(session, plan=plan), unseen := Unseen())
        trajectory, equipment = trajectory_of(session.traffic), session.plan.equipment
        for step in trajectory.all_steps():
            step.tool_calls = [own for call in step.tool_calls for own in (call, *unseen.inner_calls.get(call.id, ()))]
            for call in (call for call in step.tool_calls if call.id not in unseen.inner_calls):
                call.skill, call.server = self._skill_of(call, equipment), self._server_of(call.name, equipment)
        offered = {self._server_of(tool, equipment) for first in session.traffic.main[:1] for tool in first.tools}
        started = {name: True for name in offered if name} | unseen.started
        loaded = {("mcp_server", name): is_up for name, is_up in started.items()}
        run = AgentRun(trajectory, trajectory.last_words, loaded=loaded, shows_use=True)
        if done.exit_code == UNUSABLE and not session.traffic.exchanges:
            # The reason is the end of the error output, which every fault is shown with.
            run.fault = InfrastructureError(Fault.SETUP, f"{self.name} cannot run as it is set up")
        elif not session.traffic.has_answers:
            run.fault = no_answer(self.name, done)
        elif done.exit_code and not done.timed_out:
            run.marks["agent_crashed"] = f"exit code {done.exit_code}"
        return run

    def _skill_of(self, call: ToolCall, equipment: Equipment) -> str | None:
        """A model may also just read the file."""
        read = re.findall(
            rf"\.agents/skills/([^/]+)/{re.escape(SKILL_FILE)}", json.dumps(call.arguments, ensure_ascii=False)
        )
        used = (skill for skill in equipment.skills if skill.name in read or self.loads(call, skill))
        return next((skill.full_name for skill in used), None)

    def _server_of(self, tool: str, equipment: Equipment) -> str | None:
        return max(
            (name for name in equipment.servers if tool.startswith(self.tool_prefix(name))), key=len, default=None
        )

    def _setting_problems(self, variant: Variant) -> list[str]:
        refused = [] if variant.config.gateway else [f"{variant.where}: gateway: {self.name} {_NEEDS_GATEWAY}"]
        return super()._setting_problems(variant) + refused
