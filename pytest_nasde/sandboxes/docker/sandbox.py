"""A container per trial."""

import math
import re
import secrets
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import PurePosixPath
from shlex import quote
from typing import Any

from pytest_nasde.benchmark.equipment.plugins import Plugin
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.task_file import MAIN
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.host.run_state import Key
from pytest_nasde.sandboxes.base import (
    ROOT,
    Finished,
    Layout,
    NetworkPolicy,
    OwnScript,
    Sandbox,
    SandboxRequest,
    administer,
)
from pytest_nasde.sandboxes.docker.company import company_problems
from pytest_nasde.sandboxes.docker.compose import main as compose_main
from pytest_nasde.sandboxes.docker.compose.project import Compose, compose_of, read_compose
from pytest_nasde.sandboxes.docker.compose.sidecars import Sidecars
from pytest_nasde.sandboxes.docker.egress import KNOCK_SEC
from pytest_nasde.sandboxes.docker.engine import (
    ENGINE_USED,
    RUN_LABEL,
    TRIAL_LABEL,
    channel,
    engine,
    find_image,
    remove_container,
)
from pytest_nasde.sandboxes.docker.networks import Networks
from pytest_nasde.sandboxes.docker.volumes import platform_of, volume_mount
from pytest_nasde.sandboxes.images import sandbox_bases, task_image
from pytest_nasde.sandboxes.ledger import note_made
from pytest_nasde.sandboxes.posix import ShellSandbox
from pytest_nasde.sandboxes.proxy.addresses import proxy_settings
from pytest_nasde.sandboxes.shell import Channel

_CPUS = Key[int]("engine cpus")

ENTRYPOINT_WAIT_SEC = 10
KEPT_REPOSITORY = "pytest-nasde-kept"

_ABOUT_GPUS = re.compile("gpu|nvidia|device", re.IGNORECASE)
_DELETED = 2
# An /etc/hosts that is a list of blocked sites would not fit into a variable.
_MAX_OWN_NAMES = 100
READY = "/dev/shm/.entrypoint-done"
# Process 1. It starts the image's entrypoint and reaps orphans. It ends the container when the lifetime in $0 is over,
# or as soon as our connection to its input closes, as it does if pytest is killed.
KEEPER = f"""
trap exit USR2
exec 3<&0
[ $# = 0 ] || {{ "$@" /bin/sh -c ": >{READY}; exec sleep $0"; : >{READY}; }} 3<&- &
{{ read -r _ <&3; kill -USR2 $$; }} &
{{ sleep "$0" && kill -USR2 $$; }} &
wait
read -r _
"""


class Docker:
    name = "docker"
    uses_gateway = True
    base_images = staticmethod(sandbox_bases)

    def problems(self, task: Task, *, trusted: bool, plugins: Sequence[Plugin] = ()) -> list[str]:
        problems = company_problems(task.project)
        if not shutil.which("docker"):
            problems.append("the docker command is not on PATH; install it, as images are built with it")
        else:
            try:
                read_compose(task)
            except ConfigError as error:
                problems += error.problems
        if task.has_source and task.config.environment.docker_image:
            problems.append(
                f"{task.where}: environment.docker_image and nasde.source both give the starting files; "
                "to put the source into that image, name it as nasde.docker.base_image instead"
            )
        return problems

    def start(self, request: SandboxRequest) -> Sandbox:
        compose = compose_of(request)
        return self._launched(DockerSandbox(request, task_image(request, compose.main), compose))

    def keep(self, sandbox: Sandbox, name: str, redact: Callable[[bytes], bytes]) -> None:
        assert isinstance(sandbox, DockerSandbox)
        sandbox.commit(name, redact)

    def reopen(self, request: SandboxRequest, name: str) -> Sandbox | None:
        image = find_image(f"{KEPT_REPOSITORY}:{name}")
        return self._launched(DockerSandbox(request, image, compose_of(request))) if image else None

    def attach(self, sandbox: Sandbox, script: str, *, user: str | None, terminal: bool) -> int:
        assert isinstance(sandbox, DockerSandbox)
        options = ["-it" if terminal else "-i", f"--user={user or sandbox.layout.user}"]
        return subprocess.call(["docker", "exec", *options, sandbox.container, "/bin/sh", script])

    def _launched(self, sandbox: "DockerSandbox") -> Sandbox:
        with sandbox.launching():
            sandbox.launch()
        return sandbox


class ContainerSandbox(ShellSandbox):
    container = ""

    def open_shell(self, user: str) -> Channel:
        with engine() as api:
            session = api.exec_create(self.container, ["/bin/sh"], stdin=True, user=user, workdir="/")
            return channel(api.exec_start(session["Id"], socket=True))


class ServiceSandbox(ContainerSandbox):
    def __init__(self, name: str, container: str) -> None:
        with engine() as api:
            found = api.inspect_container(container)
        if not found["State"]["Running"]:
            raise InfrastructureError(
                Fault.SETUP, f"the service {name} has exited with code {found['State']['ExitCode']}"
            )
        settings = found["Config"]
        super().__init__(Layout(settings["WorkingDir"] or "/", user=settings["User"] or ROOT), container)
        self.container = container
        self.probe()

    def destroy(self) -> None:
        """The container goes with the trial's others."""


class DockerSandbox(ContainerSandbox):
    def __init__(self, request: SandboxRequest, image: dict[str, Any], compose: Compose) -> None:
        settings, main = image.get("Config") or {}, compose.main
        workdir = (
            request.task.config.environment.workdir or main.get("working_dir") or settings.get("WorkingDir") or "/"
        )
        layout = Layout(workdir, user=main.get("user") or settings.get("User") or ROOT)
        start_key = digest(image["Id"], workdir)
        if request.task.compose_file:
            # Mounts and other services can put files into the working directory.
            start_key = digest(start_key, secrets.token_hex(8))
        super().__init__(layout, start_key)
        self._request = request
        self._image = image
        self._main = main
        self._entrypoint = compose_main.entrypoint_of(main, settings.get("Entrypoint") or [])
        self._lifeline: Channel | None = None
        self._networks = Networks(request, compose, partial(self.exec, cwd="/", user=ROOT, timeout=KNOCK_SEC))
        self._sidecars = Sidecars(request, compose, self._networks, image["Id"])
        self._services: dict[str, Sandbox] = {}
        self._first_processes: Collection[int] = ()
        self._variables: dict[str, str] = {}

    def launch(self) -> None:
        self._request.run.put(ENGINE_USED, True)
        self._networks.create(self._image["Id"])
        own = {**compose_main.variables_of(self._main), **self._request.task.variables("environment").values}
        self._variables = self._networks.lasting_variables(MAIN, own)
        settings = self._settings()
        self._request.report("starting the sandbox")
        with self._explaining_gpus():
            with engine() as api:
                self.container = api.create_container_from_config(settings)["Id"]
                self._lifeline = channel(api.attach_socket(self.container, {"stdin": 1, "stdout": 1, "stream": 1}))
            self._sidecars.create(self.container)
            self._networks.adopt(self._sidecars.containers)
            self._sidecars.start()
        self._networks.have_started()
        self._check_users()
        if self._request.task.config.environment.workdir:
            self.make_workdir(self._request.task.config.agent.user)
        if self._entrypoint and not self._request.task.config.environment.healthcheck:
            self.appears(READY, ENTRYPOINT_WAIT_SEC)
        self.begin()
        if self._request.may_be_kept:
            self._first_processes = self.processes()[0]

    def commit(self, name: str, redact: Callable[[bytes], bytes]) -> None:
        volumes = (self._image.get("Config") or {}).get("Volumes") or ()
        volumes = [*volumes, *(mount["target"] for mount in self._main.get("volumes", ()))]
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
        names = {*self._request.task.config.environment.env, *self._variables}
        blanked = [f"{variable}=" for variable in sorted(names)]
        entrypoint = (self._image.get("Config") or {}).get("Entrypoint") or []
        settings = {
            "Env": blanked,
            "Entrypoint": entrypoint,
            "Cmd": ["/bin/sh"],
            "Labels": {RUN_LABEL: "", TRIAL_LABEL: ""},
        }
        with engine() as api:
            made = api.commit(self.container, KEPT_REPOSITORY, name, conf=settings)
        note_made("kept image", f"{KEPT_REPOSITORY}:{name}", self._request.job, made["Id"])

    def exec(self, command: str, *, env: Mapping[str, str] | None = None, **options: Any) -> Finished:
        return super().exec(command, env=self._networks.command_variables(self._variables, env or {}), **options)

    def reach(self, url: str) -> str:
        return self._networks.reach(url)

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        of_image = dict(entry.partition("=")[::2] for entry in (self._image.get("Config") or {}).get("Env") or ())
        settings = proxy_settings(of_image, self._variables, self._networks.command_variables(self._variables, env))
        hosts = self.exec(OwnScript("cat /etc/hosts"), user=ROOT, cwd="/").stdout.decode(errors="replace")
        names = [name for line in hosts.splitlines() for name in line.partition("#")[0].split()[1:]]
        own_names = [name for name in names if not name.startswith("ip6-")][:_MAX_OWN_NAMES]
        return self._networks.divert(endpoints, port, settings, own_names)

    def use_network(self, policy: NetworkPolicy) -> None:
        self._networks.use(policy)

    def service(self, name: str) -> Sandbox:
        if name == MAIN:
            return self
        if name not in self._sidecars.containers:
            raise InfrastructureError(Fault.SETUP, f"the task's compose file has no service {name!r}")
        if name not in self._services:
            self._services[name] = ServiceSandbox(name, self._sidecars.containers[name])
        return self._services[name]

    def destroy(self) -> None:
        with ExitStack() as steps:
            for part in filter(None, (self._lifeline, *self._services.values())):
                steps.callback(part.close)
            steps.callback(self._networks.remove)
            if self.container:
                steps.callback(remove_container, self.container)
            # First, as Podman keeps a container whose network another shares.
            self._networks.close_proxies()

    def _settings(self) -> dict[str, Any]:
        request, image, main = self._request, self._image["Id"], self._main
        environment = request.task.config.environment
        tools = request.tools(platform_of(self._image, request.run.id)) if request.tools else []
        mounts = [volume_mount(tool, f"{self.layout.tools}/{tool.name}", image, request.run.id) for tool in tools]
        host: dict[str, Any] = {
            **compose_main.host_settings(main),
            **self._networks.main_settings(),
            "AutoRemove": True,
            "LogConfig": {"Type": "none"},
            "Mounts": [*mounts, *map(compose_main.engine_mount, self._sidecars.mounts(main))],
        }
        cpus, memory = compose_main.limits_of(main)
        if cpus := environment.cpus or cpus:
            # The engine refuses an allowance above what it has, which no container could use anyway.
            host["NanoCpus"] = round(min(cpus, request.run.once(_CPUS, _engine_cpus)) * 1e9)
        if memory := (environment.memory_limit_mb or 0) * 2**20 or memory:
            host["Memory"] = host["MemorySwap"] = memory
        if environment.gpus:
            host["DeviceRequests"] = [{"Count": environment.gpus, "Capabilities": [["gpu"]]}]
        variables = {**self._variables, **self.layout.variables}
        return {
            **compose_main.container_settings(main),
            "Image": image,
            "Entrypoint": ["/bin/sh", "-c", KEEPER, str(math.ceil(request.lifetime_sec)), *self._entrypoint],
            "Cmd": [],
            "Env": [f"{name}={value}" for name, value in variables.items()],
            "Labels": self._networks.labels,
            "OpenStdin": True,
            "StdinOnce": True,
            "HostConfig": host,
        }

    @contextmanager
    def _explaining_gpus(self) -> Iterator[None]:
        """Another try would find no more of them."""
        try:
            yield
        except InfrastructureError as error:
            if not ((count := self._request.task.config.environment.gpus) and _ABOUT_GPUS.search(str(error))):
                raise
            problem = f"environment.gpus: the engine cannot give {count}; it needs them and their container toolkit"
            raise InfrastructureError(Fault.SETUP, f"{problem}\n{error}") from None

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
