"""A container per trial."""

import math
import shutil
import socket
import subprocess
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from shlex import quote
from typing import Any

from pytest_nasde.benchmark.plugins import Plugin
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.sandboxes.base import ROOT, Layout, Sandbox, SandboxRequest, administer
from pytest_nasde.sandboxes.engine import RUN_LABEL, engine, find_image, is_local, remove_container
from pytest_nasde.sandboxes.images import task_image
from pytest_nasde.sandboxes.ledger import note_made
from pytest_nasde.sandboxes.posix import ShellSandbox
from pytest_nasde.sandboxes.relay import Relay, loopback_address, redirected
from pytest_nasde.sandboxes.shell import Channel
from pytest_nasde.sandboxes.volumes import platform_of, volume_mount

ENTRYPOINT_WAIT_SEC = 10
KEPT_REPOSITORY = "pytest-nasde-kept"

_DELETED = 2
_READY = "/dev/shm/.entrypoint-done"
# Process 1. It starts the image's entrypoint and reaps orphans. It ends the container when the lifetime in $0 is over,
# or as soon as our connection to its input closes, as it does if pytest is killed.
_KEEPER = f"""
trap exit USR2
exec 3<&0
[ $# = 0 ] || {{ "$@" /bin/sh -c ": >{_READY}; exec sleep $0"; : >{_READY}; }} 3<&- &
{{ read -r _ <&3; kill -USR2 $$; }} &
{{ sleep "$0" && kill -USR2 $$; }} &
wait
read -r _
"""


class Docker:
    name = "docker"

    def problems(self, task: Task, *, trusted: bool, plugins: Sequence[Plugin] = ()) -> list[str]:
        problems = []
        if not shutil.which("docker"):
            problems.append("the docker command is not on PATH; install it, as images are built with it")
        if task.has_source and task.config.environment.docker_image:
            problems.append(
                f"{task.where}: environment.docker_image and nasde.source both give the starting files; "
                "to put the source into that image, name it as nasde.docker.base_image instead"
            )
        return problems

    def start(self, request: SandboxRequest) -> Sandbox:
        return self._launched(DockerSandbox(request, task_image(request)))

    def keep(self, sandbox: Sandbox, name: str, redact: Callable[[bytes], bytes]) -> None:
        assert isinstance(sandbox, DockerSandbox)
        sandbox.commit(name, redact)

    def reopen(self, request: SandboxRequest, name: str) -> Sandbox | None:
        image = find_image(f"{KEPT_REPOSITORY}:{name}")
        return self._launched(DockerSandbox(request, image)) if image else None

    def attach(self, sandbox: Sandbox, script: str, *, user: str | None, terminal: bool) -> int:
        assert isinstance(sandbox, DockerSandbox)
        options = ["-it" if terminal else "-i", f"--user={user or sandbox.layout.user}"]
        return subprocess.call(["docker", "exec", *options, sandbox.container, "/bin/sh", script])

    def _launched(self, sandbox: "DockerSandbox") -> Sandbox:
        try:
            sandbox.launch()
        except BaseException:
            with suppress(InfrastructureError):
                sandbox.close()
            raise
        return sandbox


class DockerSandbox(ShellSandbox):
    def __init__(self, request: SandboxRequest, image: dict[str, Any]) -> None:
        settings = image.get("Config") or {}
        workdir = request.task.config.environment.workdir or settings.get("WorkingDir") or "/"
        super().__init__(Layout(workdir, user=settings.get("User") or ROOT), digest(image["Id"], workdir))
        self.container = ""
        self._request = request
        self._image = image
        self._entrypoint: list[str] = settings.get("Entrypoint") or []
        self._lifeline: Channel | None = None
        self._relays: dict[tuple[str, int], Relay] = {}
        self._first_processes: Collection[int] = ()

    def launch(self) -> None:
        self._request.run.put("engine used", True)
        settings = self._settings()
        self._request.report("starting the sandbox")
        with engine() as api:
            self.container = api.create_container_from_config(settings)["Id"]
            self._lifeline = _channel(api.attach_socket(self.container, {"stdin": 1, "stdout": 1, "stream": 1}))
            api.start(self.container)
        self._check_users()
        self._make_workdir()
        if self._entrypoint and not self._request.task.config.environment.healthcheck:
            wait = f"n=0; until [ -e {_READY} ] || [ $((n += 1)) -gt {ENTRYPOINT_WAIT_SEC * 20} ]; do sleep 0.05; done"
            self.exec(wait, user=ROOT, cwd="/")
        self.begin()
        if self._request.may_be_kept:
            self._first_processes = self.processes()[0]

    def commit(self, name: str, redact: Callable[[bytes], bytes]) -> None:
        volumes = (self._image.get("Config") or {}).get("Volumes") or ()
        if any(PurePosixPath(self.layout.workdir).is_relative_to(volume) for volume in volumes):
            raise InfrastructureError(Fault.SETUP, "the working directory is a volume, which an image cannot hold")
        self.kill_since(self._first_processes)
        with engine() as api:
            changed = {entry["Path"] for entry in api.diff(self.container) or () if entry["Kind"] != _DELETED}
        leaves = changed - {path.rpartition("/")[0] for path in changed}
        for file in self.download("/", [path[1:] for path in sorted(leaves)], limit=2**50):
            if not file.is_link and (clean := redact(file.content)) != file.content:
                administer(self, f"cat >{quote(f'/{file.path}')}", stdin=clean)
        # An image inherits its container's settings, and these values may have come from the host.
        blanked = [f"{variable}=" for variable in self._request.task.config.environment.env]
        settings = {"Env": blanked, "Entrypoint": self._entrypoint, "Cmd": ["/bin/sh"], "Labels": {RUN_LABEL: ""}}
        with engine() as api:
            made = api.commit(self.container, KEPT_REPOSITORY, name, conf=settings)
        note_made("kept image", f"{KEPT_REPOSITORY}:{name}", self._request.job, made["Id"])

    def open_shell(self, user: str) -> Channel:
        with engine() as api:
            session = api.exec_create(self.container, ["/bin/sh"], stdin=True, user=user, workdir="/")
            return _channel(api.exec_start(session["Id"], socket=True))

    def reach(self, url: str) -> str:
        target = loopback_address(url)
        if target is None:
            return url
        if not is_local():
            raise InfrastructureError(Fault.SETUP, f"a remote engine cannot reach port {target[1]} on this machine")
        with engine() as api:
            networks = api.inspect_container(self.container)["NetworkSettings"]["Networks"]
        network = next(iter(networks.values()))
        if not network["Gateway"]:
            return url
        try:
            if target not in self._relays:
                self._relays[target] = Relay(network["Gateway"], network["IPAddress"], target)
        except OSError:
            # The bridge is inside a virtual machine, as with Docker Desktop, which forwards this name itself.
            return redirected(url, "host.docker.internal", target[1])
        return redirected(url, network["Gateway"], self._relays[target].port)

    def destroy(self) -> None:
        for relay in self._relays.values():
            relay.close()
        try:
            if self.container:
                remove_container(self.container)
        finally:
            if self._lifeline:
                self._lifeline.close()

    def _settings(self) -> dict[str, Any]:
        request, image = self._request, self._image["Id"]
        environment = request.task.config.environment
        tools = request.tools(platform_of(self._image, request.run.id)) if request.tools else []
        host: dict[str, Any] = {
            "AutoRemove": True,
            "NetworkMode": "none" if environment.network == "no-network" else "default",
            "LogConfig": {"Type": "none"},
            "Mounts": [volume_mount(tool, f"{self.layout.tools}/{tool.name}", image, request.run.id) for tool in tools],
        }
        if environment.cpus:
            # The engine refuses an allowance above what it has, which no container could use anyway.
            host["NanoCpus"] = round(min(environment.cpus, request.run.once("cpus", _engine_cpus)) * 1e9)
        if environment.memory_limit_mb:
            host["Memory"] = host["MemorySwap"] = environment.memory_limit_mb * 2**20
        variables = {**request.task.variables("environment").values, **self.layout.variables}
        return {
            "Image": image,
            "Entrypoint": ["/bin/sh", "-c", _KEEPER, str(math.ceil(request.lifetime_sec)), *self._entrypoint],
            "Cmd": [],
            "Env": [f"{name}={value}" for name, value in variables.items()],
            "Labels": {RUN_LABEL: request.run.id},
            "Healthcheck": {"Test": ["NONE"]},
            "OpenStdin": True,
            "StdinOnce": True,
            "HostConfig": host,
        }

    def _make_workdir(self) -> None:
        """One that the image lacks has to belong to the agent."""
        config, workdir = self._request.task.config, quote(self.layout.workdir)
        owner = config.agent.user or self.layout.user
        if config.environment.workdir and owner != ROOT:
            administer(self, f"[ -d {workdir} ] || {{ mkdir -p {workdir} && chown {quote(owner)} {workdir}; }}")

    def _check_users(self) -> None:
        config = self._request.task.config
        for key, user in (("agent.user", config.agent.user), ("verifier.user", config.verifier.user)):
            try:
                if user:
                    self.exec(":", user=user, cwd="/")
            except InfrastructureError as error:
                if "user" not in str(error) and "group" not in str(error):
                    raise
                raise InfrastructureError(Fault.SETUP, f"{key}: the image has no account {user!r}") from None


def _engine_cpus() -> int:
    with engine() as api:
        return int(api.info()["NCPU"])


def _channel(stream: Any) -> Channel:
    from docker.utils.socket import frames_iter

    connection = getattr(stream, "_sock", stream)
    connection.settimeout(None)

    def close() -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        stream._response.close()
        connection.close()

    return Channel(connection.sendall, [frames_iter(stream, tty=False)], close)
