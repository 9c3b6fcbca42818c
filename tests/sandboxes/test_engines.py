"""Other ways to an engine than its own socket, each served by the test in front of the engine that is there."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager

import pytest

from pytest_nasde.sandboxes.docker.engine import engine_address
from pytest_nasde.sandboxes.docker.sandbox import Docker
from pytest_nasde.testing import SandboxContract
from tests.rig.bench import KEY, passes_if, write
from tests.rig.model import Say, Shell
from tests.rig.parts import require, require_agent, require_sandbox


def engine_socket():
    require_sandbox("docker")
    require(None if engine_address().is_local else "the engine is not on a Unix socket")
    return "/" + engine_address().url.partition("unix://")[2].lstrip("/")


@contextmanager
def forwarder(path, options=""):
    """Gives a port on the loopback interface. With `options` it speaks TLS."""
    require(None if shutil.which("socat") else "socat is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    listen = f"{'OPENSSL' if options else 'TCP'}-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork,nodelay{options}"
    command = ["socat", "-d", "-d", listen, f"UNIX-CONNECT:{path}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as socat:
        next(line for line in socat.stderr if b"listening on" in line)
        threading.Thread(target=socat.stderr.read, daemon=True).start()
        try:
            yield port
        finally:
            os.killpg(socat.pid, signal.SIGKILL)


class TestOverTcp(SandboxContract):
    factory = Docker()

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def address(cls):
        with forwarder(engine_socket()) as port, pytest.MonkeyPatch.context() as patch:
            patch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{port}")
            yield


def run_a_large_trial(bench):
    bench.task(instruction="word " * 200_000, test="[ $(wc -c <done) = 1000000 ] && echo 1 >/logs/verifier/reward.txt")
    result = bench.play("tee done")
    assert result.trial.passed, result
    assert len(result.trial.patch) > 1_000_000


def test_an_engine_behind_tls(docker_bench, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=tmp_path, check=True)
    shutil.copy(tmp_path / "cert.pem", tmp_path / "ca.pem")
    options = f",cert={tmp_path}/cert.pem,key={tmp_path}/key.pem,cafile={tmp_path}/ca.pem"
    with forwarder(engine_socket(), options) as port:
        docker_bench.env = {"DOCKER_HOST": f"tcp://127.0.0.1:{port}", "DOCKER_TLS_VERIFY": "1"}
        docker_bench.env["DOCKER_CERT_PATH"] = str(tmp_path)
        run_a_large_trial(docker_bench)


def test_the_current_context_over_ssh(docker_bench, tmp_path):
    """The `ssh` here runs the remote command on this machine."""
    script = (
        f"#!/bin/sh\ntouch {tmp_path}/dialled\nDOCKER_HOST=unix://{engine_socket()} exec docker system dial-stdio\n"
    )
    write(tmp_path / "bin", {"ssh": script}).joinpath("ssh").chmod(0o755)
    docker_bench.env = {"DOCKER_HOST": None, "DOCKER_CONFIG": str(tmp_path / "config")}
    docker_bench.env["PATH"] = f"{tmp_path}/bin:{os.environ['PATH']}"
    own = {"PATH": docker_bench.env["PATH"], "DOCKER_CONFIG": docker_bench.env["DOCKER_CONFIG"]}
    for arguments in (["create", "far", "--docker", "host=ssh://builder@localhost"], ["use", "far"]):
        subprocess.run(["docker", "context", *arguments], env=own, check=True)
    run_a_large_trial(docker_bench)
    assert (tmp_path / "dialled").exists()

    write(
        tmp_path / "bin",
        {"ssh": "#!/bin/sh\necho 'Permission denied (publickey)' >&2; head -c1 >/dev/null; sleep 0.2; exit 255\n"},
    )
    result = docker_bench.run()
    assert (result.code, result.trials) == (4, [])
    assert "Permission denied (publickey)" in result.output


def test_a_remote_engine_reaches_localhost(docker_bench, model):
    require_agent("claude")
    model.script(Say("Finished."))
    with forwarder(engine_socket()) as port:
        docker_bench.env = {"DOCKER_HOST": f"tcp://127.0.0.1:{port}", "ANTHROPIC_API_KEY": KEY}
        docker_bench.task(test=passes_if("true"))
        docker_bench.variant(agent="claude", model="claude-sonnet-4-6", env={"ANTHROPIC_BASE_URL": model.url})
        result = docker_bench.run()
    assert result.trial.passed and model.requests, result


def test_a_remote_engine_without_a_network_reaches_the_models_usual_host(docker_bench, model):
    """The scripted model is behind a company proxy on this machine's localhost."""
    require_agent("claude")
    model.script(Shell("touch done"), Say("Finished."))
    with forwarder(engine_socket()) as port:
        docker_bench.env = {"DOCKER_HOST": f"tcp://127.0.0.1:{port}", "ANTHROPIC_API_KEY": KEY}
        docker_bench.env |= model.as_hosts("api.anthropic.com")
        docker_bench.task(environment={"network_mode": "no-network"})
        docker_bench.variant(agent="claude", model="claude-sonnet-4-6")
        result = docker_bench.run()
    assert result.trial.passed, result
    assert set(model.proxied) == {"api.anthropic.com:443"}
