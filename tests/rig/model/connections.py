"""HTTP as the real services speak it: connections are kept alive, and a stream has a chunk for each event."""

import gzip
import socket
import ssl
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from .replies import Stall

GZIP_FORMAT = 16 + zlib.MAX_WBITS


@contextmanager
def listening(handler, address="127.0.0.1", **attributes):
    """The URL of a server whose handlers find `attributes` on it. No connection outlives it."""
    closing = threading.Event()

    def accept():
        while not closing.is_set():
            server.handle_request()

    with _Server((address, 0), handler) as server:
        vars(server).update(attributes, connections=set())
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        try:
            yield f"http://{address}:{server.server_address[1]}"
        finally:
            closing.set()
            # Wakes the accept loop; serve_forever() would notice only at its next poll.
            with suppress(ConnectionError):
                socket.create_connection(server.server_address).close()
            thread.join()
            for connection in list(server.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _decoded(content, encoding):
    if encoding == "zstd":  # Codex, on a ChatGPT login
        import zstandard

        return zstandard.ZstdDecompressor().decompressobj().decompress(content)
    return gzip.decompress(content) if encoding == "gzip" else content


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128  # many trials connect at once

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):  # tests kill agents in mid-request
            super().handle()

    def answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        content = (
            b"".join(self._chunks()) if "transfer-encoding" in headers else self._read(headers.get("content-length"))
        )
        content = _decoded(content, headers.get("content-encoding"))
        if response := self.server.model.serve(self.command, self.path, headers, content):
            self._send(response)
        else:
            self.close_connection = True

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, format, *args):
        pass

    def _read(self, length):
        content = self.rfile.read(int(length or 0))
        if len(content) < int(length or 0):
            raise ConnectionResetError
        return content

    def _chunks(self):
        size = None
        while size != 0:
            size = int(self.rfile.readline().strip() or b"0", 16)
            yield self._read(size + 2)[:-2]

    def _send(self, response):
        compress = self.server.model.compresses and "gzip" in self.headers.get("accept-encoding", "")
        headers = response.headers | ({"content-encoding": "gzip"} if compress else {})
        if isinstance(response.content, list):
            self._head(response.status, headers | {"transfer-encoding": "chunked"})
            self._stream(response, zlib.compressobj(wbits=GZIP_FORMAT) if compress else None)
            return
        self._wait(response.seconds)
        content = gzip.compress(response.content) if compress else response.content
        self._head(response.status, headers | {"content-length": len(content)})
        if self.command != "HEAD":
            self.wfile.write(content)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream(self, response, compressor):
        start, gap = time.monotonic(), response.seconds / max(len(response.content) - 1, 1)
        for number, event in enumerate(response.content):
            self._wait(start + number * gap - time.monotonic())
            self._chunk(compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH) if compressor else event)
        if response.then:
            self.close_connection = True
            self._wait(None if isinstance(response.then, Stall) else 0)
            return
        if compressor:
            self._chunk(compressor.flush())
        self._chunk(b"")

    def _chunk(self, content):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))

    def _wait(self, seconds):
        if self.server.model.stopped.wait(seconds):
            raise ConnectionAbortedError
