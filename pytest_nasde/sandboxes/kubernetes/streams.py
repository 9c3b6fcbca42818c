"""A process's input and output over the cluster's WebSocket."""

import select
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from pytest_nasde.sandboxes.shell import STDERR, STDOUT, Channel

T = TypeVar("T")

_STDIN = b"\0"
_EXIT_STATUS = b"\3"
_FRAME_BYTES = 65_536


class Stream:
    def __init__(self, websocket: Any) -> None:
        self._websocket = websocket
        self._socket = websocket.sock = _SharedSocket(websocket.sock)
        self._writing = threading.Lock()
        self._end_is_due = False
        self.has_ended = False
        self.was_cut = False
        """It ended although its process had not, and not by our wish."""

    @property
    def channel(self) -> Channel:
        return Channel(self.write, [self.read()], self.close)

    def write(self, data: bytes) -> None:
        from websocket import WebSocketException

        with self._writing:
            try:
                for start in range(0, len(data), _FRAME_BYTES):
                    self._websocket.send_binary(_STDIN + data[start : start + _FRAME_BYTES])
            except WebSocketException as error:
                raise ConnectionError(error) from None

    def read(self) -> Iterator[tuple[int, bytes]]:
        from websocket import ABNF, WebSocketException

        with suppress(WebSocketException, OSError, ValueError):
            while (frame := self._websocket.recv_data())[0] != ABNF.OPCODE_CLOSE:
                if (data := frame[1])[1:] and data[0] in {STDOUT, STDERR}:
                    yield data[0], data[1:]
                elif data[1:] and data.startswith(_EXIT_STATUS):
                    self._end_is_due = True
        self.has_ended, self.was_cut = True, not self._end_is_due

    def keep_alive(self) -> None:
        """Load balancers drop a connection that is silent, as that of a thinking agent is."""
        from websocket import WebSocketException

        if self._writing.acquire(blocking=False):
            with suppress(WebSocketException, OSError, ValueError):
                self._websocket.ping()
            self._writing.release()

    def close(self) -> None:
        self._end_is_due = True
        self._socket.close()


class _SharedSocket:
    """One thread reads while another writes, which a TLS connection only bears if they take turns."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._turn = threading.Lock()
        connection.setblocking(False)

    def recv(self, size: int) -> bytes:
        return self._when_ready(lambda: self._connection.recv(size), select.POLLIN)

    def send(self, data: bytes) -> int:
        return self._when_ready(lambda: self._connection.send(data), select.POLLOUT)

    def gettimeout(self) -> None:
        return None

    def close(self) -> None:
        with self._turn:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            self._connection.close()

    def _when_ready(self, act: Callable[[], T], event: int) -> T:
        while True:
            with self._turn:
                with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
                    return act()
                waiting = select.poll()
                waiting.register(self._connection, event)
            waiting.poll(1000)
