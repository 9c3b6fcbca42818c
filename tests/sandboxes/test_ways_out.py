"""From containers to the gateway, to the host's ports and through a company proxy, on a real engine."""

import os
import secrets
import subprocess
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from pytest_nasde.sandboxes.base import NetworkPolicy
from pytest_nasde.sandboxes.docker import networks
from pytest_nasde.sandboxes.docker.egress import is_on_another_network, leads_here, subnet_of
from pytest_nasde.sandboxes.docker.engine import RUN_LABEL, engine, find_image
from pytest_nasde.sandboxes.docker.sandbox import KEPT_REPOSITORY, Docker
from pytest_nasde.testing import starter
from tests.rig.bench import passes_if, write
from tests.rig.parts import BARE_IMAGE, IMAGE, require_sandbox
from tests.sandboxes.servers import LOGIN, Site, serving
from tests.sandboxes.test_engines import engine_socket, forwarder
from tests.sandboxes.test_networks import allowing
from tests.sandboxes.test_sidecars import compose_task, composed  # noqa: F401

# Prints who answers at each URL. For https it takes the same way as a real client, but leaves out the TLS.
ASK = """
import http.client, os, sys, urllib.request as web
from urllib.parse import urlsplit

def ask(url):
    place, proxy = urlsplit(url).netloc, web.getproxies().get("https")
    if url.startswith("http:"):
        return web.urlopen(url, timeout=9).read()
    is_direct = not proxy or (web.proxy_bypass(place) and not os.environ.get("IGNORES_NO_PROXY"))
    connection = http.client.HTTPConnection(place if is_direct else urlsplit(proxy).netloc, timeout=9)
    if not is_direct:
        connection.set_tunnel(place)
    connection.request("GET", "/")
    return connection.getresponse().read()

for url in sys.argv[1:]:
    try:
        print(ask(url).decode().strip())
    except OSError:
        print("-")
"""
FILES = {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nCOPY ask.py .", "environment/ask.py": ASK}
SITE = "mkdir -p /www; echo {0} >/www/index.html; busybox httpd {1} -h /www"
WEB = f"""
services:
  web:
    image: {BARE_IMAGE}
    command: sh -c '{SITE.format("web", "-f")}'
    healthcheck: {{test: "wget -Y off -qO- 127.0.0.1", interval: 100ms}}
"""
MODEL = [("model.test", 443)]


def asked(sandbox, *urls, env=None):
    done = sandbox.exec(f"python3 ask.py {' '.join(urls)}", env=env)
    assert not done.exit_code, done.stderr
    return " ".join(done.stdout.decode().split())


def serve_inside(sandbox):
    """On port 81 of its loopback, until the sandbox closes."""
    script = (
        "import os, socket\nserver = socket.create_server(('127.0.0.1', 81))\nif os.fork(): os._exit(0)\n"
        "while client := server.accept()[0]:\n"
        " while (head := client.recv(9999)): client.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\n' + b'own' * (head[0] == 71))"
        "; head[0] == 71 and client.shutdown(1)\n"
    )
    sandbox.exec("cat >/tmp/own.py; python3 /tmp/own.py >/dev/null 2>&1", stdin=script.encode())


def containers_of(sandbox):
    with engine() as api:
        return len(api.containers(all=True, filters={"label": f"{RUN_LABEL}={sandbox._request.run.id}"}))


@pytest.fixture(scope="module")
def host():
    """Servers on this machine. Those on the engine's default bridge stand in for the internet."""
    require_sandbox("docker")
    bridge = subnet_of("bridge")[1]
    with ExitStack() as servers:

        def at(name, address="127.0.0.1", **options):
            return f"{address}:{servers.enter_context(serving(Site(name, **options), address))}"

        yield SimpleNamespace(
            bridge=bridge,
            gateway=int(at("gateway").partition(":")[2]),
            mcp=at("mcp"),
            private=at("private", "127.0.0.2"),
            outside=at("outside", bridge),
            company=f"http://{LOGIN}@{at('company', wants_login=True)}",
            open_company=f"http://{at('open', bridge)}",
            variants=f"http://{at('variants', bridge)}",
        )


@contextmanager
def engine_at(place, monkeypatch):
    with ExitStack() as parts:
        if place == "remote":
            monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{parts.enter_context(forwarder(engine_socket()))}")
        elif place == "desktop":
            # Its bridge is in a virtual machine, so the address is none of ours.
            monkeypatch.setattr(networks, "subnet_of", lambda name: (subnet_of(name)[0], "192.0.2.1"))
        yield


@contextmanager
def started(bench, compose=None, **tables):
    if compose:
        compose_task(bench, "task", compose, FILES, **tables)
    else:
        bench.task(nasde=None, files=FILES, **tables)
    with starter(Docker(), bench.root / "tasks/task") as start:
        with closing(start()) as sandbox:
            yield sandbox
        assert containers_of(sandbox) == 0


@pytest.mark.parametrize(
    ("place", "mode", "compose", "proxy_containers"),
    [
        ("local", "public", None, 0),
        ("local", "public", WEB, 0),
        ("local", "no-network", None, 1),
        ("desktop", "public", None, 1),
        ("remote", "public", WEB, 1),
        ("remote", "allowlist", WEB, 1),
    ],
    ids=lambda value: "sidecar" if value == WEB else None,
)
def test_only_the_model_is_diverted(composed, host, monkeypatch, place, mode, compose, proxy_containers):  # noqa: F811
    environment = allowing(host.bridge) if mode == "allowlist" else {"network_mode": mode}
    with engine_at(place, monkeypatch), started(composed, compose, environment=environment) as sandbox:
        serve_inside(sandbox)
        sandbox.exec("echo 127.0.0.1 mine.test >>/etc/hosts")
        env = sandbox.divert(MODEL, host.gateway, {})
        mcp = sandbox.reach(f"http://{host.mcp}/")
        assert containers_of(sandbox) == 1 + bool(compose) + proxy_containers

        outside = "-" if mode == "no-network" else "outside"
        assert asked(sandbox, "https://model.test:443", mcp, env=env) == "gateway mcp"
        assert asked(sandbox, f"https://{host.outside}", f"http://{host.outside}", env=env) == f"{outside} {outside}"
        assert asked(sandbox, "https://localhost:81", "https://mine.test:81", env=env) == "own own"
        careless = env | {"IGNORES_NO_PROXY": "1"}
        assert asked(sandbox, f"https://{host.mcp}", f"https://{host.private}", env=careless) == "- -"
        assert asked(sandbox, mcp.replace("http:", "https:"), env=careless) == "mcp"
        if compose:
            assert [asked(sandbox, "https://web:80", env=own) for own in (env, careless)] == ["web", "web"]

        # The next phase, and the next step.
        sandbox.use_network(NetworkPolicy(mode, environment.get("allowed_hosts", ())))
        assert asked(sandbox, mcp) == ("mcp" if mode == "public" else "-")
        sandbox.divert(MODEL, host.gateway, {})
        assert (
            asked(sandbox, f"https://{host.outside}", sandbox.reach(f"http://{host.mcp}"), env=env) == f"{outside} mcp"
        )


def test_a_variants_own_proxy_decides_and_other_containers_are_not_served(docker_bench, host):
    with started(docker_bench) as sandbox:
        env = sandbox.divert(
            MODEL, host.gateway, {"HTTPS_PROXY": host.variants, "NO_PROXY": f"model.test,{host.bridge}"}
        )
        urls = ("https://model.test:443", "https://far.test:443", f"https://{host.outside}")
        assert asked(sandbox, *urls, env=env) == "gateway variants outside"
        assert asked(sandbox, *urls, env=env | {"IGNORES_NO_PROXY": "1"}) == "gateway variants outside"
        with closing(Docker().start(sandbox._request)) as other:
            assert asked(other, *urls[:2], env=env) == "- -"

        serve_inside(sandbox)
        env = sandbox.divert(MODEL, host.gateway, {"https_proxy": "http://localhost:81"})
        assert asked(sandbox, *urls[:2], env=env) == "gateway own"


def test_an_internal_network_gets_the_model_and_no_way_out(composed, host):  # noqa: F811
    with started(composed, "services: {main: {}}\nnetworks: {default: {internal: true}}") as sandbox:
        env = sandbox.divert(MODEL, host.gateway, {})
        assert asked(sandbox, "https://model.test:443", f"https://{host.outside}", env=env) == "gateway -"
        other, gateway = subnet_of(sandbox._networks.names["default"])
        neighbour = gateway.removesuffix("1") + "2"
        own = [subnet_of("bridge")[0]]
        assert is_on_another_network(own, neighbour)
        assert not is_on_another_network(own, gateway) and not is_on_another_network([other], neighbour)


def test_an_address_of_ours_is_no_proof_that_containers_find_us_there():
    """As with a forwarded socket: the script runs somewhere else, and its word never arrives."""
    assert not leads_here("127.0.0.1", lambda script: None)
    assert leads_here("127.0.0.1", lambda script: subprocess.run(["sh", "-c", script], check=True))


@pytest.mark.parametrize(
    ("place", "mode", "compose"),
    [("local", "public", None), ("local", "public", WEB), ("remote", "public", None), ("local", "allowlist", WEB)],
    ids=lambda value: "sidecar" if value == WEB else None,
)
def test_a_company_proxy_on_localhost_with_a_password(composed, host, monkeypatch, place, mode, compose):  # noqa: F811
    for name, value in {"HTTPS_PROXY": host.company, "http_proxy": host.company, "NO_PROXY": host.bridge}.items():
        monkeypatch.setenv(name, value)
    environment = allowing("far.test", host.bridge) if mode == "allowlist" else {}
    with engine_at(place, monkeypatch), started(composed, compose, environment=environment) as sandbox:
        urls = ("https://far.test:443", "http://far.test", f"https://{host.outside}", "https://other.test:443")
        expected = f"company company outside {'company' if mode == 'public' else '-'}"
        assert asked(sandbox, *urls) == expected
        env = sandbox.divert(MODEL, host.gateway, {})
        mcp = sandbox.reach(f"http://{host.mcp}")
        assert asked(sandbox, "https://model.test:443", mcp, *urls, env=env) == f"gateway mcp {expected}"
        assert asked(sandbox, mcp, f"https://{host.private}") == "mcp -"
        if compose:
            assert asked(sandbox, "http://web", env=env) == "web"
            assert sandbox.service("web").exec("wget -qO- far.test web").stdout == b"companyweb\n"
        if mode == "public":
            own = {"HTTPS_PROXY": host.variants}
            for env in (own, sandbox.divert(MODEL, host.gateway, own)):
                assert asked(sandbox, *urls[:2], env=env) == "variants company"
        with engine() as api:
            made = api.containers(filters={"label": f"{RUN_LABEL}={sandbox._request.run.id}"})
            assert "s3cret" not in str([env, *map(api.inspect_container, made)])


def test_a_whole_trial_goes_through_the_proxy_and_keeps_no_trace_of_it(docker_bench, host):
    word = secrets.token_hex(4)
    dockerfile = f"FROM {BARE_IMAGE}\nWORKDIR /app\nARG http_proxy\nRUN wget -qO built far.test/{word}; env >build-env"
    test = passes_if("env; cat built solved; wget -qO- far.test; echo; false")
    solve = "wget -qO solved far.test; env >agent-env"
    docker_bench.task(nasde=None, files={"environment/Dockerfile": dockerfile}, solve=solve, test=test)
    docker_bench.write({".env": f"HTTP_PROXY={host.company}\n"})
    trial = docker_bench.run("oracle", "--nasde-keep-failed").trial
    stored = b"".join(path.read_bytes() for path in trial.folder.parent.rglob("*") if path.is_file())
    assert b"companycompanycompany" in stored and b"s3cret" not in stored

    with engine() as api:
        kept = max(api.images(KEPT_REPOSITORY), key=lambda image: image["Created"])["Id"]
        try:
            assert b"s3cret" not in b"".join(api.get_image(kept))
            assert "http_proxy=" in find_image(kept)["Config"]["Env"]
        finally:
            api.remove_image(kept, force=True)

    (docker_bench.root / ".env").unlink()
    docker_bench.env["HTTP_PROXY"] = host.open_company
    second = docker_bench.run("oracle").trial
    assert "+open" in second.patch and second.record.fingerprints == trial.record.fingerprints


def test_dockers_own_setting_comes_first(docker_bench, host, tmp_path, monkeypatch):
    config = write(tmp_path / "config", {"config.json": {"proxies": {"default": {"httpProxy": host.open_company}}}})
    if "DOCKER_CONFIG" in os.environ:
        (config / "cli-plugins").symlink_to(f"{os.environ['DOCKER_CONFIG']}/cli-plugins")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{engine_socket()}")
    monkeypatch.setenv("DOCKER_CONFIG", str(config))
    monkeypatch.setenv("HTTP_PROXY", host.company)
    dockerfile = f"FROM {BARE_IMAGE}\nWORKDIR /app\nRUN wget -qO built far.test/{secrets.token_hex(4)}"
    folder = docker_bench.task(nasde=None, files={"environment/Dockerfile": dockerfile})
    with starter(Docker(), folder) as start, closing(start()) as sandbox:
        assert sandbox.exec("cat built; wget -qO- far.test").stdout == b"openopen"


def test_a_proxy_that_is_no_url_is_refused_without_its_password(docker_bench):
    docker_bench.task()
    docker_bench.env["HTTPS_PROXY"] = "http://user:s3cret/word@proxy.test:3128"
    result = docker_bench.run("oracle")
    assert (result.code, result.trials) == (4, [])
    assert "HTTPS_PROXY: should look like" in result.output and "s3cret" not in result.output
