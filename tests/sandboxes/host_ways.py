"""What `reach` and `divert` do in a sandbox whose proxy shares its loopback."""

import threading
from contextlib import closing, contextmanager
from http.server import ThreadingHTTPServer

from tests.sandboxes.small_world import Named

FETCH = "python3 -c 'import sys, urllib.request as web; print(web.urlopen(sys.argv[1], timeout=20).read().decode())'"
# What answers inside a tunnel to this host and port, asked for as a client of HTTPS would.
THROUGH_PROXY = """python3 -c '
import base64, http.client, os, sys, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
client = http.client.HTTPConnection(proxy.hostname, proxy.port, timeout=20)
client.set_tunnel(sys.argv[1], int(sys.argv[2]), {"Proxy-Authorization": f"Basic {login}"})
client.request("GET", "/")
print(client.getresponse().read().decode())'"""
SERVE = """python3 -m http.server --bind 127.0.0.1 {port} >/dev/null 2>&1 &
until {fetch} http://127.0.0.1:{port} >/dev/null 2>&1; do sleep 0.05; done"""


class Tunnelling(Named):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = False


@contextmanager
def named_server(name, address="127.0.0.1"):
    """Its port. As a proxy, it answers for every host itself."""
    with ThreadingHTTPServer((address, 0), Tunnelling) as server:
        server.name = name
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def said(sandbox, command, env=None):
    return sandbox.exec(command, env=env, timeout=60).stdout.decode().strip()


def serve(sandbox, port):
    assert sandbox.exec(SERVE.format(port=port, fetch=FETCH), timeout=60).exit_code == 0


class LeadsToHost:
    """Needs the fixtures `start` and `outside_address`, which is one of this machine's that the sandbox reaches."""

    def test_reach_keeps_a_ports_number(self, start):
        with named_server("host") as port, closing(start()) as sandbox:
            url = f"http://localhost:{port}/mcp"
            assert [sandbox.reach(url), sandbox.reach(url), said(sandbox, f"{FETCH} {url}")] == [url, url, "host"]

    def test_only_the_models_hosts_are_diverted(self, start, outside_address):
        with (
            named_server("gateway") as gateway,
            named_server("next gateway") as later,
            named_server("outside", outside_address) as outside,
            named_server("company", outside_address) as company,
            closing(start()) as sandbox,
        ):
            endpoints = [("model.example", 443)]
            first = sandbox.divert(endpoints, gateway, {})
            second = sandbox.divert(endpoints, later, {"HTTPS_PROXY": f"http://ann:word@{outside_address}:{company}"})
            answers = [
                said(sandbox, f"{THROUGH_PROXY} {place}", env)
                for env in (first, second)
                for place in ("model.example 443", f"{outside_address} {outside}")
            ]
        assert answers == ["gateway", "outside", "next gateway", "company"]


class HasOwnLoopback(LeadsToHost):
    def test_each_sandbox_has_its_own_ports(self, start):
        with named_server("host") as port, closing(start()) as busy, closing(start()) as idle:
            serve(busy, port)
            url = f"http://127.0.0.1:{port}"
            assert ("Directory listing" in said(busy, f"{FETCH} {url}"), said(idle, f"{FETCH} {url}")) == (True, "")
            assert said(idle, f"{THROUGH_PROXY} 127.0.0.1 {port}", idle.divert([("model.example", 443)], 1, {})) == ""
            assert busy.reach(url) != url and said(busy, f"{FETCH} {busy.reach(url)}") == "host"

    def test_an_agent_cannot_see_or_end_the_way_to_the_host(self, start):
        with named_server("host") as port, closing(start()) as sandbox:
            url = sandbox.reach(f"http://127.0.0.1:{port}")
            assert "python" not in said(sandbox, "cat /proc/[0-9]*/comm")
            assert said(sandbox, f"{FETCH} {url}") == "host"
