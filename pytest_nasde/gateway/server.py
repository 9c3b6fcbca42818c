"""Takes HTTP requests on the host's loopback: directly for one origin, or as an HTTPS proxy for a few."""

import json
import select
import socket
import ssl
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

import h11

from pytest_nasde.sandboxes.proxy.addresses import origin_of

MAX_REQUEST_BYTES = 100_000_000

# They are about one connection, not about the request or the reply.
_HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "expect",
    }
)


@dataclass(frozen=True)
class Request:
    method: str
    origin: str
    target: str
    headers: list[tuple[str, str]] = field(repr=False)
    body: bytes = field(repr=False)

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])

    def header(self, name: str) -> str:
        return next((value for own, value in self.headers if own.lower() == name), "")


class Client:
    """One connection from a sandbox. Writing to one that has gone does nothing."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=1_000_000)
        self._is_gone = False

    @property
    def is_gone(self) -> bool:
        """Whoever waits for a reply sends nothing more, except to hang up."""
        if not self._is_gone:
            waiting = select.poll()
            waiting.register(self.connection, select.POLLIN)
            self._is_gone = bool(waiting.poll(0))
        return self._is_gone

    def read(self) -> tuple[h11.Request, bytes] | None:
        if self._http.our_state is not h11.IDLE:
            if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
                return None
            self._http.start_next_cycle()
        self._is_gone, body = False, bytearray()
        head: h11.Request | None = None
        while True:
            match self._http.next_event():
                case h11.NEED_DATA:
                    if self._http.they_are_waiting_for_100_continue:
                        self._send(h11.InformationalResponse(status_code=100, headers=[]))
                    self._http.receive_data(self.connection.recv(262_144))
                case h11.Request() as begun:
                    head = begun
                case h11.Data(data=data):
                    body += data
                    if len(body) > MAX_REQUEST_BYTES:
                        self.refuse(413, f"a request may hold at most {MAX_REQUEST_BYTES:,} bytes")
                        return None
                case h11.EndOfMessage() if head:
                    return head, bytes(body)
                case _:
                    return None

    def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        kept = [
            (name.encode(), value.strip().encode("latin-1"))
            for name, value in headers
            if name.lower() not in _HOP_BY_HOP
        ]
        self._send(h11.Response(status_code=status, headers=kept))

    def write(self, data: bytes) -> None:
        if data:
            self._send(h11.Data(data=data))

    def end(self) -> None:
        """A reply that is begun and not ended closes the connection, which tells the client that it broke off."""
        self._send(h11.EndOfMessage())

    def answer(self, status: int, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        kept = [(name, value) for name, value in headers if name.lower() != "content-length"]
        self.begin(status, [*kept, ("content-length", str(len(body)))])
        self.write(body)
        self.end()

    def refuse(self, status: int, why: str) -> None:
        error = {"type": "gateway_error", "code": status, "message": f"pytest-nasde's gateway: {why}"}
        headers = [("content-type", "application/json"), ("x-should-retry", "false")]
        self.answer(status, headers, json.dumps({"type": "error", "error": error}).encode())

    def _send(self, event: h11.Event) -> None:
        try:
            self.connection.sendall(self._http.send(event) or b"")
        except (OSError, h11.LocalProtocolError):
            self._is_gone = True
            self._http.send_failed()


class GatewayServer:
    def __init__(self, handle: Callable[[Request, Client], None]) -> None:
        self._handle = handle
        self._sockets: set[socket.socket] = set()
        self._ports: list[int] = []
        self._is_closed = False

    def serve_origin(self, origin: str) -> int:
        """A port at which plain HTTP stands for this origin."""
        return self._listen(lambda connection: self._converse(connection, origin))

    def serve_proxy(self, origins: Collection[str], context: ssl.SSLContext) -> int:
        return self._listen(lambda connection: self._open_tunnel(connection, origins, context))

    def close(self) -> None:
        self._is_closed = True
        for port in self._ports:
            # On every system, a connection wakes whoever waits in `accept`.
            with suppress(OSError):
                socket.create_connection(("127.0.0.1", port), 1).close()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _listen(self, serve: Callable[[socket.socket], None]) -> int:
        listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self._ports.append(port := int(listener.getsockname()[1]))

        def attend(connection: socket.socket) -> None:
            # TLS takes the first socket's descriptor away, so a second one is kept to cut it with.
            with suppress(OSError, ValueError, h11.ProtocolError), connection, connection.dup() as handle:
                self._sockets.add(handle)
                try:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    if not self._is_closed:
                        serve(connection)
                finally:
                    self._sockets.discard(handle)

        def accept() -> None:
            with listener, suppress(OSError):
                while not self._is_closed:
                    threading.Thread(target=attend, args=(listener.accept()[0],), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return port

    def _open_tunnel(self, connection: socket.socket, origins: Collection[str], context: ssl.SSLContext) -> None:
        client = Client(connection)
        if not (found := client.read()):
            return
        origin = origin_of(f"https://{found[0].target.decode('latin-1')}") if found[0].method == b"CONNECT" else ""
        if origin not in origins:
            client.refuse(403, "it leads only to the agent's model")
            return
        client.begin(200, [])
        with context.wrap_socket(connection, server_side=True) as secured:
            self._converse(secured, origin)

    def _converse(self, connection: socket.socket, origin: str) -> None:
        client = Client(connection)
        while found := client.read():
            head, body = found
            headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers.raw_items()]
            # The connection alone decides where a key goes, never what the request says of its host.
            kept = [own for own in headers if own[0].lower() not in {*_HOP_BY_HOP, "host", "content-length"}]
            request = Request(head.method.decode(), origin, head.target.decode("latin-1"), kept, body)
            if not request.target.startswith("/"):
                client.refuse(400, "it is no proxy for plain HTTP")
            elif request.header("upgrade").lower() == "websocket":
                client.refuse(426, "it speaks HTTP only")
            else:
                self._handle(request, client)
