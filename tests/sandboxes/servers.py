"""Small servers for the tests of proxies."""

import base64
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

PASSWORD = "s3cret/word"
LOGIN = "user:s3cret%2Fword"


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


@contextmanager
def serving(attend, address="127.0.0.1"):
    """Gives the port at which `attend` gets each connection."""

    def handle(connection, *_):
        with suppress(OSError):
            attend(connection)

    with Server((address, 0), handle) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head.decode()


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


class Site:
    """Answers any request with its name. As a proxy it plays every host itself, inside a CONNECT too."""

    def __init__(self, name, *, wants_login=False):
        self.name, self.wants_login, self.asked = name, wants_login, []

    def __call__(self, connection):
        head = read_head(connection)
        self.asked.append(" ".join(head.split()[:2]))
        if self.wants_login and base64.b64encode(f"user:{PASSWORD}".encode()).decode() not in head:
            return connection.sendall(b"HTTP/1.1 407 Who are you\r\n\r\n")
        if head.startswith("CONNECT"):
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            read_head(connection)
        return connection.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {len(self.name)}\r\n\r\n{self.name}".encode())


def tunnel(port, place):
    """A connection through the proxy at this port, and the status that it got."""
    connection = socket.create_connection(("127.0.0.1", port), 20)
    connection.sendall(f"CONNECT {place} HTTP/1.1\r\n\r\n".encode())
    return connection, read_head(connection).split()[1]


def who_answers(port, place):
    """The `Site`'s name, or the status of the refusal."""
    connection, status = tunnel(port, place)
    with connection:
        if status != "200":
            return status
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        read_head(connection)
        return connection.recv(999).decode()
