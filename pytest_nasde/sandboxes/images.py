"""A task's image, built once per content hash."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import Any

from pytest_nasde.benchmark.documents import read_text
from pytest_nasde.benchmark.files import folder_digest, walk, write_folder
from pytest_nasde.benchmark.fingerprints import image_key
from pytest_nasde.benchmark.plugins import LEFTOVER
from pytest_nasde.benchmark.task_loading import without_generated_blocks
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import digest, machine_lock
from pytest_nasde.host.programs import run_program
from pytest_nasde.sandboxes.base import SandboxRequest
from pytest_nasde.sandboxes.compose import MAIN_IMAGE, Service
from pytest_nasde.sandboxes.engine import engine_problem, find_image
from pytest_nasde.sandboxes.ledger import note_made, note_used

REPOSITORY = "pytest-nasde-task"

_NEEDS_BUILDKIT = re.compile(
    r"^\s*(#\s*syntax\s*=|RUN\s+--|(COPY|ADD)\s+.*--(chmod|link)|(RUN|COPY)\s+<<)", re.M | re.I
)
_NETWORK_TROUBLE = re.compile(r"toomanyrequests|TLS handshake timeout|connection reset|503 Service|502 Bad", re.I)

INSTALL_GIT = """
command -v git >/dev/null && exit
tools='git curl wget ca-certificates'
if command -v apt-get >/dev/null; then
  apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y $tools && rm -rf /var/lib/apt/lists/*
elif command -v apk >/dev/null; then
  apk add --no-cache $tools
fi || echo 'git could not be installed; going on without it'
"""

_TRUST_REPOSITORY = "! command -v git >/dev/null || git config --system --add safe.directory '*'"

# A hand-written Dockerfile may have cloned the whole history, or left .git out.
_ONE_COMMIT = f"""
set -e
[ "$PWD" != / ] || exit 0
if ! command -v git >/dev/null; then find . -name .git -prune -exec rm -rf {{}} +; exit; fi
{_TRUST_REPOSITORY}
cd "$(git rev-parse --show-toplevel 2>/dev/null || pwd)"
git ls-files -z --recurse-submodules >/.tracked 2>/dev/null || true
find . -path ./.git -prune -o -name .git -prune -exec rm -rf {{}} +
[ "$(git log --all --format=%ae 2>/dev/null)" != nasde@localhost ] || exec rm /.tracked
rm -rf .git
git init -q . && git symbolic-ref HEAD refs/heads/main
git config user.name nasde && git config user.email nasde@localhost
git add -A
git update-index -z --add --remove --stdin </.tracked || true
rm /.tracked
git -c gc.auto=0 commit -q --no-verify --allow-empty -m 'Initial commit'
chown -R "$(stat -c %u:%g .)" .git
"""


def task_image(request: SandboxRequest, main: Service | None = None) -> dict[str, Any]:
    """What the engine knows about the task's image, which is pulled or built first if need be."""
    if main and ("build" in main or main.get("image", MAIN_IMAGE) != MAIN_IMAGE):
        name, image = service_image(main, request)
    elif prebuilt := request.task.config.environment.docker_image:
        name, image = prebuilt, pulled_image(prebuilt, request)
    else:
        name = f"{REPOSITORY}:{image_key(request.task, request.source, request.run)}"
        image = provided_image(name, request, "building the image", lambda: _build(name, request))
    if not request.plugins:
        return image
    tag = f"{REPOSITORY}:{digest(image['Id'], [plugin.key for plugin in request.plugins])}"
    return provided_image(tag, request, "building the plugins", lambda: _add_plugins(name, image, tag, request))


def pulled_image(name: str, request: SandboxRequest) -> dict[str, Any]:
    return provided_image(name, request, "pulling the image", lambda: _pulled(name, request))


def service_image(service: Service, request: SandboxRequest) -> tuple[str, dict[str, Any]]:
    """The name of a compose service's image, and what the engine knows about it."""
    if not (build := service.get("build")):
        return service["image"], pulled_image(service["image"], request)
    context = Path(build["context"])
    dockerfile = build.get("dockerfile_inline") or read_text(context / build["dockerfile"])
    options = [f"--build-arg={name}={value}" for name, value in build.get("args", {}).items() if value is not None]
    options += [f"--target={build['target']}"] if "target" in build else []
    content = request.run.once(f"context {context}", lambda: folder_digest(context, walk(context)))
    tag = f"{REPOSITORY}:{digest(content, dockerfile, options)}"
    return tag, provided_image(
        tag, request, "building a service's image", lambda: build_from(dockerfile, context, tag, request, *options)
    )


def provided_image(name: str, request: SandboxRequest, activity: str, make: Callable[[], object]) -> dict[str, Any]:
    def provide() -> None:
        with machine_lock("image", name):
            if not find_image(name):
                make()

    if not (image := find_image(name)):
        request.report(activity)
        request.run.once(f"image {name}", provide)
        # Someone else may have removed it since this run made it.
        provide()
        if not (image := find_image(name)):
            raise InfrastructureError(Fault.BUILD, f"the image {name} was made, but the engine does not have it")
    for tag in (name, f"{name}-as-written"):
        note_used(tag, request.job)
    return image


def _add_plugins(base: str, image: dict[str, Any], tag: str, request: SandboxRequest) -> None:
    """A layer of its own, so that an arm without the plugin runs in an image that never held it."""
    with tempfile.TemporaryDirectory(prefix=f"nasde-{request.run.id}-") as scratch:
        lines = [f"FROM {base}", "USER 0"]
        for number, plugin in enumerate(request.plugins):
            write_folder(plugin.files, Path(scratch, str(number)))
            data = quote(f"{plugin.root}-data")
            lines += [f"COPY {json.dumps([str(number), plugin.root])}", run_line(f"mkdir -p {data}")]
            lines += [run_line(plugin.build_script), run_line(f"chmod -R a+rwX {data}")]
        lines.append(f"USER {(image.get('Config') or {}).get('User') or 0}")
        build_from("\n".join(lines), Path(scratch), tag, request)


def _pulled(name: str, request: SandboxRequest) -> dict[str, Any]:
    if not find_image(name):
        run_docker(f"pulling {name}", request, "pull", "--quiet", name)
    return find_image(name) or {}


def _build(tag: str, request: SandboxRequest) -> None:
    task, source = request.task, request.source
    with tempfile.TemporaryDirectory(prefix=f"nasde-{request.run.id}-") as scratch:
        context = Path(scratch, "context")
        (context / "source").mkdir(parents=True)
        if task.dockerfile is None:
            if source:
                source.write_to(context / "source")
            build_from(_generated_dockerfile(request), context, tag, request)
        elif source is None:
            own_context = _without_leftovers(task.dockerfile.parent, Path(scratch))
            build_from(without_generated_blocks(read_text(task.dockerfile)), own_context, tag, request)
        else:
            written = f"{tag}-as-written"
            if source.is_remote:
                own_context = _without_leftovers(task.dockerfile.parent, Path(scratch))
            else:
                own_context = Path(scratch, "source")
                source.write_to(own_context)
            # Such a Dockerfile clones for itself, and the layer cache would keep a commit that the branch has left.
            options = ["--no-cache"] if source.is_remote else []
            build_from(without_generated_blocks(read_text(task.dockerfile)), own_context, written, request, *options)
            build_from(_one_commit_dockerfile(written, request), context, tag, request)


def _without_leftovers(context: Path, scratch: Path) -> Path:
    """nasde-toolkit leaves a copy of the task's plugin here, which `COPY .` would bring to every arm."""
    if not (context / LEFTOVER).exists():
        return context
    return shutil.copytree(context, scratch / "environment", symlinks=True, ignore=shutil.ignore_patterns(LEFTOVER))


def _generated_dockerfile(request: SandboxRequest) -> str:
    task = request.task
    image_user = _pulled(task.base_image, request).get("Config", {}).get("User")
    lines = [f"FROM {task.base_image}", "USER 0", run_line(INSTALL_GIT), run_line(_TRUST_REPOSITORY)]
    lines += [f"WORKDIR {json.dumps(task.config.environment.workdir or '/app', ensure_ascii=False)}", "COPY source/ ./"]
    lines += map(run_line, task.build_commands)
    if owner := task.config.agent.user or image_user:
        lines.append(f"RUN {json.dumps(['chown', '-R', owner, '.'])}")
    return "\n".join([*lines, f"USER {image_user or 0}"])


def _one_commit_dockerfile(base: str, request: SandboxRequest) -> str:
    settings = (find_image(base) or {})["Config"]
    workdir = request.task.config.environment.workdir or settings.get("WorkingDir") or "/app"
    lines = [f"FROM {base}", "USER 0", f"WORKDIR {json.dumps(workdir, ensure_ascii=False)}", run_line(_ONE_COMMIT)]
    return "\n".join([*lines, f"USER {settings.get('User') or 0}"])


def run_line(script: str) -> str:
    return f"RUN {json.dumps(['/bin/sh', '-c', script], ensure_ascii=False)}"


def build_from(dockerfile: str, context: Path, tag: str, request: SandboxRequest, *options: str) -> None:
    with tempfile.TemporaryDirectory(prefix=f"nasde-{request.run.id}-") as scratch:
        path = Path(scratch, "Dockerfile")
        path.write_text(dockerfile, encoding="utf-8")
        own_rules = request.task.environment_folder / "Dockerfile.dockerignore"
        if own_rules.is_file():
            Path(scratch, own_rules.name).write_bytes(own_rules.read_bytes())
        # Engines before version 23 do not choose BuildKit by themselves.
        builder = os.environ.get("DOCKER_BUILDKIT", "1" if _NEEDS_BUILDKIT.search(dockerfile) else "")
        arguments = ("build", "--force-rm", *options, "--tag", tag, "--file", str(path), str(context))
        run_docker("building the image", request, *arguments, builder=builder)
    note_made("image", tag, request.job, (find_image(tag) or {}).get("Id"))


def run_docker(activity: str, request: SandboxRequest, *arguments: str, builder: str = "") -> None:
    timeout = request.task.config.environment.build_timeout_sec
    try:
        run_program(["docker", *arguments], fault=Fault.BUILD, timeout=timeout, env={"DOCKER_BUILDKIT": builder})
    except InfrastructureError as error:
        kind = (
            Fault.ENGINE if engine_problem() else Fault.DOWNLOAD if _NETWORK_TROUBLE.search(str(error)) else error.kind
        )
        raise InfrastructureError(kind, f"{activity} failed:\n{error}") from None
