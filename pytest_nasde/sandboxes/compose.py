"""A task's compose file, as `docker compose config` reads it, and the parts of it that we refuse."""

import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_nasde.benchmark.documents import read_text, shown
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.programs import last_lines
from pytest_nasde.sandboxes.compose_variables import HOST_LOGS, compose_variables
from pytest_nasde.sandboxes.compose_variables import MAIN_IMAGE as MAIN_IMAGE
from pytest_nasde.sandboxes.policies import is_restricted

MAIN = "main"

Service = dict[str, Any]

HOST_SETTINGS = {
    "cap_add": "CapAdd",
    "cap_drop": "CapDrop",
    "group_add": "GroupAdd",
    "sysctls": "Sysctls",
}

_MAIN_KEYS = {
    *HOST_SETTINGS,
    *("build", "command", "container_name", "cpus", "depends_on", "deploy", "entrypoint", "environment", "expose"),
    *("extra_hosts", "healthcheck", "hostname", "image", "init", "labels", "links", "logging", "mem_limit"),
    *("networks", "ports", "pull_policy", "restart", "shm_size", "stdin_open", "stop_grace_period", "stop_signal"),
    *("tmpfs", "tty", "ulimits", "user", "volumes", "working_dir"),
}
_SIDECAR_KEYS = {*_MAIN_KEYS, "domainname", "mem_reservation", "memswap_limit", "network_mode", "pids_limit"}
_SIDECAR_KEYS |= {"read_only", "cpu_shares"}
_WAYS_OUT = {"ALL", "NET_ADMIN", "NET_RAW", "SYS_ADMIN", "SYS_MODULE"}


@dataclass(frozen=True)
class Compose:
    services: dict[str, Service] = field(default_factory=lambda: {MAIN: {"networks": {"default": None}}}, repr=False)
    networks: dict[str, dict[str, Any]] = field(default_factory=lambda: {"default": {}})

    @property
    def main(self) -> Service:
        return self.services[MAIN]

    @property
    def sidecars(self) -> dict[str, Service]:
        return {name: service for name, service in self.services.items() if name != MAIN}

    def aliases(self, name: str, network: str) -> list[str]:
        """A fixed container name would collide between trials, so it lives on as one of these."""
        service = self.services[name]
        links = (link.partition(":") for other in self.services.values() for link in other.get("links", ()))
        names = [name, service.get("container_name"), service.get("hostname")]
        names += (service["networks"][network] or {}).get("aliases", ())
        return list(dict.fromkeys(filter(None, [*names, *(alias for linked, _, alias in links if linked == name)])))

    def names_on(self, network: str) -> list[str]:
        members = (name for name, service in self.services.items() if network in service.get("networks", ()))
        return [alias for name in members for alias in self.aliases(name, network)]

    @property
    def host_names(self) -> list[str]:
        return sorted({name for network in self.networks for name in self.names_on(network)})


def read_compose(task: Task) -> Compose:
    """Without a compose file, `main` alone."""
    if (path := task.compose_file) is None:
        return Compose()
    folder = path.parent.resolve()
    document = _parsed(task, folder / path.name)
    compose = Compose(document["services"], document.get("networks") or {})
    main = compose.main
    main["volumes"] = [mount for mount in main.get("volumes", ()) if not mount.get("source", "").startswith(HOST_LOGS)]
    if main.get("build") == {"context": str(folder), "dockerfile": "Dockerfile"}:
        del main["build"]
        main["image"] = MAIN_IMAGE
    refused = list(_shared_refusals(document))
    for name, service in compose.services.items():
        refused += (f"services.{name}.{part}" for part in _service_refusals(name, service, folder, task))
    if "env_file" in read_text(path):
        refused += _env_file_refusals(_parsed(task, folder / path.name, "--no-env-resolution"), folder)
    if refused:
        raise ConfigError(*(f"{shown(path)}: {part}" for part in refused))
    return compose


def _parsed(task: Task, path: Path, *options: str) -> dict[str, Any]:
    files = [f"--project-directory={path.parent}", "--project-name=task", "--file=-", f"--file={path}"]
    done = subprocess.run(
        ["docker", "compose", *files, "config", "--format=json", *options],
        input=json.dumps({"services": {MAIN: {"image": MAIN_IMAGE}}}).encode(),
        env=compose_variables(task).values,
        capture_output=True,
    )
    if done.returncode and subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        raise ConfigError(f"{shown(path)}: needs `docker compose`; install Docker's compose plug-in")
    if done.returncode:
        raise ConfigError(f"{shown(path)}: {last_lines(done.stderr, 5)}")
    if unset := sorted(set(re.findall(r'(\w+)\\?" variable is not set', done.stderr.decode(errors="replace")))):
        fix = "export it, or give it a default; if main names it, pass it in through environment.env in task.toml"
        raise ConfigError(*(f"{shown(path)}: ${{{name}}} is not set; {fix}" for name in unset))
    return dict(json.loads(done.stdout.replace(b"$$", b"$")))


def _env_file_refusals(unresolved: dict[str, Any], folder: Path) -> Iterator[str]:
    """One such as the benchmark's own `.env` would bring the user's keys in, unredacted."""
    for name, service in unresolved["services"].items():
        for entry in service.get("env_file", ()):
            path = entry if isinstance(entry, str) else entry["path"]
            if not (folder / path).resolve().is_relative_to(folder):
                yield f"services.{name}.env_file: {path} is outside environment/; move it there"


def _shared_refusals(document: dict[str, Any]) -> Iterator[str]:
    for kind, driver in (("networks", "bridge"), ("volumes", "local")):
        for name, settings in (document.get(kind) or {}).items():
            for key, value in settings.items():
                if value and key not in {"name", "labels", "internal", "attachable"} and value != driver:
                    yield f"{kind}.{name}.{key}: cannot be honoured, as each trial has {kind} of its own; remove it"


def _service_refusals(name: str, service: Service, folder: Path, task: Task) -> Iterator[str]:
    build, deploy = service.get("build") or {}, service.get("deploy") or {}
    resources = deploy.get("resources") or {}
    unknown = [key for key in service if key not in (_MAIN_KEYS if name == MAIN else _SIDECAR_KEYS) and service[key]]
    unknown += (
        f"build.{key}" for key in build.keys() - {"context", "dockerfile", "dockerfile_inline", "args", "target"}
    )
    unknown += (f"deploy.{key}" for key, value in deploy.items() if value and key != "resources" and value != 1)
    if name == MAIN and (resources.get("reservations") or {}).get("devices"):
        yield "deploy.resources.reservations.devices: cannot be honoured; set environment.gpus in task.toml"
    for network, settings in service.get("networks", {}).items():
        unknown += (f"networks.{network}.{key}" for key in settings or () if key != "aliases")
    yield from (f"{key}: cannot be honoured; remove it" for key in unknown if not key.startswith("x-"))

    if not re.fullmatch("none|service:.*", service.get("network_mode", "none")):
        yield "network_mode: would leave the trial's own network; remove it, or use service:NAME"
    if is_restricted(task) and _WAYS_OUT & {cap.upper().removeprefix("CAP_") for cap in service.get("cap_add", ())}:
        yield "cap_add: would let the service get around the task's network_mode; remove one of them"
    if name == MAIN and task.has_source and (build or service["image"] != MAIN_IMAGE):
        yield "build or image: nasde.source gives the image already; remove one of them"
    paths = [("build.context", build["context"])] if build else []
    paths += [("build.dockerfile", str(Path(build["context"], build["dockerfile"])))] if "dockerfile" in build else []
    for mount in service.get("volumes", ()):
        if mount["type"] == "bind":
            paths.append(("volumes", mount["source"]))
        elif mount["type"] not in {"volume", "tmpfs"} or (mount.get("volume") or {}).get("subpath"):
            yield f"volumes: the kind of mount at {mount['target']} cannot be honoured; use a plain volume"
    for key, path in paths:
        if not (folder / path).resolve().is_relative_to(folder) or "://" in path:
            yield f"{key}: {path} is outside environment/; move it there, or use a named volume"
