"""Agents that are only a script: `command`, `oracle` and `nop`."""

from pytest_nasde.agents.base import AgentRun, BaseAgent, Plan, Session
from pytest_nasde.agents.trajectory import Step, Trajectory
from pytest_nasde.benchmark.files import files_digest
from pytest_nasde.benchmark.mcp import mcp_json
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.sandboxes.scripts import script_command

MAX_REPLY_BYTES = 100_000


class Command(BaseAgent):
    def plan(self, task: Task, variant: Variant) -> Plan:
        if not variant.config.command:
            raise ConfigError(f'{variant.where}: command: is required with agent = "command"; add it')
        return super().plan(task, variant)

    def run(self, session: Session) -> AgentRun:
        config = session.variant.config
        given = {"NASDE_MODEL": config.model, "NASDE_EFFORT": config.reasoning_effort}
        env = {name: value for name, value in given.items() if value}
        if session.plan.equipment.servers:
            env["NASDE_MCP_CONFIG"] = f"{session.private}/mcp.json"
            session.write({env["NASDE_MCP_CONFIG"]: mcp_json(session.servers())})
        printed = bytearray()

        def keep_end(data: bytes) -> None:
            printed.extend(data)
            if len(printed) > MAX_REPLY_BYTES:
                # Whole lines only: half a secret would get past the redactor.
                printed[:] = printed[-MAX_REPLY_BYTES:].partition(b"\n")[2]

        done = session.exec(config.command or "", stdin=session.task.instruction, env=env, stdout=keep_end)
        reply = printed.decode(errors="replace")
        run = AgentRun(Trajectory([Step(message=reply)]), reply)
        if done.exit_code in {126, 127}:
            run.fault = InfrastructureError(Fault.AGENT, f"the command could not start (exit code {done.exit_code})")
        return run


class Oracle:
    def plan(self, task: Task, variant: Variant) -> Plan:
        given, own = variant.variables(), task.variables("solution")
        identity = (files_digest(task.solution), task.config.solution.env)
        return Plan(
            trusted=True, env=given.values | own.values, secrets=given.from_host | own.from_host, identity=identity
        )

    def run(self, session: Session) -> AgentRun:
        folder, files = session.sandbox.layout.solution, session.task.solution
        session.sandbox.upload(file.under(folder) for file in files)
        session.exec(script_command(folder, "solve.sh", files))
        return AgentRun()


class Nop:
    def plan(self, task: Task, variant: Variant) -> Plan:
        return Plan(trusted=True)

    def run(self, session: Session) -> AgentRun:
        return AgentRun()
