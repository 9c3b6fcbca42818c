"""A local trial's own network. Whole runs take place in `small_world`, as a user who is not root."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.local import bubblewrap
from pytest_nasde.sandboxes.local.sandbox import Local
from pytest_nasde.testing import starter
from tests.kubernetes.cluster import until
from tests.rig.bench import Bench, write
from tests.rig.parts import require
from tests.sandboxes import small_world as world
from tests.sandboxes.host_ways import FETCH, THROUGH_PROXY, HasOwnLoopback, LeadsToHost, named_server, said

# For each address, the name of the server that answers with the sandbox's variables, and then without them.
PROBE = f"""
import json, socket, sys, threading, urllib.request as web, http.server

def answer(url, *handlers):
    try:
        return web.build_opener(*handlers).open(url, timeout=5).read().decode()
    except OSError:
        return None

own = http.server.HTTPServer(("127.0.0.1", {world.PRIVATE_PORT + 100}), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=own.serve_forever, daemon=True).start()
places = dict(
    name="outside.example", address="{world.OUTSIDE}", own="localhost:{world.PRIVATE_PORT + 100}/own",
    private="localhost:{world.PRIVATE_PORT}", cache="localhost:{world.CACHE_PORT}",
)
urls = {{key: f"http://{{place}}" for key, place in places.items()}}
print(json.dumps({{key: [answer(url), answer(url, web.ProxyHandler({{}}))] for key, url in urls.items()}}))
"""
EVERYWHERE = {"own": ["own", "own"], "private": [None, None], "cache": ["cache", "cache"]}


def in_small_world(bench, *arguments, only=None, env=None):
    """With `only` that uplink works, and the others are installed but fail."""
    failing = {name: "#!/bin/sh\nexit 1\n" for name in ("slirp4netns", "pasta") if name != only}
    for program in (folder := write(bench.root.parent / "bin", failing)).iterdir():
        program.chmod(0o755)
    settings = shlex.join(f"{name}={value}" for name, value in (env or {}).items())
    command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, "-m", world.__name__]
    command += ["sh", "-c", f'PATH={folder}:$PATH {settings} exec "$@"', "sh", sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=bench.root, capture_output=True, text=True, timeout=200)


def probing(bench, name="task", **tables):
    bench.configure(local={"host_ports": [world.CACHE_PORT]})
    bench.write({"app/probe.py": PROBE, "app/own": "own"})
    bench.task(name, solve='python3 probe.py >"$NASDE_LOGS/artifacts/seen"; env >"$NASDE_LOGS/artifacts/env"', **tables)


def artifacts(bench, name):
    return {
        trial.folder.name.partition("__")[0]: next(trial.folder.rglob(name)).read_text() for trial in bench.stored()
    }


@pytest.mark.parametrize("uplink", ["slirp4netns", "pasta", None])
def test_a_trial_has_the_outside_and_only_the_listed_ports_of_the_host(bench, uplink):
    require(uplink and not shutil.which(uplink) and f"{uplink} is not installed")
    probing(bench, "open", nasde={"local": {"setup": [f"{FETCH} http://localhost:{world.PRIVATE_PORT}"]}})
    probing(bench, "closed", environment={"network_mode": "no-network"})
    done = in_small_world(bench, "pytest", "--nasde-variant=oracle", only=uplink)
    outside = ["outside", "outside" if uplink else None]
    assert {task: json.loads(seen) for task, seen in artifacts(bench, "seen").items()} == {
        "open": {"name": outside, "address": outside, **EVERYWHERE},
        "closed": {**{key: [None, None] for key in ("name", "address", "private", "cache")}, "own": ["own", "own"]},
    }, done
    assert ("_proxy=" in artifacts(bench, "env")["open"]) == (not uplink)


@pytest.mark.parametrize("uplink", ["slirp4netns", None])
def test_the_companys_proxy_carries_the_traffic_and_its_login_stays_outside(bench, uplink):
    require(uplink and not shutil.which(uplink) and f"{uplink} is not installed")
    probing(bench)
    env = {"HTTP_PROXY": f"http://ann:hunter2@localhost:{world.COMPANY_PORT}", "NO_PROXY": world.OUTSIDE}
    done = in_small_world(bench, "pytest", "--nasde-variant=oracle", only=uplink, env=env)
    direct = "outside" if uplink else None
    expected = {"name": ["company", direct], "address": ["outside", direct], **EVERYWHERE}
    assert [json.loads(seen) for seen in artifacts(bench, "seen").values()] == [expected], done
    assert "ann:" not in artifacts(bench, "env")["task"]


def test_a_shell_has_the_network_of_a_trial(bench):
    require(not shutil.which("slirp4netns") and "slirp4netns is not installed")
    probing(bench)
    command = "echo user $(id -u); python3 probe.py"
    done = in_small_world(bench, "pytest_nasde", "shell", "task", "--command", command, only="slirp4netns")
    both = ["outside", "outside"]
    assert f"user 1000\n{json.dumps({'name': both, 'address': both, **EVERYWHERE})}" in done.stdout, done


@pytest.fixture
def outside_address():
    entries = [entry for own in psutil.net_if_addrs().values() for entry in own if entry.family == socket.AF_INET]
    addresses = [entry.address for entry in entries if not entry.address.startswith(("127.", "169.254."))]
    require(not addresses and "this machine has no address but its loopback")
    return addresses[0]


class TestConfined(HasOwnLoopback):
    @pytest.fixture
    def start(self, bench):
        with starter(Local(), bench.task()) as start:
            yield start

    def test_no_network_leaves_the_gateway_and_what_was_asked_for(self, bench, outside_address):
        with (
            starter(Local(), bench.task(environment={"network_mode": "no-network"})) as start,
            named_server("gateway") as gateway,
            named_server("outside", outside_address) as outside,
            closing(start()) as sandbox,
        ):
            env = sandbox.divert([("model.example", 443)], gateway, {})
            commands = [f"{THROUGH_PROXY} model.example 443", f"{THROUGH_PROXY} {outside_address} {outside}"]
            commands += [f"{FETCH} {sandbox.reach(f'http://127.0.0.1:{gateway}')}"]
            assert [said(sandbox, command, env) for command in commands] == ["gateway", "", "gateway"]

    @pytest.mark.parametrize("program", ["slirp4netns", "-ISc"])
    def test_a_network_that_ends_is_an_error_and_nothing_outlives_the_sandbox(self, start, program):
        require(not shutil.which("slirp4netns") and "slirp4netns is not installed")
        before = set(psutil.Process().children(recursive=True))
        with closing(start()) as sandbox:
            sandbox.reach("http://localhost:1")
            started = set(psutil.Process().children(recursive=True)) - before
            [part] = [process for process in started if program in process.cmdline()[:2]]
            part.kill()
            with pytest.raises(InfrastructureError, match="has ended") as raised:
                sandbox.exec(f"sleep 0.2; {FETCH} http://localhost:1")
        assert raised.value.retryable
        until(lambda: not any(map(is_alive, started)), 10)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class TestUnconfined(LeadsToHost):
    @pytest.fixture
    def start(self, tmp_path, monkeypatch):
        monkeypatch.setattr(bubblewrap, "works", lambda: False)
        with starter(Local(), Bench(tmp_path).task()) as start:
            yield start
