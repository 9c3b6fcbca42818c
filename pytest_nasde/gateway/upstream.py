"""The gateway's own connections to a model's service, through the user's proxy and under the user's authorities."""

import secrets
import socket
import ssl
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi
import urllib3
from urllib3.util import SKIP_HEADER

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.proxy.addresses import proxy_settings, route_of
from pytest_nasde.sandboxes.proxy.program import Proxy, Route, address_of, connect, split_proxy

_AUTHORITY_FILES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "CODEX_CA_CERTIFICATE",
)
# A model may think for a long time in silence. The trial's time limit ends the wait.
_TIMEOUT = urllib3.Timeout(connect=30, read=None)
_IDLE_CONNECTIONS = 8
# So that a connection which a router has dropped in silence ends, and one that is only quiet does not.
_SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
_SOCKET_OPTIONS += [
    (socket.IPPROTO_TCP, getattr(socket, name), 60) for name in {"TCP_KEEPIDLE", "TCP_KEEPALIVE"} & vars(socket).keys()
]


class Upstream:
    def __init__(self, host: Mapping[str, str], own: Mapping[str, str]) -> None:
        """`own` are the variant's variables. Only their proxy counts, as their files are in the sandbox."""
        paths = (Path(host[name]).expanduser() for name in _AUTHORITY_FILES if host.get(name))
        self.authorities = tuple(dict.fromkeys(str(path) for path in paths if path.is_file()))
        self._route = route_of(proxy_settings(host, own))
        self._socks_front: Proxy | None = None
        self._managers: dict[str, urllib3.PoolManager] = {}
        self._sockets = weakref.WeakSet[socket.socket]()

    def send(
        self, method: str, origin: str, target: str, headers: Sequence[tuple[str, str]], body: bytes
    ) -> urllib3.BaseHTTPResponse:
        """The response's body is still to be read."""
        sent = urllib3.HTTPHeaderDict(headers)
        sent.setdefault("User-Agent", SKIP_HEADER)
        # So that the reply can be read as it passes.
        sent["Accept-Encoding"] = "identity"
        options: dict[str, Any] = dict.fromkeys(("redirect", "retries", "preload_content", "decode_content"), False)
        return self.prepare(origin).urlopen(method, origin + target, headers=sent, body=body or None, **options)

    def prepare(self, origin: str) -> urllib3.PoolManager:
        if origin not in self._managers:
            proxy = self._http_proxy_for(origin)
            options: dict[str, Any] = {
                "timeout": _TIMEOUT,
                "maxsize": _IDLE_CONNECTIONS,
                "socket_options": _SOCKET_OPTIONS,
            }
            if origin.startswith("https:") or proxy.startswith("https:"):
                options["ssl_context"] = _trusting(self.authorities)
            manager = _through(proxy, options) if proxy else urllib3.PoolManager(**options)
            manager.pool_classes_by_scheme = {
                key: self._noting(own) for key, own in manager.pool_classes_by_scheme.items()
            }
            self._managers[origin] = manager
        return self._managers[origin]

    def close(self) -> None:
        """Also wakes whoever is waiting for a reply."""
        for connection in list(self._sockets):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        for manager in list(self._managers.values()):
            manager.clear()
        if self._socks_front:
            self._socks_front.close()

    def _http_proxy_for(self, origin: str) -> str:
        proxy = self._route.proxy_for(*address_of(urlsplit(origin)), secure=origin.startswith("https:")).strip()
        if not proxy.startswith("socks"):
            return proxy
        if not self._socks_front:
            self._socks_front = Proxy("127.0.0.1", to_host=connect)
            self._socks_front.apply(public=True)
        route = Route(http_proxy=proxy, https_proxy=proxy, of_host=[proxy], password=secrets.token_hex(16))
        return f"http://nasde:{route.password}@127.0.0.1:{self._socks_front.serve(route)}"

    def _noting(self, pool: Any) -> Any:
        sockets = self._sockets

        def connect_and_note(connection: Any) -> None:
            pool.ConnectionCls.connect(connection)
            sockets.add(getattr(connection.sock, "socket", connection.sock))

        noted = type(pool.ConnectionCls.__name__, (pool.ConnectionCls,), {"connect": connect_and_note})
        return type(pool.__name__, (pool,), {"ConnectionCls": noted})


def _through(proxy: str, options: dict[str, Any]) -> urllib3.PoolManager:
    parts = split_proxy(proxy)
    if parts.scheme not in {"http", "https"}:
        raise InfrastructureError(
            Fault.SETUP, f"the gateway cannot use a {parts.scheme} proxy; name an HTTP or SOCKS5 proxy"
        )
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
    return urllib3.ProxyManager(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
        proxy_headers=urllib3.make_headers(proxy_basic_auth=login),
        proxy_ssl_context=options.get("ssl_context"),
        **options,
    )


@cache
def _trusting(authorities: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_default_verify_paths()
    # Some builds of Python find no authorities on the system.
    for path in (*authorities, *[certifi.where()] * (not ssl.get_default_verify_paths().capath)):
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise InfrastructureError(Fault.SETUP, f"{path} holds no certificates in PEM form: {error}") from None
    return context
