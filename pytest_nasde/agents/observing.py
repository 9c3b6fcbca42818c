"""Runs an agent behind the gateway, and puts what was seen there in the place of what the agent says of itself."""

import re
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from urllib.parse import urlsplit

from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.trajectory import Step, TextBudget, ToolCall, Trajectory
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import FailedStart, Fault, InfrastructureError
from pytest_nasde.gateway.limits import Limits
from pytest_nasde.gateway.traffic import Exchange, Traffic
from pytest_nasde.host.cache import digest
from pytest_nasde.host.clock import awake_time
from pytest_nasde.host.run_state import RunState
from pytest_nasde.results.records import GatewayRecord, ModelCall
from pytest_nasde.sandboxes.base import Diverts, Sandbox, SandboxFactory

Objection = Callable[[Exchange], InfrastructureError | None]

_ONLY_INSIDE = re.compile(r"[\w-]+|.+\.(svc|cluster\.local|docker\.internal|containers\.internal)")
# What a CLI makes of a refusal or of a limit.
_GUESSED_FAULTS = frozenset({Fault.AGENT, Fault.MODEL, Fault.RATE_LIMIT})


def why_direct(plan: Plan, sandbox: Sandbox | SandboxFactory) -> str | None:
    """Why the agent has to reach its model without the gateway, if it does."""
    if not plan.wants_gateway:
        return "gateway = false is set"
    if not plan.gateway_urls:
        return "this agent cannot use it" if plan.needs_model else "no api is named"
    if not (isinstance(sandbox, Diverts) or getattr(sandbox, "uses_gateway", False)):
        return "this sandbox cannot reach it"
    hosts = (urlsplit(url).hostname or "" for url in plan.gateway_urls)
    inside = next((host for host in hosts if _ONLY_INSIDE.fullmatch(host) and not _is_known_here(host)), None)
    return inside and f"only the sandbox can reach {inside}"


def direct_urls(plan: Plan, sandbox: Sandbox | SandboxFactory) -> list[str]:
    """What the sandbox itself has to keep open."""
    is_direct = why_direct(plan, sandbox)
    return [url for url in plan.model_urls if is_direct or url not in plan.gateway_urls]


def gateway_record(task: Task, plan: Plan, sandbox: Sandbox | SandboxFactory) -> GatewayRecord:
    reason, keys = why_direct(plan, sandbox), {plan.env[name] for name in plan.keys} & plan.secrets
    # The user may have given the same key to a server, or to the task.
    given = {*plan.equipment.variables.values(), *task.variables("environment").from_host}
    is_inside = plan.holds_login or bool(keys if reason else keys & given)
    return GatewayRecord(not_used_because=reason, credential_inside=is_inside)


def limits_of(plan: Plan, variant: Variant, run: RunState) -> Limits:
    keys = (
        {plan.env[name] for name in plan.keys}
        if plan.keys and not (plan.holds_login and plan.needs_model)
        else plan.secrets
    )
    hosts = {urlsplit(url).netloc for url in plan.gateway_urls or plan.model_urls} or {variant.name}
    return Limits(run, digest(sorted(keys), sorted(hosts)), variant.config.model or "")


@cache
def load_ahead() -> None:
    """While a process's first sandbox starts. The prices too, as an agent's second call waits for its first's cost."""

    def load() -> None:
        for name in ("pytest_nasde.gateway.passage", "cryptography.x509", "genai_prices"):
            import_module(name)

    threading.Thread(target=load, daemon=True).start()


def observed(
    work: Callable[[AgentSession], AgentRun], session: AgentSession, state: RunState, objection: Objection
) -> AgentRun:
    """`objection` is asked before each call to the model."""
    plan, variant, sandbox = session.plan, session.variant, session.sandbox
    if why_direct(plan, sandbox):
        env = {name: sandbox.reach(value) if value in plan.gateway_urls else value for name, value in plan.env.items()}
        return work(replace(session, plan=replace(plan, env=env), host_env=plan.env))

    # These bring the HTTP and TLS libraries.
    from pytest_nasde.gateway.credentials import Placeholders
    from pytest_nasde.gateway.forwarding import Forwarder
    from pytest_nasde.gateway.passage import passage
    from pytest_nasde.gateway.upstream import Upstream

    traffic, reporting, limit_sec = session.traffic, threading.Lock(), session.deadline - awake_time()

    has_ended = False

    def report(own: Sequence[ModelCall] = ()) -> None:
        with reporting:
            if not (has_ended or (own and traffic.exchanges)):
                session.report_spending(own or traffic.calls)

    forwarder = Forwarder(
        traffic,
        Upstream(variant.project.environ, plan.env),
        Placeholders(plan.env, plan.keys, plan.key_urls),
        limits_of(plan, variant, state),
        variant.project.config.defaults.retry_wait_sec,
        objection,
        report,
    )
    try:
        with passage(sandbox, forwarder, plan.gateway_urls, by_address=not plan.needs_model) as (env, on_host):
            inner = replace(session, plan=replace(plan, env=env), host_env=on_host, report_spending=report)
            inner.deadline = awake_time() + limit_sec
            try:
                run = work(inner)
            except Exception as error:
                # An agent on the host lets its SDK's errors through.
                traffic.await_last_calls()
                if isinstance(error, InfrastructureError) or not (
                    traffic.fault(ended_well=False) or traffic.limit_met()
                ):
                    raise
                run = AgentRun()
            traffic.settle(limit_sec, timed_out=session.timed_out)
    finally:
        traffic.await_last_calls()
        with reporting:
            has_ended = True
    return _as_seen(run, session) if traffic.exchanges or traffic.halt or traffic.refused_paths else run


def _as_seen(run: AgentRun, session: AgentSession) -> AgentRun:
    traffic, marks = session.traffic, dict(run.marks)
    ended_well = not (session.timed_out or run.fault or "agent_crashed" in marks)
    fault = traffic.fault(ended_well=ended_well, timed_out=session.timed_out)
    if fault or traffic.limit_met():
        marks.pop("agent_crashed", None)
    if traffic.calls:
        marks.pop("usage_incomplete", None)
    # At its time limit a CLI cannot say whether its last try was being answered.
    is_known = traffic.limit_met() or (session.timed_out and traffic.main)
    is_explained = run.fault and run.fault.kind in _GUESSED_FAULTS and is_known
    has_started = isinstance(run.fault, FailedStart) and traffic.has_answers
    trajectory, shows_use, equipment = run.trajectory, run.shows_use, session.plan.equipment
    if traffic.calls:
        has_own = bool(trajectory.tool_calls or (trajectory.steps and session.plan.needs_model))
        trajectory = _with_calls(trajectory, traffic) if has_own else trajectory_of(traffic)
        # The wire names the tools, but only an adapter knows which of them is a skill or a server's.
        shows_use |= any(own.tools for own in traffic.main) and not (has_own or equipment.skills or equipment.servers)
    return replace(
        run,
        trajectory=trajectory,
        shows_use=shows_use,
        marks=marks | ({} if fault else traffic.marks(session.variant.config.model or "")),
        fault=fault or (None if is_explained or has_started else run.fault),
    )


def trajectory_of(traffic: Traffic) -> Trajectory:
    """For an agent that keeps none. Each conversation beside the main one that offers tools counts as a subagent's."""
    trajectory, shorten, main = Trajectory(), TextBudget(), set(traffic.main)
    for number, exchange in enumerate(list(traffic.exchanges), 1):
        if not (reply := exchange.reply) or not (exchange in main or exchange.tools):
            trajectory.other_calls += exchange.calls
            continue
        calls = [
            ToolCall(use.id or f"call-{number}-{place}", use.name, use.arguments, use.result and shorten(use.result))
            for place, use in enumerate(reply.tools.values(), 1)
        ]
        step = Step("agent", shorten(str(reply.text)), shorten(str(reply.reasoning)), exchange.began.isoformat(), calls)
        _bill(step, exchange, trajectory)
        (trajectory.steps if exchange in main else trajectory.subagents.setdefault(exchange.thread, [])).append(step)
    return trajectory


def _with_calls(trajectory: Trajectory, traffic: Traffic) -> Trajectory:
    """Each call goes to the step that holds its reply. One that fits none still counts."""
    unbilled = list(trajectory.all_steps())
    trajectory.other_calls = []
    for step in unbilled:
        step.call = None
    for exchange in (exchange for exchange in traffic.exchanges if exchange.calls):
        if (place := next((at for at, step in enumerate(unbilled) if _holds(step, exchange)), None)) is not None:
            _bill(unbilled.pop(place), exchange, trajectory)
        else:
            trajectory.other_calls += exchange.calls
    return trajectory


def _holds(step: Step, exchange: Exchange) -> bool:
    if step.source != "agent" or not (reply := exchange.reply):
        return False
    if uses := reply.tools.values():
        # Some CLIs make ids of their own.
        return any(use.id in call.id if use.id else use.name == call.name for use in uses for call in step.tool_calls)
    # A reply without words, such as a compaction's, is not that of the next step which only calls tools.
    return bool(step.message or not step.tool_calls) and step.message.split()[:20] == str(reply.text).split()[:20]


def _bill(step: Step, exchange: Exchange, trajectory: Trajectory) -> None:
    step.call = next(iter(exchange.calls), None)
    trajectory.other_calls += exchange.calls[1:]


@cache
def _is_known_here(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return False
