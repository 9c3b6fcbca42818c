"""Where a trial's proxy runs: in a container, or in this process if containers can reach it here."""

import ipaddress
import secrets
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.base import SandboxRequest
from pytest_nasde.sandboxes.docker.engine import attachments, channel, engine, remove_container
from pytest_nasde.sandboxes.proxy.driver import DrivenProxy, proxy_command
from pytest_nasde.sandboxes.proxy.program import in_background

KNOCK_SEC = 3

_KNOCK = """
if command -v bash; then bash -c 'echo {word} >/dev/tcp/{address}/{port}'
elif command -v nc; then echo {word} | nc {address} {port}
else wget -Y off -O- http://{address}:{port}/{word} || curl --noproxy '*' http://{address}:{port}/{word}; fi
"""


def proxy_image_name(request: SandboxRequest) -> str:
    return request.task.project.environ.get("NASDE_GATE_IMAGE") or "python:3.12-slim"


class ProxyContainer(DrivenProxy):
    def __init__(self, image: str, labels: Mapping[str, str], *, beside: str = "") -> None:
        """On the default bridge, or else on the loopback of the container that it is `beside`."""
        host: dict[str, object] = {"AutoRemove": True, "LogConfig": {"Type": "none"}, "CapDrop": ["ALL"]}
        if beside:
            host["NetworkMode"] = f"container:{beside}"
        else:
            host |= {"NetworkMode": "bridge", "CapAdd": ["NET_BIND_SERVICE"], "Sysctls": {"net.ipv4.ip_forward": "0"}}
        command = proxy_command("127.0.0.1" if beside else "")
        settings: dict[str, object] = {"Image": image, "Entrypoint": command, "Cmd": [], "User": "0"}
        settings |= {"Labels": labels, "OpenStdin": True, "StdinOnce": True, "HostConfig": host}
        with engine() as api:
            self.container = api.create_container_from_config(settings)["Id"]
            streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
            super().__init__(channel(api.attach_socket(self.container, streams)))
        try:
            with engine() as api:
                api.start(self.container)
        except BaseException:
            with suppress(InfrastructureError):
                self.close()
            raise

    def join(self, networks: Sequence[str]) -> dict[str, str]:
        """Its address on each."""
        with engine() as api:
            for network in networks:
                if network != "bridge":
                    api.connect_container_to_network(self.container, network)
        joined = attachments(self.container)
        # Podman has a name of its own for the default bridge.
        return {network: (joined.get(network) or next(iter(joined.values())))["IPAddress"] for network in networks}

    def close(self) -> None:
        try:
            remove_container(self.container)
        finally:
            super().close()


def subnet_of(network: str) -> tuple[str, str]:
    """Its IPv4 range, and the address in it of the engine's machine."""
    with engine() as api:
        pools = api.inspect_network(network)["IPAM"]["Config"] or ()
    for pool in pools:
        if (subnet := ipaddress.ip_network(pool["Subnet"], strict=False)).version == 4:
            return str(subnet), pool.get("Gateway") or str(subnet[1])
    return "", ""


def leads_here(address: str, run: Callable[[str], object]) -> bool:
    """Whether a container that is given a script to `run` reaches this process at its bridge's address.

    Only trying tells. A firewall may be in the way, and a forwarded socket's machine may have the same address as ours.
    """
    word, heard = secrets.token_hex(8), list[bytes]()

    def listen() -> None:
        with suppress(OSError), listener.accept()[0] as caller:
            caller.settimeout(KNOCK_SEC)
            heard.append(caller.recv(999))

    try:
        listener = socket.create_server((address, 0))
    except OSError:
        return False
    with listener:
        listener.settimeout(10 * KNOCK_SEC)
        listening = in_background(listen)
        run(_KNOCK.format(word=word, address=address, port=listener.getsockname()[1]))
        listening.join(0.5)
    return any(word.encode() in said for said in heard)


def run_once(image: str, labels: Mapping[str, str], network: str, script: str) -> None:
    """In a container of its own, for up to `KNOCK_SEC`."""
    from requests import RequestException

    settings = {"Image": image, "Entrypoint": ["/bin/sh", "-c", script], "Cmd": [], "Labels": labels}
    with engine() as api:
        container = api.create_container_from_config({**settings, "HostConfig": {"NetworkMode": network}})["Id"]
        try:
            api.start(container)
            with suppress(RequestException):
                api.wait(container, timeout=KNOCK_SEC)
        finally:
            remove_container(container)


def is_on_another_network(own: Collection[str], address: str) -> bool:
    """The engine keeps its networks apart, whereas the host reaches them all. `own` has ranges."""
    found = ipaddress.ip_address(address)
    found = getattr(found, "ipv4_mapped", None) or found
    if found.is_global:
        return False
    try:
        with engine() as api:
            networks = [network for network in api.networks() if network["Driver"] == "bridge"]
    except InfrastructureError as error:
        raise ConnectionError(error) from None
    for network in networks:
        pools = network["IPAM"]["Config"] or ()
        if not any(pool["Subnet"] in own for pool in pools):
            for pool in pools:
                subnet = ipaddress.ip_network(pool["Subnet"], strict=False)
                if found in subnet and str(found) != (pool.get("Gateway") or str(subnet[1])):
                    return True
    return False
