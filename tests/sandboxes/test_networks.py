"""Network modes, on a real engine. Containers on the default bridge stand in for the internet."""

import ipaddress
import socket
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.agents.models import claude_urls, codex_urls, gemini_urls
from pytest_nasde.sandboxes.base import NetworkPolicy
from pytest_nasde.sandboxes.docker.engine import attachments, engine, remove_container
from pytest_nasde.sandboxes.docker.sandbox import Docker
from pytest_nasde.sandboxes.proxy.addresses import loopback_address
from pytest_nasde.sandboxes.proxy.program import Proxy, Route, carry, connect, is_listed
from pytest_nasde.testing import starter
from tests.rig.bench import KEY, passes_if
from tests.rig.model import Say, Shell
from tests.rig.parts import BARE_IMAGE, IMAGE, require_agent, require_sandbox
from tests.sandboxes.test_engines import engine_socket, forwarder
from tests.sandboxes.test_sidecars import compose_task, composed  # noqa: F401

# Prints the names of the addresses that answer, asked with the sandbox's variables and then without them.
PROBE = """
import sys, urllib.request as web
for name, url in (argument.split("=") for argument in sys.argv[1:]):
    for opener in (web.build_opener(), web.build_opener(web.ProxyHandler({}))):
        try:
            opener.open(f"http://{url}/passwd", timeout=1)
        except OSError:
            continue
        print(name, end=" ")
        break
"""


class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


@pytest.fixture(scope="module")
def outside():
    """Two other hosts, and a port that is open on all of this machine's addresses on the engine's default bridge."""
    require_sandbox("docker")
    with engine() as api:
        servers = [api.create_container(BARE_IMAGE, "httpd -f -h /etc")["Id"] for _ in range(2)]
    try:
        with engine() as api:
            for server in servers:
                api.start(server)
        listed, other = (attachments(server)["bridge"] for server in servers)
        with ThreadingHTTPServer(("", 0), Hello) as host:
            threading.Thread(target=host.serve_forever, daemon=True).start()
            port = host.server_port
            probe = (
                f"python3 probe.py listed={listed['IPAddress']} other={other['IPAddress']} "
                f"host={listed['Gateway']}:{port}"
            )
            yield SimpleNamespace(listed=listed["IPAddress"], other=other["IPAddress"], port=port, probe=probe)
            host.shutdown()
    finally:
        for server in servers:
            remove_container(server)


def allowing(*hosts):
    return {"network_mode": "allowlist", "allowed_hosts": list(hosts)}


def reporting(command):
    return passes_if(f'echo "agent: $(cat seen); verifier: $({command})"')


def seen(trial):
    assert trial.outcome == "passed", trial.record.error
    output = next(path for path in trial.folder.glob("verifier/*") if "agent:" in path.read_text()).read_text()
    return " ".join(output.split()).replace(" ;", ";")


def test_each_phase_reaches_what_its_mode_lists_and_no_more(docker_bench, outside):
    closed, public, listed = {"network_mode": "no-network"}, {"network_mode": "public"}, allowing(outside.listed)
    everything = "listed other host"
    cases = {
        "open": ({}, f"agent: {everything}; verifier: {everything}"),
        "baseline": ({"environment": listed}, "agent: listed; verifier: listed"),
        "agent-closed": ({"agent": closed}, f"agent:; verifier: {everything}"),
        "tests-closed": ({"environment": closed, "agent": public}, f"agent: {everything}; verifier:"),
        "two-lists": ({"agent": allowing(f"{outside.other}/32"), "verifier": listed}, "agent: other; verifier: listed"),
    }
    docker_bench.write({"app/probe.py": PROBE})
    for name, (tables, _) in cases.items():
        docker_bench.task(name, solve=f"{outside.probe} >seen", test=reporting(outside.probe), **tables)
    result = docker_bench.run("oracle")
    assert {trial.folder.name.partition("__")[0]: seen(trial) for trial in result.trials} == {
        name: expected for name, (_, expected) in cases.items()
    }, result


def test_sidecars_are_reached_and_are_no_way_out(composed, outside):  # noqa: F811
    compose = f"""
        services:
          web:
            image: {BARE_IMAGE}
            command: httpd -f -h /etc
            healthcheck: {{test: "wget -qO- 127.0.0.1/passwd", interval: 200ms}}
          prober:
            image: ${{MAIN_IMAGE_NAME}}
            command: sh -c '{outside.probe} web=web >/shared/seen'
            volumes: ["shared:/shared"]
            depends_on: {{web: {{condition: service_healthy}}}}
          main:
            volumes: ["shared:/shared"]
            depends_on: {{prober: {{condition: service_completed_successfully}}}}
        volumes: {{shared: {{}}}}
    """
    files = {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nCOPY probe.py .", "environment/probe.py": PROBE}
    # The first address of the trial's own network is where the host would be.
    host = "$(python3 -c \"import socket; print(socket.gethostbyname('web').rpartition('.')[0])\").1"
    test = reporting(f"{outside.probe} web=web bridge={host}:{outside.port}")
    for name, tables in {
        "closed": {"environment": {"network_mode": "no-network"}},
        "listed": {"environment": allowing(outside.listed)},
        "opened": {"environment": {"network_mode": "no-network"}, "verifier": {"network_mode": "public"}},
        "public": {},
    }.items():
        compose_task(composed, name, compose, files, solve="cp /shared/seen .", test=test, **tables)
    closed, listed, opened, public = map(seen, composed.run("oracle").trials)
    assert (closed, listed) == ("agent: web; verifier: web", "agent: listed web; verifier: listed web")
    assert opened == "agent: web; verifier: listed other host web"
    assert public.endswith("host web bridge")


def test_claude_reaches_its_model_and_the_tests_do_not(docker_bench, model, outside):
    require_agent("claude")
    docker_bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    docker_bench.write({"app/probe.py": PROBE})
    connect = "python3 -c \"import socket,sys; socket.create_connection(sys.argv[1].split('/')[2].split(':'), 2)\""
    check = f"{outside.probe}; {connect} $(cat model) 2>/dev/null && echo model"
    docker_bench.task("closed", test=reporting(check), environment={"network_mode": "no-network"})
    docker_bench.task("listed", test=reporting(check), environment=allowing(outside.listed))
    docker_bench.variant(agent="claude", model="claude-sonnet-4-6")
    model.script(Shell(f"echo $ANTHROPIC_BASE_URL >model; ({check}) >seen"), Say("Finished."))
    closed, listed = map(seen, docker_bench.run().trials)
    assert (closed, listed) == ("agent: model; verifier:", "agent: listed model; verifier: listed")


def test_claude_reaches_a_model_on_another_host_through_the_proxy(docker_bench, model, outside):
    def pass_on(listener):
        with suppress(OSError):
            while True:
                arguments = (listener.accept()[0], connect(loopback_address(model.url)))
                threading.Thread(target=carry, args=arguments, daemon=True).start()

    require_agent("claude")
    address = outside.probe.rpartition("=")[2].partition(":")[0]
    with socket.create_server((address, 0)) as listener:
        threading.Thread(target=pass_on, args=(listener,), daemon=True).start()
        docker_bench.env = {
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": f"http://{address}:{listener.getsockname()[1]}",
        }
        docker_bench.write({"app/probe.py": PROBE})
        docker_bench.task(test=reporting(":"), agent={"network_mode": "no-network"})
        docker_bench.variant(agent="claude", model="claude-sonnet-4-6")
        model.script(Shell(f"{outside.probe} >seen; echo ran >>seen"), Say("Finished."))
        assert seen(docker_bench.run().trial) == "agent: ran; verifier:"


def test_names_are_looked_up_only_when_public_or_listed(composed):  # noqa: F811
    """A service on another of the trial's networks has a name that only the egress proxy can look up."""
    far = f"{{image: '{BARE_IMAGE}', command: httpd -f -h /etc, networks: {{back: {{aliases: [far.b.test]}}}}}}"
    tables = {"environment": allowing("*.b.test"), "agent": {"network_mode": "public"}}
    compose_task(composed, "task", f"services: {{far: {far}}}\nnetworks: {{back: {{}}}}", **tables)
    with starter(Docker(), composed.root / "tasks/task") as start, closing(start()) as sandbox:

        def resolves():
            return b"Name:" in sandbox.exec("nslookup -type=a far.b.test.").stdout

        assert sandbox.exec("wget -qO- far.b.test/passwd").stdout.startswith(b"root:")
        assert b"403" in sandbox.exec("wget -qO- far/passwd").stderr
        assert not resolves()
        sandbox.use_network(NetworkPolicy("public"))
        assert resolves()


def test_an_engine_over_tcp_restricts_too(docker_bench, outside):
    docker_bench.write({"app/probe.py": PROBE})
    docker_bench.task(solve="touch seen", test=reporting(outside.probe), environment=allowing(outside.listed))
    with forwarder(engine_socket()) as port:
        docker_bench.env["DOCKER_HOST"] = f"tcp://127.0.0.1:{port}"
        assert seen(docker_bench.run("oracle").trial) == "agent:; verifier: listed"


def test_a_tunnel_ends_with_its_phase():
    with socket.create_server(("127.0.0.2", 0)) as server, closing(Proxy("127.0.0.1", connect)) as proxy:
        port, entrance = server.getsockname()[1], ("127.0.0.1", proxy.serve(Route()))

        def tunnel():
            client = socket.create_connection(entrance, 10)
            client.sendall(f"CONNECT 127.0.0.2:{port} HTTP/1.1\r\n\r\n".encode())
            return closing(client)

        proxy.apply(False, [], [("127.0.0.2", port)])
        with tunnel() as client, server.accept()[0] as far_end:
            assert b" 200 " in client.recv(999)
            client.sendall(b"hello")
            assert far_end.recv(5) == b"hello"
            proxy.apply(False, [], [("127.0.0.2", port + 1)])
            assert (client.recv(1), far_end.recv(1)) == (b"", b"")
        with tunnel() as client:
            assert b" 403 " in client.recv(999)


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("a.test", 1),
        ("A.test.", 1),
        ("x.a.test", 0),
        ("x.y.b.test", 1),
        ("b.test", 0),
        ("xb.test", 0),
        ("\0.b.test", 0),
    ],
)
def test_names_match_whole_or_by_suffix(host, expected):
    assert is_listed(host, ["a.test", "*.b.test", "10.0.0.0/8"]) == expected


@given(st.ip_addresses(), st.ip_addresses(), st.integers(0, 32))
def test_addresses_match_their_range(address, base, bits):
    expected = address in ipaddress.ip_network((base, bits), strict=False)
    assert is_listed(str(address), [f"{base}/{bits}"]) == expected


def test_a_gateway_replaces_the_makers_address():
    assert claude_urls({"ANTHROPIC_BASE_URL": "https://gateway.test/v1"}) == ["https://gateway.test/v1"]
    assert "https://bedrock-runtime.eu-west-1.amazonaws.com" in claude_urls(
        {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}
    )
    assert (
        claude_urls({"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global"})[0]
        == "https://aiplatform.googleapis.com"
    )
    assert codex_urls({}) != codex_urls({"CODEX_API_KEY": KEY})
    assert gemini_urls({}) != gemini_urls({"GEMINI_API_KEY": KEY})


def test_bad_lists_and_a_variants_own_proxy_are_refused(bench):
    bench.task("url", environment=allowing("https://a.test", "a.test:80", "10.0.0.0/33"))
    bench.task("no-mode", environment={"allowed_hosts": ["a.test"]})
    result = bench.play("true", env={"HTTPS_PROXY": "http://proxy.test"})
    assert (result.code, result.trials) == (4, [])
    for text in (
        "'https://a.test' should",
        "'a.test:80'",
        "/33'",
        'needs network_mode = "allowlist"',
        "env.HTTPS_PROXY",
    ):
        assert text in result.output
