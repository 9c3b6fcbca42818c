"""Claude Code as a reviewer."""

import json
from dataclasses import replace

from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.claude.agent import Claude
from pytest_nasde.agents.models import CLAUDE_REVIEW_MODEL
from pytest_nasde.benchmark.equipment.mcp import mcp_json
from pytest_nasde.benchmark.files import File
from pytest_nasde.reviewers.base import Question
from pytest_nasde.reviewers.cli import READING_TOOLS, CliReviewer

_PLUGIN = "review"
_WRITING_TOOLS = ("Write", "Edit", "MultiEdit", "NotebookEdit")


class ClaudeReviewer(CliReviewer):
    name = "claude"
    agent: Claude = Claude()

    @property
    def default_model(self) -> str:
        return CLAUDE_REVIEW_MODEL

    @property
    def confines_itself(self) -> bool:
        return set(self._built_in_tools) <= {*READING_TOOLS, "Skill"}

    @property
    def has_shell(self) -> bool:
        return not set(self._built_in_tools) <= {*READING_TOOLS, "Skill", "WebFetch", "WebSearch"}

    def problems(self) -> list[str]:
        writing = [tool for tool in self._built_in_tools if tool in _WRITING_TOOLS]
        problems = [f"allowed_tools: a reviewer cannot change the workspace; remove {tool}" for tool in writing]
        if self.has_shell and "WebFetch" in self._built_in_tools and not self.settings.network_mode:
            problems.append("allowed_tools: a reviewer with a shell has no network for WebFetch; set network_mode")
        return problems

    def with_skills(self, plan: Plan) -> Plan:
        """The restricted mode loads skills only from a plugin."""
        skills = [replace(skill, plugin=_PLUGIN) for skill in plan.equipment.skills]
        files = [file.under(f"{_PLUGIN}/skills/{skill.name}") for skill in skills for file in skill.files]
        manifest = File(f"{_PLUGIN}/.claude-plugin/plugin.json", json.dumps({"name": _PLUGIN}).encode())
        return replace(plan, private=[*files, manifest], equipment=replace(plan.equipment, skills=skills))

    def converse(self, session: AgentSession, question: Question, prompt: str, *, resume: bool) -> AgentRun:
        private, servers, skills = session.private, session.servers(), ["Skill"] * bool(session.plan.equipment.skills)
        session.write({f"{private}/mcp.json": mcp_json(servers), f"{private}/system.md": question.system})
        allowed = [*self.tools, *skills, *(f"mcp__{name}" for name in servers if not self.tools_of(name))]
        arguments = [
            "--restricted",
            "--strict-mcp-config",
            "--permission-mode=dontAsk",
            f"--tools={','.join([*self._built_in_tools, *skills])}",
            f"--allowed-tools={','.join(allowed)}",
            f"--mcp-config={private}/mcp.json",
            f"--append-system-prompt-file={private}/system.md",
            f"--json-schema={json.dumps(question.schema)}",
        ]
        arguments += [f"--plugin-dir={private}/{_PLUGIN}", f"--add-dir={private}/{_PLUGIN}"] if skills else []
        arguments += ["--continue"] if resume else []
        # After a refusal the CLI would go on with another model, whose answer could not count.
        plan = replace(session.plan, env={**session.plan.env, "CLAUDE_CODE_DISABLE_REFUSAL_FALLBACK": "1"})
        run, result = self.agent.converse(replace(session, plan=plan), prompt, arguments)
        data = result.get("structured_output")
        return replace(run, reply=json.dumps(data)) if data else run

    @property
    def _built_in_tools(self) -> list[str]:
        return [tool.partition("(")[0] for tool in self.tools if not tool.startswith("mcp__")]
