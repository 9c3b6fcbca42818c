"""The host's end of the proxy program, where that runs in or beside a sandbox."""

import json
import queue
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import last_lines
from pytest_nasde.sandboxes.proxy.program import (
    ANSWER,
    OPEN,
    ORDER,
    Route,
    Tunnel,
    address_of,
    connect,
    in_background,
    is_loopback,
    split_proxy,
)
from pytest_nasde.sandboxes.shell import STDOUT, Channel

_PATIENCE_SEC = 120
_COMPLAINT_BYTES = 4096


def proxy_command(address: str, python: str = "python3") -> list[str]:
    """Runs the program, listening on this address, or on all for an empty one."""
    return [python, "-ISc", files(__package__).joinpath("program.py").read_text(encoding="utf-8"), address]


class DrivenProxy:
    """Has the methods of `Proxy`, for the `proxy_command` at the other end of the channel.

    That end may be within an agent's reach, so the tunnel leads only to the ports that were named here.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._tunnel = channel, Tunnel(channel.write)
        self._asking = threading.Lock()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._complaint = b""
        self._served: set[tuple[str, int]] = set()
        self._forwarded: set[tuple[str, int]] = set()
        # A channel has both streams in one iterator, or its output first.
        self._listeners = [in_background(list, self._output(errors)) for errors in channel.outputs[1:]]
        in_background(self._follow)

    def admit(self, neighbours: Mapping[str, Mapping[str, str]], clients: Sequence[str] | None = None) -> None:
        self._ask("admit", neighbours, clients)

    def answer_names(self) -> None:
        self._ask("answer_names")

    def apply(self, public: bool, hosts: Sequence[str] = (), endpoints: Sequence[tuple[str, int]] = ()) -> None:
        self._ask("apply", public, hosts, endpoints)

    def serve(self, route: Route, at: int = 0) -> int:
        self._served |= {proxy for proxy in map(address_of, map(split_proxy, route.of_host)) if is_loopback(proxy[0])}
        self._served |= {("127.0.0.1", route.gateway)} if route.gateway else set()
        return int(self._ask("serve", route, at))

    def forward(self, host: str, port: int, at: int = 0) -> int:
        self._forwarded.add((host, port))
        return int(self._ask("forward", host, port, at))

    def end_forwards(self) -> None:
        self._forwarded.clear()
        self._ask("end_forwards")

    def close(self) -> None:
        with suppress(OSError):
            self._channel.close()

    def _ask(self, *order: object) -> Any:
        with self._asking:
            self._tunnel.send(ORDER, 0, json.dumps(order).encode())
            try:
                said = self._answers.get(timeout=_PATIENCE_SEC)
            except queue.Empty:
                self.close()
                raise InfrastructureError(Fault.ENGINE, "the egress proxy does not answer") from None
            if not said:
                self._answers.put(said)
                raise InfrastructureError(Fault.ENGINE, f"the egress proxy has ended: {last_lines(self._complaint, 3)}")
        if "problem" in (answer := json.loads(said)):
            raise InfrastructureError(Fault.SETUP, f"the egress proxy cannot {order[0]}: {answer['problem']}")
        return answer["value"]

    def _follow(self) -> None:
        try:
            for kind, number, payload in self._tunnel.receive(self._output(self._channel.outputs[0])):
                if kind == OPEN:
                    host, port = json.loads(payload)
                    self._tunnel.accept(number, partial(self._dial, (str(host), int(port))))
                elif kind == ANSWER and self._asking.locked():
                    self._answers.put(payload)
        except (ValueError, TypeError) as error:
            self._complaint += f"\n{error}".encode()
        finally:
            for listener in self._listeners:
                listener.join(1)
            self._answers.put(b"")

    def _output(self, output: Iterator[tuple[int, bytes]]) -> Iterator[bytes]:
        # Each kind of channel has its own errors for a connection that is gone.
        with suppress(Exception):
            for stream, data in output:
                if stream == STDOUT:
                    yield data
                else:
                    self._complaint = (self._complaint + data)[-_COMPLAINT_BYTES:]

    def _dial(self, target: tuple[str, int]) -> socket.socket:
        if target not in self._served and target not in self._forwarded:
            raise PermissionError(f"port {target[1]} of the host is not open to this sandbox")
        return connect(target)
