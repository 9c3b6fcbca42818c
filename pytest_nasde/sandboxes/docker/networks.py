"""One trial's networks, and its way to the host.

Those of a restricted task have no route out, and the host has no address on them. The egress proxy is the one way out,
except in a public phase, when each container joins the default bridge as well. Other tasks get a proxy only once they
need one: to reach the host's loopback, or to stand in front of the user's own.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pytest_nasde.benchmark.task_file import MAIN
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.run_state import Key
from pytest_nasde.sandboxes.base import NetworkPolicy, SandboxRequest, baseline, is_restricted, network_modes
from pytest_nasde.sandboxes.docker.base_images import pulled_image
from pytest_nasde.sandboxes.docker.company import containers_route, needs_front
from pytest_nasde.sandboxes.docker.compose.project import Compose
from pytest_nasde.sandboxes.docker.egress import (
    ProxyContainer,
    is_on_another_network,
    leads_here,
    proxy_image_name,
    run_once,
    subnet_of,
)
from pytest_nasde.sandboxes.docker.engine import (
    RUN_LABEL,
    TRIAL_LABEL,
    attachments,
    engine,
    is_local,
    is_podman,
    remove_labelled,
)
from pytest_nasde.sandboxes.proxy.addresses import (
    NODE_HEEDS_PROXIES,
    exempting,
    in_both_cases,
    loopback_address,
    overlaid,
    port_of,
    proxy_settings,
    proxy_variables,
    redirected,
    route_of,
    route_variables,
)
from pytest_nasde.sandboxes.proxy.program import Proxy, Route, is_loopback, split_proxy

_CLOSES_NETWORKS = Key[bool]("closes networks")
_BRIDGE_LEADS_HERE = Key[bool]("bridge leads here")

_NO_HOST_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}
_EGRESS_PORT = 3128


class Networks:
    def __init__(self, request: SandboxRequest, compose: Compose, run_in_main: Callable[[str], object]) -> None:
        self.project = f"nasde-{secrets.token_hex(8)}"
        self.labels = {RUN_LABEL: request.run.id, TRIAL_LABEL: self.project}
        self.names: dict[str, str] = {}
        self.is_restricted = is_restricted(request.task)
        self._request, self._compose, self._modes = request, compose, network_modes(request.task)
        self._run_in_main = run_in_main
        self._policy = NetworkPolicy("no-network" if self.is_restricted else "public")
        self._company = containers_route(request.task.project)
        self._containers: Mapping[str, str] = {}
        self._proxy: Proxy | ProxyContainer | None = None
        self._beside: ProxyContainer | None = None
        """One that shares `main`'s loopback, names and networks."""
        self._addresses: dict[str, str] = {}
        """Where each of the compose file's networks finds the proxy."""
        self._shared_port = 0
        """The proxy's port for every service, if it has one."""
        self._forwards: dict[tuple[str, int], int] = {}

    def create(self, image: str) -> None:
        needs_egress = self.is_restricted and self._modes != {"no-network"}
        if self._request.task.compose_file or needs_egress:
            self._create_networks()
        if needs_egress:
            self._open_egress()
        elif not self.is_restricted and needs_front(self._company):
            self._open_front(image)

    def main_settings(self) -> dict[str, Any]:
        """For its `HostConfig`."""
        first = self.names[self._networks_of(MAIN)[0]] if self.names else "none" if self.is_restricted else "default"
        if not self.is_restricted:
            return {"NetworkMode": first}
        # With raw sockets, frames could be sent to the host's end of the bridge although it has no address.
        dropped = [*self._compose.main.get("cap_drop", ()), "NET_RAW"]
        return {"NetworkMode": first, "Dns": self.resolvers(MAIN), "CapDrop": dropped}

    def adopt(self, containers: Mapping[str, str]) -> None:
        """Puts the services, created but not yet started, under the task's baseline."""
        self._containers = containers
        if self._request.task.compose_file:
            self._join_main(leaving=self.names[self._networks_of(MAIN)[0]])
        self.use(baseline(self._request.task))

    def have_started(self) -> None:
        """The services have their addresses only now."""
        if self._shared_port and not self.is_restricted:
            self._admit()

    def resolvers(self, service: str) -> list[str]:
        """Left alone, the engine would pass on any question, and names can carry data."""
        return [self._proxy_address(service) if self._proxy else "127.0.0.1"]

    def lasting_variables(self, service: str, own: Mapping[str, str]) -> dict[str, str]:
        """For what a container starts by itself: its `own`, and ours where those leave room."""
        return overlaid(
            self._shared_variables(service) if "allowlist" in self._modes else self._company_variables(service), own
        )

    def command_variables(self, lasting: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
        """For a command in `main`, whose container has the `lasting` ones."""
        if self._policy.mode != "public":
            return {**self._shared_variables(MAIN), **own}
        variables = overlaid(proxy_settings(lasting), own) if self._company.proxies and proxy_settings(own) else {**own}
        settings = proxy_settings(lasting, variables)
        if self._forwards and route_of(settings).proxies:
            # No other proxy could find the addresses that `reach` has given.
            variables |= in_both_cases({"no_proxy": exempting(settings.get("no_proxy", ""), self._proxy_address(MAIN))})
        return variables

    def use(self, policy: NetworkPolicy) -> None:
        policy = replace(policy, allowed_hosts=tuple(policy.allowed_hosts), model_urls=tuple(policy.model_urls))
        if policy.mode not in self._modes:
            raise InfrastructureError(Fault.SETUP, f"the sandbox was not made for network_mode {policy.mode}")
        if not self.is_restricted:
            return
        if self._proxy and self._forwards:
            self._proxy.end_forwards()
            self._forwards.clear()
        if policy == self._policy:
            return
        if policy.model_urls and not self._proxy:
            self._open_egress()
        if self._proxy:
            endpoints = [
                (urlsplit(url).hostname or "", port_of(url)) for url in policy.model_urls if not loopback_address(url)
            ]
            hosts = policy.allowed_hosts if policy.mode == "allowlist" else ()
            self._proxy.apply(policy.mode == "public", hosts, endpoints)
        if (policy.mode == "public") != (self._policy.mode == "public"):
            with engine() as api:
                move = api.connect_container_to_network
                for name, container in self._containers.items():
                    if "networks" in self._compose.services[name] and self._ways_out(name):
                        (move if policy.mode == "public" else api.disconnect_container_from_network)(
                            container, "bridge"
                        )
        self._policy = policy

    def reach(self, url: str) -> str:
        if (target := loopback_address(url)) is None:
            return url
        if target not in self._forwards:
            self._forwards[target] = self._opened().forward(*target)
        return redirected(url, self._proxy_address(MAIN), self._forwards[target])

    def divert(
        self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str], own_names: Sequence[str]
    ) -> dict[str, str]:
        """`env` has all of the command's variables, and `own_names` are those that only `main` can look up."""
        proxy, only_way = self._opened(), self._policy.mode != "public"
        address, company = self._proxy_address(MAIN), self._company
        route = company if only_way else route_of(proxy_settings(env))
        if self._shared_port and (shared := f"http://{address}:{self._shared_port}") in route.proxies:
            # One hop is enough.
            route = route._replace(
                http_proxy=company.http_proxy if route.http_proxy == shared else route.http_proxy,
                https_proxy=company.https_proxy if route.https_proxy == shared else route.https_proxy,
                no_proxy=exempting(f"{route.no_proxy},{company.no_proxy}"),
                of_host=company.of_host,
            )
        route = route._replace(endpoints=endpoints, gateway=port, closed=not (only_way or self._ways_out(MAIN)))
        direct = [address, *self._compose.host_names, *own_names]
        hops = [split_proxy(url).hostname or "" for url in route.proxies]
        if not (self.is_restricted or route.of_host) and any(is_loopback(hop) or hop in own_names for hop in hops):
            proxy, address = self._beside_main(), "127.0.0.1"
        return proxy_variables(f"http://{address}:{proxy.serve(route)}", route, direct, only_way=only_way)

    def close_proxies(self) -> None:
        with ExitStack() as steps:
            for proxy in filter(None, {self._proxy, self._beside}):
                steps.callback(proxy.close)

    def remove(self) -> None:
        """With every container and volume of the trial."""
        if self.names:
            remove_labelled(TRIAL_LABEL, self.project)

    def _create_networks(self) -> None:
        if self.is_restricted and not self._request.run.once(_CLOSES_NETWORKS, _closes_networks):
            problem = "this engine would leave the host's ports open to the sandbox; use Docker 20.10 or later"
            raise InfrastructureError(Fault.SETUP, f"network_mode: {problem}")
        for key, settings in self._compose.networks.items():
            name = self.names[key] = f"{self.project}-{key}"
            closed = self.is_restricted or bool(settings.get("internal"))
            options = _NO_HOST_ADDRESS if self.is_restricted else None
            with engine() as api:
                api.create_network(name, "bridge", options, internal=closed, labels=self.labels)

    def _opened(self) -> Proxy | ProxyContainer:
        if not self._proxy and self.is_restricted:
            self._open_egress()
        elif not self._proxy:
            self._open_for_main()
        assert self._proxy
        return self._proxy

    def _open_egress(self) -> None:
        if not self.names:
            self._create_networks()
            if self._containers:
                self._join_main(leaving="none")
        proxy = self._start_container()
        proxy.admit(self._neighbours())
        proxy.answer_names()
        self._shared_port = proxy.serve(self._company, _EGRESS_PORT)

    def _open_front(self, image: str) -> None:
        """Before any service starts, since each is told of it then."""
        proxy = (
            self._start_on_host(partial(run_once, image, self.labels, self._mains_way_out())) or self._start_container()
        )
        proxy.apply(public=True)
        self._shared_port = proxy.serve(self._company)
        if self.names:
            proxy.admit(self._neighbours(), self._subnets())

    def _open_for_main(self) -> None:
        if proxy := self._start_on_host(self._run_in_main):
            proxy.apply(public=True)
            self._admit()
        else:
            self._proxy, self._addresses = self._beside_main(), dict.fromkeys(self._compose.networks, "127.0.0.1")

    def _beside_main(self) -> ProxyContainer:
        if not self._beside:
            self._beside = ProxyContainer(self._proxy_image(), self.labels, beside=self._containers[MAIN])
            self._beside.apply(public=True)
        return self._beside

    def _start_on_host(self, run: Callable[[str], object]) -> Proxy | None:
        if not (self._ways_out(MAIN) and is_local() and (address := subnet_of(self._mains_way_out())[1])):
            return None
        # A firewall can treat the default bridge and a trial's own differently.
        if not self._request.run.once(_BRIDGE_LEADS_HERE.of(bool(self.names)), partial(leads_here, address, run)):
            return None
        self._proxy = Proxy(address, bars=partial(is_on_another_network, self._subnets()))
        self._addresses = dict.fromkeys(self._compose.networks, address)
        return self._proxy

    def _start_container(self) -> ProxyContainer:
        self._proxy = ProxyContainer(self._proxy_image(), self.labels)
        names = self.names or {"default": "bridge"}
        joined = self._proxy.join(list(names.values()))
        self._addresses = {key: joined[name] for key, name in names.items()}
        return self._proxy

    def _proxy_image(self) -> str:
        return str(pulled_image(proxy_image_name(self._request), self._request)["Id"])

    def _admit(self) -> None:
        assert self._proxy
        joined = {name: attachments(container) for name, container in self._containers.items()}
        own = [network["IPAddress"] for network in joined[MAIN].values()]
        clients = self._subnets() if self._shared_port and self.names else own
        if isinstance(self._proxy, ProxyContainer):
            return self._proxy.admit(self._neighbours(), clients)
        # The engine's name server answers only containers.
        found = {
            alias: address
            for key in self._networks_of(MAIN)
            for name, networks in joined.items()
            if (address := networks.get(self.names.get(key, ""), {}).get("IPAddress"))
            for alias in self._compose.aliases(name, key)
        }
        return self._proxy.admit({self._proxy_address(MAIN): found}, clients)

    def _neighbours(self) -> dict[str, dict[str, str]]:
        names_on = self._compose.names_on
        return {address: {name: name for name in names_on(key)} for key, address in self._addresses.items()}

    def _subnets(self) -> list[str]:
        return [subnet_of(name)[0] for name in self.names.values() or ["bridge"]]

    def _join_main(self, leaving: str) -> None:
        with engine() as api:
            api.disconnect_container_from_network(self._containers[MAIN], leaving)
            for key in self._networks_of(MAIN):
                aliases = self._compose.aliases(MAIN, key)
                api.connect_container_to_network(self._containers[MAIN], self.names[key], aliases=aliases)

    def _networks_of(self, name: str) -> list[str]:
        service = self._compose.services[name]
        kind, _, other = service.get("network_mode", "").partition(":")
        return self._networks_of(other) if kind == "service" else list(service.get("networks", ()))

    def _ways_out(self, service: str) -> list[str]:
        return [key for key in self._networks_of(service) if not self._compose.networks[key].get("internal")]

    def _mains_way_out(self) -> str:
        return self.names.get(next(iter(self._ways_out(MAIN)), ""), "bridge")

    def _proxy_address(self, service: str) -> str:
        return self._addresses[self._networks_of(service)[0]]

    def _shared_variables(self, service: str) -> dict[str, str]:
        if not (self._shared_port and self._networks_of(service)):
            return {}
        address = self._proxy_address(service)
        url = f"http://{address}:{self._shared_port}"
        return proxy_variables(url, Route(), [address, *self._compose.host_names], only_way=True)

    def _company_variables(self, service: str) -> dict[str, str]:
        if not (self._company.proxies and "public" in self._modes and self._ways_out(service)):
            return {}
        if self.is_restricted:
            return self._shared_variables(service)
        own = [self._proxy_address(service)] if self._shared_port else []
        front = f"http://{own[0]}:{self._shared_port}" if own else ""
        return route_variables(self._company, front, [*own, *self._compose.host_names]) | NODE_HEEDS_PROXIES


def _closes_networks() -> bool:
    """Other engines pass over the option that keeps the host off a network."""
    with engine() as api:
        return not is_podman() and tuple(map(int, api.api_version.split("."))) >= (1, 41)
