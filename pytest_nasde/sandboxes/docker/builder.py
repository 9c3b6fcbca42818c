"""Builds, pulls and pushes go through the docker command, which has the user's logins."""

import os
import re
from functools import partial
from pathlib import Path

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import run_program
from pytest_nasde.sandboxes.base import SandboxRequest
from pytest_nasde.sandboxes.docker.company import build_variables
from pytest_nasde.sandboxes.docker.dockerfiles import with_folder_destinations
from pytest_nasde.sandboxes.docker.egress import proxy_image_name
from pytest_nasde.sandboxes.docker.engine import engine_problem, find_image, is_podman
from pytest_nasde.sandboxes.ledger import note_made

REPOSITORY = "pytest-nasde-task"

_NEEDS_BUILDKIT = re.compile(
    r"^\s*(#\s*syntax\s*=|RUN\s+--|(COPY|ADD)\s+.*--(chmod|link)|(RUN|COPY)\s+<<)", re.M | re.I
)
_NETWORK_TROUBLE = re.compile(r"toomanyrequests|TLS handshake timeout|connection reset|503 Service|502 Bad", re.I)
_OLD_BUILDER_WANTS_SLASH = "the destination must be a directory and end with a /"


def build_from(
    dockerfile: str, context: Path, tag: str, request: SandboxRequest, *options: str, ignore_rules: bytes | None = None
) -> None:
    with request.scratch() as scratch, build_variables(request, partial(_proxy_image, request)) as proxies:
        path = scratch / "Dockerfile"
        path.write_text(dockerfile, encoding="utf-8")
        if ignore_rules is not None:
            (scratch / "Dockerfile.dockerignore").write_bytes(ignore_rules)
        builder = os.environ.get("DOCKER_BUILDKIT") or _builder_for(dockerfile)
        # Docker keeps these arguments out of the image and of its cache's keys.
        options = (*(f"--build-arg={name}={value}" for name, value in proxies.items()), *options)
        arguments = ("build", "--force-rm", *options, "--tag", tag, "--file", str(path), str(context))
        try:
            run_docker("building the image", request, *arguments, builder=builder)
        except InfrastructureError as error:
            if _OLD_BUILDER_WANTS_SLASH not in str(error):
                raise
            path.write_text(with_folder_destinations(dockerfile), encoding="utf-8")
            run_docker("building the image", request, *arguments, builder=builder)
    note_made("image", tag, request.job, (find_image(tag) or {}).get("Id"))


def _proxy_image(request: SandboxRequest) -> str:
    if not find_image(name := proxy_image_name(request)):
        run_docker(f"pulling {name}", request, "pull", "--quiet", "--", name)
    return name


def _builder_for(dockerfile: str) -> str:
    """A value for DOCKER_BUILDKIT. An empty one leaves the choice to the docker command."""
    if is_podman():
        # Buildx would build in a container of its own, which neither sees Podman's images nor adds to them.
        return "0"
    # Engines before version 23 do not choose BuildKit by themselves.
    return "1" if _NEEDS_BUILDKIT.search(dockerfile) else ""


def run_docker(activity: str, request: SandboxRequest, *arguments: str, builder: str = "") -> None:
    timeout = request.task.config.environment.build_timeout_sec
    try:
        run_program(["docker", *arguments], fault=Fault.BUILD, timeout=timeout, env={"DOCKER_BUILDKIT": builder})
    except InfrastructureError as error:
        kind = (
            Fault.ENGINE if engine_problem() else Fault.DOWNLOAD if _NETWORK_TROUBLE.search(str(error)) else error.kind
        )
        raise InfrastructureError(kind, f"{activity} failed:\n{error}") from None
