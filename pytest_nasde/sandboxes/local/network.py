"""What a local sandbox reaches: the outside, the gateway, and chosen ports of the host."""

import secrets
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.run_state import Key
from pytest_nasde.sandboxes.base import SandboxRequest
from pytest_nasde.sandboxes.local.namespace import UPLINKS, Namespace, Uplink
from pytest_nasde.sandboxes.proxy.addresses import (
    company_route,
    loopback_address,
    overlaid,
    proxy_settings,
    proxy_variables,
    route_of,
    route_variables,
)
from pytest_nasde.sandboxes.proxy.driver import proxy_command
from pytest_nasde.sandboxes.proxy.loopback import LOOPBACK, LoopbackProxy
from pytest_nasde.sandboxes.proxy.program import Proxy, Route, connect, in_background, is_loopback, split_proxy
from pytest_nasde.sandboxes.shell import pipe_channel

_UPLINK = Key[str | None]("uplink")


class HostNetwork:
    """For a sandbox that shares this machine's network."""

    def __init__(self, request: SandboxRequest) -> None:
        self._request = request
        self._opened = ExitStack()
        self._company = company_route(request.task.project)
        self._own = proxy_settings(request.task.variables("environment").values)

    def variables_for(self, env: Mapping[str, str]) -> dict[str, str]:
        """A command's variables, with those for a proxy."""
        return overlaid(self._variables, env)

    def reach(self, url: str) -> str:
        return url

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        route = self._route(env)._replace(endpoints=endpoints, gateway=port)
        # Not every client can give a password, so there is one only where a login would be lent.
        lends_login = any(split_proxy(url).username for url in route.proxies)
        return proxy_variables(self._serve_on_host(Proxy(LOOPBACK, connect), route, locked=lends_login), route)

    def check(self) -> None:
        """Raises if the network has failed."""

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _variables(self) -> dict[str, str]:
        return overlaid(route_variables(self._company), self._own) if self._company.proxies else {}

    def _route(self, env: Mapping[str, str]) -> Route:
        """As it is taken from the host."""
        variables = overlaid(overlaid(route_variables(self._company), self._own), env)
        return route_of(proxy_settings(variables), of_host=True)

    def _serve_on_host(self, proxy: Proxy, route: Route, *, locked: bool) -> str:
        """Every user of this machine can connect to it, so `locked` gives it a password."""
        self._opened.callback(proxy.close)
        proxy.apply(public=True)
        password = secrets.token_hex(16) if locked else ""
        return f"http://{password and f'nasde:{password}@'}{LOOPBACK}:{proxy.serve(route._replace(password=password))}"


class OwnNetwork(HostNetwork):
    """For a sandbox with a network namespace. Its programs start with it, and are waited for when they are needed."""

    def __init__(self, request: SandboxRequest) -> None:
        super().__init__(request)
        self._is_closed = request.task.config.environment.network == "no-network"
        self._host_ports = [] if self._is_closed else request.task.project.config.local.host_ports
        self._uplink: Uplink | None = None
        self._program: subprocess.Popen[bytes] | None = None

    def start(self, member: int, folder: Path) -> None:
        self.namespace = self._opened.enter_context(closing(Namespace(member)))
        if not self._is_closed:
            # Chosen once, so that a passing fault is an error and not another kind of network for one trial.
            program = self._request.run.once(_UPLINK, lambda: self._first_that_works(folder))
            if program and not self._uplink:
                self._uplink = self._opened.enter_context(closing(Uplink(program, self.namespace, folder)))
        if self._request.reaches_host or self._host_ports or self._needs_proxy:
            _ = self._inside

    def reach(self, url: str) -> str:
        return self._inside.reach(url) if loopback_address(url) else url

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        return self._serve_inside(env, endpoints, port)

    def check(self) -> None:
        if self._uplink:
            self._uplink.check()
        if self._program and (code := self._program.poll()) is not None:
            raise InfrastructureError(Fault.ENGINE, f"the sandbox's proxy has ended with exit code {code}")

    @property
    def _needs_proxy(self) -> bool:
        return not self._is_closed and (bool(self._company.proxies) or not self._uplink)

    @cached_property
    def _variables(self) -> dict[str, str]:
        if self._uplink:
            self._uplink.wait()
        for port in self._host_ports:
            self._inside.reach(f"http://localhost:{port}")
        return self._serve_inside({}) if self._needs_proxy else {}

    @cached_property
    def _inside(self) -> LoopbackProxy:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*self.namespace.entrance, *proxy_command(LOOPBACK, sys.executable)]
        self._program = program = subprocess.Popen(command, cwd="/", bufsize=0, start_new_session=True, **pipes)
        assert program.stdin and program.stdout and program.stderr
        self._opened.callback(in_background, program.wait)
        return self._opened.enter_context(
            closing(LoopbackProxy(pipe_channel(program.stdin, program.stdout, program.stderr)))
        )

    def _serve_inside(
        self, env: Mapping[str, str], endpoints: Sequence[tuple[str, int]] = (), gateway: int = 0
    ) -> dict[str, str]:
        """The outside is reached from the host, which can look names up and has the login for the company's proxy."""
        route = served = Route(closed=True)
        if not self._is_closed:
            route = self._route(env)
            onward = self._serve_on_host(Proxy(LOOPBACK), route, locked=True)
            own = route_of(proxy_settings(self._own, env))
            # In a task's or a variant's variables, localhost is the sandbox.
            http, https = (
                url if is_loopback(split_proxy(url).hostname or "") else onward
                for url in (own.http_proxy, own.https_proxy)
            )
            served = Route(http_proxy=http, https_proxy=https, of_host=[onward])
        url = self._inside.url_for(served._replace(endpoints=endpoints, gateway=gateway))
        only_way = not (self._uplink or self._is_closed)
        return proxy_variables(url, route._replace(endpoints=endpoints), only_way=only_way)

    def _first_that_works(self, folder: Path) -> str | None:
        """One can be installed and still fail, without /dev/net/tun for example."""
        for program in filter(shutil.which, UPLINKS):
            with suppress(InfrastructureError), ExitStack() as trying:
                uplink = trying.enter_context(closing(Uplink(program, self.namespace, folder)))
                uplink.wait()
                self._uplink = uplink
                self._opened.push(trying.pop_all())
                return program
        return None
