"""An HTTP proxy that lets through what a policy lists, and a tunnel from it to the host's loopback.

It is one file on the standard library of Python 3.8, since it also runs as `python3 -c` in or beside a sandbox. There
it takes its orders over its input and output, which carry the tunnel too, and ends when the input does.
"""

from __future__ import annotations

import base64
import io
import ipaddress
import itertools
import json
import os
import queue
import re
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

CHUNK = 65536
WINDOW = 4 * CHUNK
"""How much of one connection may be under way in the tunnel, in each direction."""
ORDER, ANSWER, OPEN, OPENED, REFUSED, DATA, TAKEN, DEAF = range(8)

_FRAME = struct.Struct("!BII")
_FRAME_LIMIT = 16 * CHUNK
_HEAD_LIMIT = 65536
_CONNECT_SEC = 30
_VET_SEC = 0.5
_DNS_PORT = 53
OWN_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Route(NamedTuple):
    """Where the requests to one port of the proxy go."""

    endpoints: Sequence[tuple[str, int]] = ()
    """A CONNECT for one of these is handed to the proxy at the port `gateway` of the host's loopback."""
    gateway: int = 0
    http_proxy: str = ""
    https_proxy: str = ""
    no_proxy: str = ""
    of_host: Sequence[str] = ()
    """Those of the two proxies that are the host's: no policy applies to them, and their `localhost` is the host's."""
    closed: bool = False
    """Nothing outside is reached, whatever the policy."""
    password: str = ""
    """If set, clients have to give it, as the user `nasde`."""

    @property
    def proxies(self) -> list[str]:
        return [url for url in (self.http_proxy, self.https_proxy) if url]

    def proxy_for(self, host: str, port: int, *, secure: bool) -> str:
        if is_loopback(host) or is_exempt(host, port, self.no_proxy):
            return ""
        return self.https_proxy if secure else self.http_proxy


class Refusal(Exception):
    """An HTTP status, and why."""


def split_proxy(url: str) -> SplitResult:
    return urlsplit(url if "://" in url else f"http://{url}")


def address_of(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or {"http": 80, "https": 443, "": 80}.get(url.scheme, 1080)


def is_listed(host: str, patterns: Sequence[str]) -> bool:
    """Names are never looked up to be compared with addresses, as the question alone could carry data out."""
    host = _plain(host)
    for pattern in map(_plain, patterns):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(pattern, strict=False):
                return True
        if re.fullmatch(r"[\w.-]+", host, re.ASCII) and (
            host == pattern or (pattern.startswith("*.") and host.endswith(pattern[1:]))
        ):
            return True
    return False


def is_exempt(host: str, port: int, no_proxy: str) -> bool:
    """An entry is `*`, an address, a range, or a name with all below it, and may have a port."""
    for entry in no_proxy.replace(",", " ").split():
        with_port = re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry)
        name = (with_port[1] if with_port else entry).strip("[]").lstrip("*.")
        if entry == "*" or ((not with_port or int(with_port[2]) == port) and is_listed(host, [name, f"*.{name}"])):
            return True
    return False


def is_loopback(host: str) -> bool:
    return is_listed(host, ["localhost", "*.localhost", "127.0.0.0/8", "0.0.0.0", "::1", "::"])


def _stays_on_its_machine(address: str) -> bool:
    found = ipaddress.ip_address(address.partition("%")[0])
    found = getattr(found, "ipv4_mapped", None) or found
    return found.is_loopback or found.is_link_local or found.is_unspecified


def _plain(host: str) -> str:
    return (host[:-1] if host.endswith(".") else host).lower()


class Phase:
    """A policy, and the sockets opened under it."""

    def __init__(self, public: bool = False, hosts: Sequence[str] = (), endpoints: Sequence[tuple[str, int]] = ()):
        self.public, self._hosts, self._endpoints = public, hosts, endpoints
        self._sockets: set[socket.socket] = set()
        self.has_ended = False

    def allows(self, host: str, port: int) -> bool:
        return self.public or is_listed(host, [*self._hosts, *(name for name, own in self._endpoints if own == port)])

    def hold(self, connection: socket.socket) -> socket.socket:
        self._sockets.add(connection)
        if self.has_ended:
            _cut(connection)
        return connection

    def end(self) -> None:
        self.has_ended = True
        for connection in list(self._sockets):
            _cut(connection)

    def join(self, inner: socket.socket, outer: socket.socket, request: Iterable[bytes] | None = None) -> None:
        with outer:
            carry(self.hold(inner), self.hold(outer), request)
        self._sockets -= {inner, outer}


class Proxy:
    """Refuses everything until `apply`. Unless it listens on a loopback address, clients wait until `admit`."""

    def __init__(
        self,
        address: str,
        to_host: Callable[[tuple[str, int]], socket.socket] | None = None,
        bars: Callable[[str], bool] = lambda address: False,
    ) -> None:
        """Without `to_host` it runs on the host itself, and lends no client the host's loopback, or what `bars`."""
        self._address, self._bars = address, bars
        self._on_host, self._to_host = to_host is None, to_host or connect
        self._shares_loopback = is_loopback(address) and not self._on_host
        self._phase, self._forwards, self._life = Phase(), Phase(), Phase()
        self._neighbours: Mapping[str, Mapping[str, str]] = {address: {}}
        self._clients: Sequence[str] | None = None
        self._forwarded: dict[int, tuple[str, int]] = {}
        # On the host, a sandbox's connections must leave the trial some file descriptors.
        self._room = threading.Semaphore(min(max(os.sysconf("SC_OPEN_MAX") // 4, 64), 4096))
        self._knows_clients = threading.Event()
        if is_loopback(address):
            self._knows_clients.set()

    def admit(self, neighbours: Mapping[str, Mapping[str, str]], clients: Sequence[str] | None = None) -> None:
        """Serves only those who come to an address in `neighbours`, and if `clients` lists ranges, from those.

        For each such address of ours, `neighbours` has the services' names, each with where we find that service.
        """
        self._neighbours, self._clients = neighbours, clients
        self._knows_clients.set()

    def answer_names(self) -> None:
        """As a name server that knows nothing, except in a public phase."""
        for address in self._neighbours:
            resolver = socket.socket(type=socket.SOCK_DGRAM)
            resolver.bind((address, _DNS_PORT))
            in_background(self._resolve, resolver)

    def apply(self, public: bool, hosts: Sequence[str] = (), endpoints: Sequence[tuple[str, int]] = ()) -> None:
        """Also cuts the connections of every `serve`."""
        last, self._phase = self._phase, Phase(public, hosts, endpoints)
        last.end()

    def serve(self, route: Route, at: int = 0) -> int:
        """A port with an HTTP proxy, for as long as we live."""
        return self._listen(self._life, at, partial(self._serve, Route(*route)))

    def forward(self, host: str, port: int, at: int = 0) -> int:
        """A port that leads to this one of the host's loopback, until `end_forwards`."""
        forwards = self._forwards
        at = self._listen(forwards, at, lambda client: forwards.join(client, self._to_host((host, port))))
        self._forwarded[at] = (host, port)
        return at

    def end_forwards(self) -> None:
        last, self._forwards, self._forwarded = self._forwards, Phase(), {}
        last.end()

    def close(self) -> None:
        self.admit({})
        for phase in (self._life, self._forwards, self._phase):
            phase.end()

    def _listen(self, phase: Phase, port: int, serve: Callable[[socket.socket], None]) -> int:
        listener = socket.create_server((self._address, port), backlog=1024)
        port = int(listener.getsockname()[1])
        in_background(self._accept, phase, phase.hold(listener), serve)
        return port

    def _accept(self, phase: Phase, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        def attend(connection: socket.socket) -> None:
            with connection, suppress(OSError, ValueError):
                if self._admits(connection.getpeername()[0], connection.getsockname()[0]):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    serve(connection)
            self._room.release()

        with listener:
            # Only on Linux does cutting a listener end the wait.
            listener.settimeout(5)
            while not phase.has_ended:
                try:
                    connection = listener.accept()[0]
                except OSError:
                    time.sleep(0 if phase.has_ended else 0.01)
                else:
                    self._room.acquire()
                    in_background(attend, connection)

    def _admits(self, peer: str, own: str) -> bool:
        self._knows_clients.wait()
        # Another trial's proxy on this host would come from our own address.
        is_client = self._clients is None or (is_listed(peer, self._clients) and (peer != own or is_loopback(own)))
        return is_client and own in self._neighbours

    def _serve(self, route: Route, client: socket.socket) -> None:
        request, *headers = _read_head(client)
        method, target, version = request.split(" ")
        tunnels, phase = method == "CONNECT", self._phase
        url = urlsplit(f"//{target}" if tunnels else target)
        host, port = address_of(url)
        body: Iterable[bytes] | None = None
        try:
            if route.password and _values(headers, "proxy-authorization") != [_basic("nasde", route.password)]:
                raise Refusal("407 Proxy Authentication Required\r\nProxy-Authenticate: Basic", "no password")
            if url.scheme not in {"", "http"}:
                raise Refusal("501 Not Implemented", f"use CONNECT for {url.scheme}")
            if tunnels and (_plain(host), port) in {(_plain(name), own) for name, own in route.endpoints}:
                outer = _tunnelled(self._to_host(("127.0.0.1", route.gateway)), host, port, [])
            else:
                phase = self._forwards if host == client.getsockname()[0] and port in self._forwarded else phase
                outer, proxy = self._dial(route, phase, client, host, port, secure=tunnels)
                login = [f"Proxy-Authorization: {_login(proxy)}"] if proxy and proxy.username else []
                if not tunnels:
                    # One request a connection, since the next may be meant for another host.
                    place = url.netloc.rpartition("@")[2]
                    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
                    kept = [line for line in headers if not line.lower().startswith(("connection:", "proxy-", "host:"))]
                    first = f"{method} {f'http://{place}' if proxy else ''}{path} {version}"
                    head = _head([first, f"Host: {place}", *kept, *login, "Connection: close"])
                    body = itertools.chain([head], _body(client, headers) if proxy else _received(client))
                elif proxy:
                    outer = _tunnelled(outer, host, port, login)
        except Refusal as refusal:
            return _refuse(client, *refusal.args)
        except OSError as error:
            return _refuse(client, "502 Bad Gateway", f"{host}: {error}")
        with suppress(OSError):
            client.sendall(_ESTABLISHED if tunnels else b"")
        return phase.join(client, outer, body)

    def _dial(
        self, route: Route, phase: Phase, client: socket.socket, host: str, port: int, *, secure: bool
    ) -> tuple[socket.socket, SplitResult | None]:
        """A connection to the host, or else to the proxy that is given with it."""
        peer, neighbours = client.getpeername()[0], self._neighbours.get(client.getsockname()[0], {})
        if self._shares_loopback and host in OWN_LOOPBACK:
            return connect((host, port)), None
        # Some clients, such as BusyBox's wget, ignore no_proxy.
        if host == client.getsockname()[0] and (target := self._forwarded.get(port)):
            return self._to_host(target), None
        if inside := peer if host in OWN_LOOPBACK else neighbours.get(host):
            return self._connect(inside, port), None
        if route.closed or not phase.allows(host, port):
            raise Refusal("403 Forbidden", f"this task's network_mode does not allow {host}")
        if not (url := route.proxy_for(host, port, secure=secure)):
            return self._connect(host, port), None
        proxy = split_proxy(url)
        if url not in route.of_host:
            outer = self._dial(Route(), phase, client, *address_of(proxy), secure=secure)[0]
        elif is_loopback(proxy.hostname or ""):
            self._vet(host, port)
            outer = self._to_host(address_of(proxy))
        else:
            outer = connect(address_of(proxy))
        with _agreeing(outer):
            if proxy.scheme in {"socks5", "socks5h"}:
                return _through_socks(outer, proxy, host, port), None
            if proxy.scheme not in {"http", "https"}:
                raise Refusal("502 Bad Gateway", f"a {proxy.scheme} proxy is not supported")
        return (_secured(outer, proxy.hostname or "") if proxy.scheme == "https" else outer), proxy

    def _connect(self, host: str, port: int) -> socket.socket:
        # The addresses that were checked are used, as a second look-up could give others.
        *others, last = self._look_up(host, port) if self._on_host else [host]
        for address in others:
            with suppress(OSError):
                return connect((address, port))
        return connect((last, port))

    def _vet(self, host: str, port: int) -> None:
        """Refuses a name under which a proxy on the host would find the host's loopback.

        Behind a company proxy, questions about outside names often get no answer, so the wait is short.
        """

        def look_up() -> None:
            try:
                self._look_up(host, port)
            except Refusal as refusal:
                refusals.append(refusal)
            except (OSError, ValueError):
                pass

        refusals: list[Refusal] = []
        in_background(look_up).join(_VET_SEC)
        if refusals:
            raise refusals[0]

    def _look_up(self, host: str, port: int) -> list[str]:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if any(_stays_on_its_machine(address) or self._bars(address) for address in found):
            raise Refusal("403 Forbidden", f"{host} is out of a sandbox's reach")
        return found

    def _resolve(self, resolver: socket.socket) -> None:
        def answer(question: bytes, client: tuple[str, int]) -> None:
            with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as upstream:
                reply = question[:2] + b"\x81\x83" + question[4:]  # No such name.
                if self._phase.public:
                    server = re.findall(r"^nameserver\s+([\d.]+)$", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
                    upstream.settimeout(5)
                    upstream.sendto(question, (server[0], _DNS_PORT))
                    reply = upstream.recv(65536)
                resolver.sendto(reply, client)

        while True:
            in_background(answer, *resolver.recvfrom(65536))


def _read_head(connection: socket.socket) -> list[str]:
    """Its lines. What follows them is left unread."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if len(head) > _HEAD_LIMIT or not (waiting := connection.recv(_HEAD_LIMIT, socket.MSG_PEEK)):
            raise ConnectionError("no HTTP message came")
        end = (head + waiting).find(b"\r\n\r\n")
        head += connection.recv(len(waiting) if end < 0 else end + 4 - len(head))
    lines = head[:-4].decode("latin-1").split("\r\n")
    if any("\r" in line or "\n" in line for line in lines):
        raise ConnectionError("a header has a stray line break")
    return lines


def _head(lines: Sequence[str]) -> bytes:
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def _values(headers: Sequence[str], name: str) -> list[str]:
    return [line.partition(":")[2].strip() for line in headers if line.lower().startswith(f"{name}:")]


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _login(proxy: SplitResult) -> str:
    return _basic(unquote(proxy.username or ""), unquote(proxy.password or ""))


def _tunnelled(proxy: socket.socket, host: str, port: int, headers: Sequence[str]) -> socket.socket:
    """The client gets the connection only if the proxy agrees, or else it could go on to ask for another host."""
    place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    with _agreeing(proxy):
        proxy.sendall(_head([f"CONNECT {place} HTTP/1.1", f"Host: {place}", *headers]))
        status = _read_head(proxy)[0].partition(" ")[2]
        if not status.startswith("2"):
            raise Refusal(status, f"the next proxy does not connect to {place}")
    return proxy


@contextmanager
def _agreeing(proxy: socket.socket) -> Iterator[None]:
    """Limits the wait for a proxy's answer, and hangs up if that is no good."""
    try:
        proxy.settimeout(2 * _CONNECT_SEC)
        yield
        proxy.settimeout(None)
    except BaseException:
        proxy.close()
        raise


def _through_socks(connection: socket.socket, proxy: SplitResult, host: str, port: int) -> socket.socket:
    def ask(message: bytes, size: int) -> bytes:
        connection.sendall(message)
        answer = b""
        while len(answer) < size:
            if not (data := connection.recv(size - len(answer))):
                raise ConnectionError("the SOCKS proxy hung up")
            answer += data
        return answer

    def counted(text: str | None) -> bytes:
        return bytes([len(data := (text or "").encode())]) + data

    method = ask(b"\5\2\0\2" if proxy.username else b"\5\1\0", 2)[1]
    login = b"\1" + counted(unquote(proxy.username or "")) + counted(unquote(proxy.password or ""))
    if method and (method != 2 or ask(login, 2)[1]):
        raise ConnectionError("the SOCKS proxy refused the login")
    _, problem, _, kind, first = ask(b"\5\1\0\3" + counted(host) + port.to_bytes(2, "big"), 5)
    if problem:
        raise ConnectionError(f"the SOCKS proxy answered with error {problem}")
    ask(b"", {1: 3, 4: 15}.get(kind, first) + 2)  # The rest of its own address, and a port.
    return connection


def _secured(connection: socket.socket, host: str) -> socket.socket:
    """A plain socket whose bytes go over TLS. One thread does it all, as TLS bears no two at once."""
    import ssl

    def shuttle() -> None:
        held = {tls: b"", far: b""}
        with tls, far, suppress(OSError):
            while True:
                moved = False
                for source, sink in ((tls, far), (far, tls)):
                    with suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                        if not (data := held[sink] or source.recv(CHUNK)):
                            return
                        held[sink] = data
                        held[sink], moved = data[sink.send(data) :], True
                waiting = select.poll()
                for end, other in ((tls, far), (far, tls)):
                    if events := (0 if held[other] else select.POLLIN) | (select.POLLOUT if held[end] else 0):
                        waiting.register(end, events)
                waiting.poll(0 if moved else None)

    connection.settimeout(_CONNECT_SEC)
    tls: socket.socket = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
    near, far = socket.socketpair()
    for end in (tls, far):
        end.setblocking(False)
    in_background(shuttle)
    return near


def _body(client: socket.socket, headers: Sequence[str]) -> Iterator[bytes]:
    """One request's body and no more, as a proxy would take the rest for a request that we have not checked."""

    def exactly(count: int) -> Iterator[bytes]:
        while count > 0 and (data := reader.read1(min(count, CHUNK))):
            count -= len(data)
            yield data

    lengths, codings = _values(headers, "content-length"), _values(headers, "transfer-encoding")
    with io.BufferedReader(client.makefile("rb", 0)) as reader:
        if not lengths and [coding.lower() for coding in codings] == ["chunked"]:
            while (size := int(reader.readline(1024).partition(b";")[0], 16)) > 0:
                yield b"%x\r\n" % size
                yield from exactly(size + 2)
            yield b"0\r\n\r\n"
        elif codings or len(lengths) > 1 or not all(length.isdigit() for length in lengths):
            raise ValueError("the body's length is unclear")
        elif lengths:
            yield from exactly(int(lengths[0]))
    for _ in _received(client):
        pass


def _refuse(client: socket.socket, status: str, why: str) -> None:
    client.sendall(_head([f"HTTP/1.1 {status}", "Content-Type: text/plain", "Connection: close"]) + f"{why}\n".encode())


class Tunnel:
    """Many connections over one pair of byte streams. Whoever reads them never waits for any one connection."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._writing = write, threading.Lock()
        self._numbers = itertools.count(1)
        self._streams: dict[int, _Stream] = {}

    def send(self, kind: int, number: int = 0, payload: bytes = b"") -> None:
        with self._writing, suppress(OSError, ValueError):
            self._write(_FRAME.pack(kind, number, len(payload)) + payload)

    def receive(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
        """Feeds the connections, and yields the other frames. The connections end with `chunks`."""
        held = bytearray()
        try:
            for chunk in chunks:
                held += chunk
                while len(held) >= _FRAME.size:
                    kind, number, size = _FRAME.unpack_from(held)
                    if size > _FRAME_LIMIT or kind > DEAF:
                        raise ValueError(f"not a frame: {bytes(held[:80])!r}")
                    if len(held) < _FRAME.size + size:
                        break
                    payload = bytes(held[_FRAME.size : _FRAME.size + size])
                    del held[: _FRAME.size + size]
                    if kind in {ORDER, ANSWER, OPEN}:
                        yield kind, number, payload
                    elif stream := self._streams.get(number):
                        stream.take(kind, payload)
        finally:
            for stream in list(self._streams.values()):
                stream.abandon()

    def connect(self, target: tuple[str, int]) -> socket.socket:
        """To what the other end finds at `target`."""
        number = next(self._numbers)
        stream = self._streams[number] = _Stream(partial(self._send_for, number))
        self.send(OPEN, number, json.dumps(target).encode())
        if problem := stream.opening.get():
            del self._streams[number]
            raise ConnectionError(problem.decode(errors="replace"))
        near, far = socket.socketpair()
        in_background(self._run, number, far)
        return near

    def accept(self, number: int, dial: Callable[[], socket.socket]) -> None:
        """Answers the other end's `connect`."""

        def attend() -> None:
            try:
                connection = dial()
            except OSError as error:
                del self._streams[number]
                self.send(REFUSED, number, str(error).encode())
            else:
                self.send(OPENED, number)
                self._run(number, connection)

        if number in self._streams:
            raise ValueError("a connection was opened twice")
        self._streams[number] = _Stream(partial(self._send_for, number))
        in_background(attend)

    def _send_for(self, number: int, kind: int, payload: bytes) -> None:
        self.send(kind, number, payload)

    def _run(self, number: int, connection: socket.socket) -> None:
        with connection:
            self._streams[number].run(connection)
        del self._streams[number]


class _Stream:
    """One connection's end of the tunnel. Empty DATA ends a direction from its source, and DEAF from its sink."""

    def __init__(self, send: Callable[[int, bytes], None]) -> None:
        self.opening: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._send = send
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._change = threading.Condition()
        self._may_send = self._may_take = WINDOW
        self._is_heard = True
        self._connection: socket.socket | None = None

    def take(self, kind: int, payload: bytes) -> None:
        with self._change:
            if kind == DATA:
                self._may_take -= len(payload) or 1
                if self._may_take < -1:
                    raise ValueError("more was sent than the window holds")
                self._inbox.put(payload)
            elif kind == TAKEN:
                self._may_send += int(payload)
            elif kind == DEAF:
                self._is_heard = False
                if self._connection:
                    _cut(self._connection, socket.SHUT_RD)
            elif self.opening.empty():
                self.opening.put(b"" if kind == OPENED else payload or b"refused")
            self._change.notify()

    def abandon(self) -> None:
        self.take(REFUSED, b"the tunnel has ended")
        self.take(DEAF, b"")
        self._inbox.put(b"")
        if self._connection:
            _cut(self._connection)

    def run(self, connection: socket.socket) -> None:
        self._connection = connection
        sending = in_background(self._send_all, connection)
        taken = 0
        try:
            for data in iter(self._inbox.get, b""):
                connection.sendall(data)
                if (taken := taken + len(data)) >= CHUNK:
                    with self._change:
                        self._may_take += taken
                    self._send(TAKEN, b"%d" % taken)
                    taken = 0
            connection.shutdown(socket.SHUT_WR)
        except OSError:
            self._send(DEAF, b"")
        sending.join()

    def _send_all(self, connection: socket.socket) -> None:
        with suppress(OSError):
            while (room := self._room()) and (data := connection.recv(room)):
                with self._change:
                    self._may_send -= len(data)
                self._send(DATA, data)
        self._send(DATA, b"")
        # Whoever is still writing to the connection would otherwise wait for ever.
        _cut(connection, socket.SHUT_RD)

    def _room(self) -> int:
        with self._change:
            self._change.wait_for(lambda: self._may_send > 0 or not self._is_heard)
            return min(self._may_send, CHUNK) if self._is_heard else 0


def connect(target: tuple[str, int]) -> socket.socket:
    connection = socket.create_connection(target, _CONNECT_SEC)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def carry(inner: socket.socket, outer: socket.socket, request: Iterable[bytes] | None = None) -> None:
    """Both ways, until they end. `request` goes out in place of what `inner` sends."""
    upstream = in_background(_copy, request or _received(inner), outer)
    _copy(_received(outer), inner)
    upstream.join(5)
    for end in (inner, outer):
        _cut(end)


def _received(source: socket.socket) -> Iterator[bytes]:
    return iter(partial(source.recv, CHUNK), b"")


def _copy(chunks: Iterable[bytes], destination: socket.socket) -> None:
    with suppress(OSError, ValueError):
        for data in chunks:
            destination.sendall(data)
    _cut(destination, socket.SHUT_WR)


def _cut(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):
        connection.shutdown(how)


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _write_out(data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(1, view) :]


def _main(address: str) -> None:
    def obey(order: str, *arguments: object) -> None:
        try:
            answer = {"value": getattr(proxy, order)(*arguments)}
        except Exception as error:
            answer = {"problem": str(error)}
        tunnel.send(ANSWER, 0, json.dumps(answer).encode())

    tunnel = Tunnel(_write_out)
    proxy = Proxy(address, tunnel.connect)
    for _, _, payload in tunnel.receive(iter(partial(os.read, 0, CHUNK), b"")):
        in_background(obey, *json.loads(payload))


if __name__ == "__main__":
    _main(sys.argv[1])
