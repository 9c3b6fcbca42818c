"""Usage: python -m tests.sandboxes.small_world COMMAND...

Run in new user, network and mount namespaces, it stands in for a machine on a network. COMMAND runs there as a user
who is not root. Each web server answers with its name.
"""

import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OUTSIDE = "192.0.2.7"
PRIVATE_PORT, CACHE_PORT, MCP_PORT, COMPANY_PORT = 7001, 7002, 7003, 7004
SERVERS = {
    "outside": (OUTSIDE, 80),
    "private": ("127.0.0.1", PRIVATE_PORT),
    "cache": ("127.0.0.1", CACHE_PORT),
    "mcp": ("127.0.0.1", MCP_PORT),
    "company": ("127.0.0.1", COMPANY_PORT),
}
NETWORK = f"""
ip link set lo up
ip link add out type veth peer name peer
ip address add 192.0.2.1/24 dev out
ip address add {OUTSIDE}/32 dev peer
ip link set out up
ip link set peer up
ip route add default via 192.0.2.254
mount --bind "$0" /etc/resolv.conf
"""


class Named(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.name.encode())

    def log_message(self, *arguments):
        pass


def resolve(resolver):
    """Every name is the outside server's."""
    while True:
        question, client = resolver.recvfrom(512)
        end = question.index(0, 12) + 5
        is_ipv4 = question[end - 4 : end - 2] == b"\0\1"
        answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(OUTSIDE) if is_ipv4 else b""
        head = question[:2] + b"\x81\x80\0\1\0" + bytes([is_ipv4]) + bytes(4)
        with suppress(OSError):
            resolver.sendto(head + question[12:end] + answer, client)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w") as settings, socket.socket(type=socket.SOCK_DGRAM) as resolver:
        print("nameserver 127.0.0.53\noptions timeout:2 attempts:1", file=settings, flush=True)
        subprocess.run(["sh", "-ec", NETWORK, settings.name], check=True)
        resolver.bind(("127.0.0.53", 53))
        threading.Thread(target=resolve, args=(resolver,), daemon=True).start()
        for name, address in SERVERS.items():
            server = ThreadingHTTPServer(address, Named)
            server.name = name
            threading.Thread(target=server.serve_forever, daemon=True).start()
        sys.exit(subprocess.call(["unshare", "--map-user=1000", "--map-group=1000", *sys.argv[1:]]))
