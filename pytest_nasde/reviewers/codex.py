"""Codex as a reviewer."""

import json
from contextlib import suppress
from dataclasses import replace

from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.codex.agent import Codex, Config, server_config
from pytest_nasde.agents.codex.login import codex_login
from pytest_nasde.agents.models import CHATGPT_REVIEW_MODEL, CODEX_REVIEW_MODEL
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.errors import ConfigError
from pytest_nasde.reviewers.base import Question
from pytest_nasde.reviewers.cli import READING_TOOLS, CliReviewer
from pytest_nasde.sandboxes.proxy.addresses import PROXY_NAMES

_SHELL_TOOLS = (*READING_TOOLS, "Bash", "Skill")
# Codex gives a server that it starts only the variables that are named.
_NETWORK_VARIABLES = [
    *PROXY_NAMES,
    *map(str.upper, PROXY_NAMES),
    "NODE_USE_ENV_PROXY",
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_FILE",
]


class CodexReviewer(CliReviewer):
    name = "codex"
    agent: Codex = Codex()

    @property
    def default_model(self) -> str:
        # `prepare` reports a missing login.
        with suppress(ConfigError):
            if codex_login(self.project.environ, {}, "").files:
                return CHATGPT_REVIEW_MODEL
        return CODEX_REVIEW_MODEL

    @property
    def confines_itself(self) -> bool:
        """Its own read-only mode lets a command read the whole machine."""
        return False

    @property
    def has_shell(self) -> bool:
        return True

    def problems(self) -> list[str]:
        problems = [
            f"allowed_tools: Codex has no {tool}; it reads through its shell, so name only MCP tools"
            for tool in self.tools
            if tool not in _SHELL_TOOLS and not tool.startswith("mcp__")
        ]
        if "claude" in self.model.lower() or self.model in {"opus", "sonnet", "haiku"}:
            problems.append(
                f"model: Codex cannot run {self.model}; name an OpenAI model such as {self.default_model}, "
                'or set backend = "claude"'
            )
        return problems

    def with_skills(self, plan: Plan) -> Plan:
        return replace(plan, private=[replace(file, path=f"home{file.path[1:]}") for file in plan.outside])

    def converse(self, session: AgentSession, question: Question, prompt: str, *, resume: bool) -> AgentRun:
        schema = f"{session.private}/schema.json"
        session.write({schema: json.dumps(question.schema)})
        servers = {name: self._server_config(name, server) for name, server in session.servers().items()}
        config = {
            "developer_instructions": question.system,
            "project_doc_max_bytes": 0,
            "web_search": "disabled",
            "skills": {"include_instructions": bool(session.plan.equipment.skills), "bundled": {"enabled": False}},
            "features": {"multi_agent": False, "shell_snapshot": False, "omit_skill_descriptions": False},
            "shell_environment_policy": {"inherit": "core"},
            "mcp_servers": servers,
        }
        # Its own sandbox cannot start inside a container. Ours keeps the workspace read-only.
        arguments = ["--dangerously-bypass-approvals-and-sandbox", "--ignore-rules", f"--output-schema={schema}"]
        arguments += ["resume", "--last"] if resume else []
        return self.agent.converse(session, prompt, arguments, config)

    def _server_config(self, name: str, server: McpServer) -> Config:
        limited = {"enabled_tools": self.tools_of(name)} if self.tools_of(name) else {}
        return {**server_config(server), **limited, **({"env_vars": _NETWORK_VARIABLES} if server.command else {})}
