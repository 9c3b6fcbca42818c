"""The proxy program and its tunnel, without containers."""

import ast
import random
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.proxy import program
from pytest_nasde.sandboxes.proxy.addresses import overlaid, proxy_settings, proxy_variables
from pytest_nasde.sandboxes.proxy.driver import DrivenProxy, proxy_command
from pytest_nasde.sandboxes.proxy.program import Proxy, Route, connect, is_exempt
from pytest_nasde.sandboxes.shell import pipe_channel
from tests.sandboxes.servers import LOGIN, PASSWORD, Site, echo, read_head, serving, tunnel, who_answers

NOISE = random.Random(0).randbytes(2_000_000)


@contextmanager
def driven(command=None):
    command = command or proxy_command("127.0.0.1", sys.executable)
    with (
        subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, bufsize=0) as process,
        closing(DrivenProxy(pipe_channel(process.stdin, process.stdout, process.stderr))) as proxy,
    ):
        proxy.process = process
        yield proxy


@pytest.fixture(scope="module")
def proxy():
    with driven() as proxy:
        proxy.apply(False, ["*.listed.test", "127.0.0.2"])
        yield proxy


def company(port, login=LOGIN, scheme="http", **more):
    url = f"{scheme}://{login}@localhost:{port}"
    return Route(http_proxy=url, https_proxy=url, of_host=[url], **more)


def echoed(connection, data):
    with ThreadPoolExecutor(1) as thread, connection, connection.makefile("rb") as answer:
        thread.submit(connection.sendall, data)
        return answer.read(len(data))


def test_the_program_suits_python_3_8():
    ast.parse(proxy_command("")[2], feature_version=(3, 8))


def test_many_connections_share_the_tunnel(proxy):
    with serving(echo) as port, ThreadPoolExecutor(32) as threads:
        entrance = ("127.0.0.1", proxy.forward("127.0.0.1", port))
        sent = [NOISE[start : start + 600_000] for start in range(32)]
        assert list(threads.map(lambda data: echoed(connect(entrance), data), sent)) == sent


def test_a_reader_that_stalls_holds_back_its_sender_and_nobody_else(proxy):
    def flood(connection):
        connection.settimeout(0.5)
        with suppress(TimeoutError):
            while sent[0] < 2**29:
                sent[0] += connection.send(NOISE)
        stalled.set()

    sent, stalled = [0], threading.Event()
    memory = psutil.Process(proxy.process.pid).memory_info
    before = memory().rss
    with serving(flood) as port, serving(echo) as other, connect(("127.0.0.1", proxy.forward("127.0.0.1", port))):
        assert stalled.wait(60) and sent[0] < 2**26
        assert memory().rss - before < 2**22
        assert echoed(connect(("127.0.0.1", proxy.forward("127.0.0.1", other))), b"x") == b"x"


def test_each_direction_ends_by_itself_and_a_client_that_leaves_is_noticed(proxy):
    def count(connection):
        connection.sendall(b"%d" % len(connection.makefile("rb").read()))

    def stream(connection):
        try:
            while True:
                connection.sendall(NOISE)
        finally:
            noticed.set()

    noticed = threading.Event()
    with serving(count) as port, connect(("127.0.0.1", proxy.forward("127.0.0.1", port))) as client:
        client.sendall(NOISE)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == b"2000000"
    with serving(stream) as port:
        with connect(("127.0.0.1", proxy.forward("127.0.0.1", port))) as client:
            assert client.recv(1)
        assert noticed.wait(20)


def test_the_tunnel_leads_only_to_ports_that_the_host_has_named(proxy):
    site = Site("host")
    with serving(site) as port:
        # As if the program had been tampered with.
        unnamed = proxy._ask("serve", Route([("model.test", 443)], port))
        assert (who_answers(unnamed, "model.test:443"), site.asked) == ("502", [])
        assert who_answers(proxy.serve(Route([("model.test", 443)], port)), "MODEL.test.:443") == "host"


def test_a_program_that_ends_says_why():
    with driven(["sh", "-c", "echo no python here >&2"]) as proxy:
        for _ in range(2):
            with pytest.raises(InfrastructureError, match="no python here"):
                proxy.apply(True)


def test_each_host_goes_its_own_way(proxy):
    upstream = Site("company", wants_login=True)
    with serving(Site("gateway")) as gateway, serving(upstream) as port, serving(Site("near"), "127.0.0.2") as near:
        entrance = proxy.serve(company(port, endpoints=[("model.test", 443)], gateway=gateway))
        places = ["model.test:443", "model.test:8443", "a.listed.test:443", "other.test:443", f"127.0.0.2:{near}"]
        assert [who_answers(entrance, place) for place in places] == ["gateway", "403", "company", "403", "near"]
        assert who_answers(proxy.serve(company(port, "user:wrong")), "a.listed.test:443") == "407"
    assert upstream.asked == ["CONNECT a.listed.test:443"] * 2


@pytest.mark.parametrize(
    ("framing", "body"), [("Content-Length: 2", "hi"), ("Transfer-Encoding: chunked", "2\r\nhi\r\n0\r\n\r\n")]
)
def test_the_next_proxy_gets_one_request_and_nothing_unchecked(proxy, framing, body):
    def repeat(connection):
        connection.sendall(connection.makefile("rb").read())

    with serving(repeat) as port, connect(("127.0.0.1", proxy.serve(company(port)))) as client:
        second = "GET http://other.test/ HTTP/1.1\r\n\r\n"
        client.sendall(f"POST http://a.listed.test/x HTTP/1.1\r\n{framing}\r\n\r\n{body}{second}".encode())
        client.shutdown(socket.SHUT_WR)
        assert read_head(client).startswith("POST http://a.listed.test/x ")
        assert client.makefile("rb").read().decode() == body


def test_a_socks_proxy(proxy):
    def socks(connection):
        for answer in (b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6)):
            heard.append(connection.recv(999))
            connection.sendall(answer)
        Site("socks")(connection)

    heard = []
    with serving(socks) as port:
        assert who_answers(proxy.serve(company(port, scheme="socks5")), "a.listed.test:443") == "socks"
    assert heard[1:] == [b"\1\4user\x0b" + PASSWORD.encode(), b"\5\1\0\3\x0da.listed.test\1\xbb"]


def test_a_proxy_behind_tls_has_to_be_trusted(tmp_path, monkeypatch):
    def attend(connection):
        with context.wrap_socket(connection.dup(), server_side=True) as secured:
            read_head(secured)
            secured.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            echo(secured)

    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=DNS:localhost"
    subprocess.run([*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with serving(attend) as port, closing(Proxy("127.0.0.1")) as proxy:
        proxy.apply(True)
        entrance = proxy.serve(company(port, scheme="https"))
        assert who_answers(entrance, "192.0.2.1:443") == "502"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert echoed(tunnel(entrance, "192.0.2.1:443")[0], NOISE) == NOISE


def test_on_the_host_nothing_leads_to_its_loopback():
    site = Site("host")
    with serving(site, "") as port, closing(Proxy("127.0.0.1")) as proxy:
        proxy.apply(True)
        for entrance in (proxy.serve(Route()), proxy.serve(company(port))):
            for host in ("localhost", "LOCALHOST", "127.0.0.2", "0.0.0.0", "2130706433", "127.1", "[::ffff:127.0.0.1]"):
                assert who_answers(entrance, f"{host}:{port}") == "403", host
    assert site.asked == []


@pytest.mark.parametrize("found", [["169.254.7.7"], ["fe80::7%lo"], ["192.0.2.1", "127.0.0.1"], ["192.0.2.9"]])
def test_on_the_host_a_name_is_judged_by_all_its_addresses(monkeypatch, found):
    dialled, look_up = [], socket.getaddrinfo
    entries = [(0, 0, 0, "", (address, 443)) for address in found]
    monkeypatch.setattr(program, "connect", dialled.append)
    monkeypatch.setattr(socket, "getaddrinfo", lambda h, *a, **k: entries if h == "name.test" else look_up(h, *a, **k))
    with closing(Proxy("127.0.0.1", bars="192.0.2.9".__eq__)) as proxy:
        proxy.apply(True)
        assert (who_answers(proxy.serve(Route()), "name.test:443"), dialled) == ("403", [])


def test_a_port_with_a_password_wants_it(proxy):
    assert who_answers(proxy.serve(Route(password="word")), "a.listed.test:443") == "407"


@pytest.mark.parametrize(
    ("no_proxy", "exempt"),
    [
        ("*", "a.corp.test corp.test xcorp.test 10.1.2.3"),
        ("corp.test", "a.corp.test corp.test"),
        ("other.test, .corp.test", "a.corp.test corp.test"),
        ("*.corp.test:443,10.0.0.0/8", "a.corp.test corp.test 10.1.2.3"),
        ("corp.test:80,,[::1]:443", ""),
    ],
)
def test_no_proxy(no_proxy, exempt):
    hosts = ["a.corp.test", "corp.test", "xcorp.test", "10.1.2.3"]
    assert [host for host in hosts if is_exempt(host, 443, no_proxy)] == exempt.split()


def test_no_proxy_never_takes_a_client_past_the_gateway():
    route = Route([("api.model.test", 443)], 1, no_proxy=".model.test,del.test,corp.test")
    assert proxy_variables("url", route, ["db"])["no_proxy"] == "localhost,127.0.0.1,db,corp.test"
    assert proxy_variables("url", route._replace(no_proxy="*"))["no_proxy"] == "localhost,127.0.0.1"


def test_own_variables_win_in_any_spelling():
    ours = {"http_proxy": "ours", "https_proxy": "ours", "HTTPS_PROXY": "ours"}
    assert proxy_settings(overlaid(ours, {"HTTPS_PROXY": "own"})) == {"http_proxy": "ours", "https_proxy": "own"}
    assert proxy_settings(overlaid(ours, {"HTTPS_PROXY": ""}))["https_proxy"] == ""
    assert set(overlaid(ours, {"ALL_PROXY": "own"}).values()) == {"own"}
    assert overlaid({}, {"HTTP_PROXY": "own"}) == {"HTTP_PROXY": "own"}
