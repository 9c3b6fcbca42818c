"""One trial's compose project: its volumes and sidecars. Compose creates the containers, and we start them."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from pytest_nasde.benchmark.files import File, read_file, read_folder
from pytest_nasde.benchmark.fingerprints import as_hashed
from pytest_nasde.benchmark.sources.outputs import without_outputs
from pytest_nasde.benchmark.task_file import MAIN
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import last_lines, run_program
from pytest_nasde.sandboxes.archives import folder_size, pack
from pytest_nasde.sandboxes.base import SandboxRequest
from pytest_nasde.sandboxes.docker.compose.project import Compose, Service, has_own_image
from pytest_nasde.sandboxes.docker.engine import engine, engine_problem, idle_container
from pytest_nasde.sandboxes.docker.networks import Networks
from pytest_nasde.sandboxes.images import service_image

_DROPPED = {"build", "container_name", "depends_on", "links", "logging", "ports", "pull_policy"}
_MAX_KEPT_BYTES = 5_000_000
_SERVICE_LABEL = "com.docker.compose.service"


class Sidecars:
    def __init__(self, request: SandboxRequest, compose: Compose, networks: Networks, main_image: str) -> None:
        self.containers: dict[str, str] = {}
        self._request, self._compose, self._networks, self._main_image = request, compose, networks, main_image
        self._volumes: dict[str, str] = {}
        mounts = (mount for service in compose.services.values() for mount in service.get("volumes", ()))
        self._bound = {own["source"]: _bound(Path(own["source"]), request) for own in mounts if own["type"] == "bind"}
        self._images = {
            name: service_image(service, request)["Id"]
            for name, service in compose.sidecars.items()
            if has_own_image(service)
        }

    def mounts(self, service: Service) -> list[dict[str, Any]]:
        """A folder of the task becomes a volume with a copy of it, so that no trial can change another's."""
        mounts = []
        for mount in service.get("volumes", ()):
            if mount["type"] == "bind" and not isinstance(self._bound[mount["source"]], File):
                copy = {"type": "volume", "source": self._volume(mount["source"]), "volume": {"nocopy": True}}
                mounts.append({"target": mount["target"], "read_only": mount.get("read_only", False), **copy})
            elif mount["type"] != "bind":
                mounts.append(mount | {"source": self._volume(mount["source"])} if mount.get("source") else mount)
        return mounts

    def create(self, main: str) -> None:
        self.containers[MAIN] = main
        if self._compose.sidecars:
            self._create_sidecars()
        for name, service in self._compose.services.items():
            binds = [(self._bound.get(own.get("source", "")), own["target"]) for own in service.get("volumes", ())]
            _put(self.containers[name], [replace(one, path=target) for one, target in binds if isinstance(one, File)])

    def start(self) -> None:
        """Starts every service, `main` too, once what it depends on is ready. Ends when all are."""
        needs = {
            name: {other: need for other, need in service.get("depends_on", {}).items() if other in self.containers}
            for name, service in self._compose.services.items()
        }
        deadline = time.monotonic() + self._request.task.config.environment.build_timeout_sec
        for name in TopologicalSorter(needs).static_order():
            for other, need in needs[name].items():
                if need["condition"] != "service_started":
                    self._wait(other, deadline, to_end=need["condition"] == "service_completed_successfully")
            with engine() as api:
                api.start(self.containers[name])
        if self._request.task.compose_file:
            for name in needs:
                self._wait(name, deadline, to_end=False)

    def _wait(self, name: str, deadline: float, *, to_end: bool) -> None:
        while True:
            with engine() as api:
                state = api.inspect_container(self.containers[name])["State"]
            health = state.get("Health") or {}
            if not state["Running"]:
                if not state["ExitCode"]:
                    return
                problem = f"exited with code {state['ExitCode']}"
            elif not (to_end or state["Restarting"]) and health.get("Status", "healthy") == "healthy":
                return
            elif health.get("Status") == "unhealthy" and not (to_end or state["Restarting"]):
                problem = f"is unhealthy: {health['Log'][-1]['Output'].strip()}"
            elif time.monotonic() > deadline:
                problem = "was not ready within environment.build_timeout_sec"
            else:
                time.sleep(0.1)
                continue
            with engine() as api:
                said = "" if name == MAIN else last_lines(api.logs(self.containers[name], tail=10))
            raise InfrastructureError(Fault.SETUP, f"the service {name} {problem}\n{said}".strip())

    def _create_sidecars(self) -> None:
        project = self._networks.project
        document = {
            "services": {name: self._rewritten(name, service) for name, service in self._compose.sidecars.items()},
            "networks": {key: {"external": True, "name": name} for key, name in self._networks.names.items()},
            "volumes": {name: {"external": True} for name in self._volumes.values()},
        }
        command = ["docker", "compose", f"--project-name={project}", "--env-file=/dev/null", "--file=-", "create"]
        try:
            run_program(command, fault=Fault.SETUP, stdin=json.dumps(document).replace("$", "$$").encode(), timeout=300)
        except InfrastructureError as error:
            kind = Fault.ENGINE if engine_problem() else error.kind
            raise InfrastructureError(kind, f"creating the sidecars failed:\n{error}") from None
        with engine() as api:
            made = api.containers(all=True, filters={"label": f"com.docker.compose.project={project}"})
        self.containers |= {container["Labels"][_SERVICE_LABEL]: container["Id"] for container in made}

    def _rewritten(self, name: str, service: Service) -> Service:
        own = {key: value for key, value in service.items() if key not in _DROPPED and value is not None}
        variables = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        own |= {
            "image": self._images.get(name, self._main_image),
            "labels": {**service.get("labels", {}), **self._networks.labels},
            "volumes": self.mounts(service),
            "environment": self._networks.lasting_variables(name, variables),
            "logging": {"driver": "json-file", "options": {"max-size": "1m"}},
            # Anything stronger would bring it back when the engine restarts.
            "restart": "no" if service.get("restart", "no") == "no" else "on-failure",
        }
        if service.get("network_mode") == f"service:{MAIN}":
            own["network_mode"] = f"container:{self.containers[MAIN]}"
        if "networks" in service:
            own["networks"] = {key: {"aliases": self._compose.aliases(name, key)} for key in service["networks"]}
        if self._networks.is_restricted:
            own["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
            own |= {"dns": self._networks.resolvers(name)} if "networks" in service else {}
        return own

    def _volume(self, source: str) -> str:
        if source not in self._volumes:
            name = self._volumes[source] = f"{self._networks.project}-{len(self._volumes)}"
            with engine() as api:
                api.create_volume(name, labels=self._networks.labels)
            if isinstance(files := self._bound.get(source), list) and files:
                mount = {"Type": "volume", "Source": name, "Target": "/nasde-copy"}
                with idle_container(self._main_image, self._request.run.id, [mount]) as container:
                    _put(container, [file.under("/nasde-copy") for file in files])
        return self._volumes[source]


def _bound(source: Path, request: SandboxRequest) -> File | list[File]:
    """The file, or the folder's files, as they were when the run hashed them."""

    def read() -> File | list[File]:
        if source.is_file():
            return read_file(source.resolve(), "")
        files = read_folder(source) if source.is_dir() else []
        return files if request.task.context else without_outputs(files)

    size = 0
    with suppress(OSError):
        size = folder_size(source) if source.is_dir() else source.stat().st_size
    return as_hashed(request.task, request.run, f"bound {source}", read, keep=size <= _MAX_KEPT_BYTES)


def _put(container: str, files: list[File]) -> None:
    if files:
        with engine() as api:
            api.put_archive(container, "/", pack(files))
