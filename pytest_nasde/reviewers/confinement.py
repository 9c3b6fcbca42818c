"""The sandbox of a CLI reviewer. It holds the finished workspace, read-only, and nothing of the trial."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any, cast
from urllib.parse import urlsplit

from pytest_nasde.agents.base import Plan
from pytest_nasde.agents.observing import direct_urls
from pytest_nasde.benchmark.files import File, walk
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.task_file import TaskFile
from pytest_nasde.benchmark.variables import expand
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.gateway.traffic import LONGEST_SILENCE_SEC, MAX_WAIT_SEC
from pytest_nasde.host.run_state import RunState
from pytest_nasde.sandboxes.base import (
    Finished,
    NetworkPolicy,
    Platform,
    Restricts,
    Sandbox,
    SandboxFactory,
    SandboxRequest,
    Tool,
    administer,
    baseline,
    host_list_problems,
)
from pytest_nasde.sandboxes.docker.engine import engine_problem, is_podman
from pytest_nasde.sandboxes.docker.sandbox import Docker
from pytest_nasde.sandboxes.local import bubblewrap
from pytest_nasde.sandboxes.local.sandbox import Local
from pytest_nasde.sandboxes.proxy.addresses import company_route, loopback_address, port_of, proxy_variables
from pytest_nasde.sandboxes.proxy.loopback import LOOPBACK
from pytest_nasde.sandboxes.proxy.program import Proxy, Route, split_proxy

REVIEW_TIMEOUT_SEC = 3600

_LIFETIME_SEC = REVIEW_TIMEOUT_SEC + MAX_WAIT_SEC + LONGEST_SILENCE_SEC + 600
_NOBODY = "65534"
_WORKSPACE = "workspace"


def place_for(project: Project, *, confines_itself: bool, wants_network: bool) -> tuple[SandboxFactory, Task]:
    """Sandboxes and agents work on a task, so it comes with an empty one."""
    settings, where = project.config.evaluation, f"{project.where}: evaluation"
    sandboxes = _sandboxes(where, confines_itself=confines_itself)
    in_container = isinstance(sandboxes, Docker)
    mode = settings.network_mode or ("public" if wants_network else "no-network")
    if mode != "public" and (is_podman() if in_container else not bubblewrap.works()):
        if settings.network_mode or not confines_itself:
            raise ConfigError(
                f"{where}: nothing here can close the reviewer's network; use Docker's own engine, install "
                'bubblewrap (Linux), or set network_mode = "public"'
            )
        mode = "public"
    config = {
        "agent": {"user": _NOBODY if in_container else None},
        "environment": {"network_mode": mode, "allowed_hosts": settings.allowed_hosts},
        "nasde": {"docker": {"build_commands": []}},
    }
    task = Task("review", project.root / ".review", TaskFile.model_validate(config), "", project)
    if problems := [problem.replace(f"{task.where}: ", f"{where}.") for problem in host_list_problems(task)]:
        raise ConfigError(*problems)
    if mode != "public":
        # On Docker the egress proxy then starts with the container. Bubblewrap knows no lists, and gets a `_Fenced`.
        closed = {"network_mode": "allowlist" if in_container else "no-network"}
        environment = task.config.environment.model_copy(update=closed)
        task = replace(task, config=task.config.model_copy(update={"environment": environment}))
    return sandboxes, task


@contextmanager
def confined(sandboxes: SandboxFactory, task: Task, plan: Plan, workspace: Path, run: RunState) -> Iterator[Sandbox]:
    """With the plan's private files and logins under `layout.private`."""
    user, in_container = task.config.agent.user, isinstance(sandboxes, Docker)

    def tools(platform: Platform) -> Sequence[Tool]:
        mounted = [] if in_container else [Tool(_WORKSPACE, workspace)]
        return [*(plan.tools(platform) if plan.tools else ()), *mounted]

    sandbox = sandboxes.start(SandboxRequest(task, None, run, _LIFETIME_SEC, tools, reaches_host=True))
    try:
        layout = sandbox.layout = replace(sandbox.layout, workdir=f"{sandbox.layout.tools}/{_WORKSPACE}")
        if in_container:
            # A volume would outlive a run that is killed. These files are root's, so the CLI cannot change them.
            administer(sandbox, f"mkdir -p {quote(layout.workdir)} && chown {user} {quote(layout.private)}")
            paths = walk(workspace, skip=())
            sandbox.upload(File(f"{layout.workdir}/{path}", (workspace / path).read_bytes()) for path in paths)
        own = [*plan.private, *plan.logins, File("home/.keep", b"")]
        sandbox.upload((file.under(layout.private) for file in own), user=user)
        with _connected(sandbox, task, plan) as connected:
            yield connected
    finally:
        # The run's last sweep gets another go at it, and a review must not be lost to tidying up.
        with suppress(InfrastructureError, OSError):
            sandbox.close()


def _sandboxes(where: str, *, confines_itself: bool) -> SandboxFactory:
    if bubblewrap.works():
        return Local()
    if not (problem := engine_problem()):
        return Docker()
    if confines_itself:
        return Local(allow_unconfined=True)
    raise ConfigError(
        f"{where}: this reviewer runs commands, and nothing here can keep them to the workspace; start "
        f'Docker, install bubblewrap (Linux), or use backend = "claude" with only Read, Grep and Glob ({problem})'
    )


@contextmanager
def _connected(sandbox: Sandbox, task: Task, plan: Plan) -> Iterator[Sandbox]:
    """Opens the way to what is not on the host's loopback. `reach` does that for the rest."""
    written = {name: server.url for name, server in plan.equipment.servers.items() if server.url}
    urls = [*direct_urls(plan, sandbox), *expand(written, plan.equipment.variables, "", inline=True).values.values()]
    policy = replace(baseline(task), model_urls=[url for url in urls if not loopback_address(url)])
    with ExitStack() as closing_all:
        if isinstance(sandbox, Restricts):
            sandbox.use_network(policy)
        elif policy.mode != "public" and (policy.allowed_hosts or policy.model_urls):
            proxy = closing_all.enter_context(closing(Proxy(LOOPBACK)))
            sandbox = cast(Sandbox, _Fenced(sandbox, proxy, policy, company_route(task.project)))
        yield sandbox


class _Fenced:
    """A sandbox without a network, whose commands are pointed at a proxy on the host that enforces a policy."""

    def __init__(self, sandbox: Sandbox, proxy: Proxy, policy: NetworkPolicy, company: Route) -> None:
        self._sandbox, self._proxy, self._company = sandbox, proxy, company
        endpoints = [(urlsplit(url).hostname or "", port_of(url)) for url in policy.model_urls]
        proxy.apply(public=False, hosts=policy.allowed_hosts, endpoints=endpoints)
        self._variables = self.divert((), 0, {})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sandbox, name)

    def exec(self, command: str, *, env: Mapping[str, str] | None = None, **options: Any) -> Finished:
        return self._sandbox.exec(command, env={**self._variables, **(env or {})}, **options)

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        # Every user of this machine can connect to the proxy, and none may borrow the login for the company's.
        password = secrets.token_hex(16) * any(split_proxy(url).username for url in self._company.proxies)
        route = self._company._replace(endpoints=endpoints, gateway=port, password=password)
        url = f"http://{password and f'nasde:{password}@'}{LOOPBACK}:{self._proxy.serve(route)}"
        return proxy_variables(self._sandbox.reach(url), route, only_way=True)
