"""What `--nasde-sandbox=kubernetes` chooses: it checks the cluster, pushes the task's image and starts a pod."""

import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from shlex import quote
from typing import Any

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.equipment.plugins import Plugin
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.host.cache import digest, machine_lock
from pytest_nasde.host.programs import program_env
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.sandboxes.base import Layout, Sandbox, SandboxRequest, Tool, network_modes
from pytest_nasde.sandboxes.docker.base_images import changed_during_run, content_hash, pulled_image
from pytest_nasde.sandboxes.docker.builder import REPOSITORY, build_from, run_docker
from pytest_nasde.sandboxes.docker.egress import proxy_image_name
from pytest_nasde.sandboxes.docker.engine import ENGINE_USED, engine, engine_problem, find_image
from pytest_nasde.sandboxes.docker.sandbox import Docker
from pytest_nasde.sandboxes.docker.volumes import platform_of
from pytest_nasde.sandboxes.images import provided_image, sandbox_bases, task_image
from pytest_nasde.sandboxes.kubernetes.cluster import Cluster, Refused, find_cluster
from pytest_nasde.sandboxes.kubernetes.manifest import CONTAINER, pod_manifest
from pytest_nasde.sandboxes.kubernetes.sandbox import PodSandbox

_CLUSTER = Key[Cluster]("kubeconfig")
_REFUSAL = Key[str | None]("admission")
_PUSHED = Key[None]("pushed")


class Kubernetes:
    name = "kubernetes"
    uses_gateway = True
    base_images = staticmethod(sandbox_bases)

    def __init__(self, project: Project, run: RunState) -> None:
        """The cluster is looked up once, so that switching contexts mid-run moves no trial."""
        self._run, self._where = run, shown(project.root / "nasde.toml")
        try:
            self._cluster = Cluster(*run.once(_CLUSTER.of(project.root), lambda: self._usable_cluster(project)))
        except InfrastructureError as error:
            raise ConfigError(f"{self._where}: kubernetes: {error}") from None
        self._registry = project.config.kubernetes.registry or ""

    def problems(self, task: Task, *, trusted: bool, plugins: Sequence[Plugin] = ()) -> list[str]:
        problems = [*Docker().problems(task, trusted=trusted), *unsupported(task)]
        manifest = pod_manifest(
            task,
            name="nasde-dry-run",
            run_id=self._run.id,
            image="none",
            arch="amd64",
            lifetime_sec=1,
            variables={},
            proxy_image=None if trusted else "none",
        )

        def refusal() -> str | None:
            try:
                self._cluster.create_pod(manifest, dry_run=True)
            except Refused as error:
                if not (error.retryable or error.is_over_quota):
                    return str(error)
            return None

        # If the cluster has just gone away, the trial's own retries deal with it.
        with suppress(InfrastructureError):
            if said := self._run.once(_REFUSAL.of(digest(self._cluster, manifest["spec"])), refusal):
                problems.append(f"{self._where}: kubernetes: in the namespace {self._cluster.namespace}, {said}")
        return problems

    def start(self, request: SandboxRequest) -> Sandbox:
        name, image = published_image(request, self._registry)
        proxy_name = _published_proxy(request, self._registry, image["Architecture"]) if request.reaches_host else None
        sandbox = PodSandbox(request, self._cluster, image)
        with sandbox.launching():
            sandbox.launch(name, proxy_name)
        return sandbox

    def attach(self, sandbox: Sandbox, script: str, *, user: str | None, terminal: bool) -> int:
        assert isinstance(sandbox, PodSandbox)
        if not shutil.which("kubectl"):
            raise ConfigError("kubectl is not on PATH; install it, or open the task with --sandbox docker")
        cluster, user, outer = self._cluster, user or sandbox.layout.user, f"{sandbox.layout.private}/attach.sh"
        sandbox.upload([File(outer, f"{sandbox.exports_for(user)}. {quote(script)}\n".encode())])
        place = [f"--context={cluster.context}", f"--namespace={cluster.namespace}", f"--container={CONTAINER}"]
        command = ["kubectl", "exec", "-it" if terminal else "-i", *place, sandbox.pod.name, "--"]
        env = program_env({"KUBECONFIG": cluster.kubeconfig})
        return subprocess.call([*command, *sandbox.command_as(user, ["/bin/sh", outer])], env=env)

    def _usable_cluster(self, project: Project) -> Cluster:
        settings = project.config.kubernetes
        if not settings.registry:
            raise ConfigError(
                f"{self._where}: kubernetes.registry: is missing; name an image repository that this machine can "
                'push to and the nodes can pull from, such as "registry.example.com/team/nasde"'
            )
        if no_engine := engine_problem():
            raise ConfigError(f"{no_engine}; the kubernetes sandbox builds its images with Docker")
        cluster = find_cluster(settings, project.environ)
        if missing := cluster.missing_rights():
            raise ConfigError(
                f"{self._where}: kubernetes: in the namespace {cluster.namespace}, the context {cluster.context} "
                f"may not {', '.join(missing)}; grant that, or set kubernetes.namespace"
            )
        return cluster


def unsupported(task: Task) -> list[str]:
    """A NetworkPolicy is silently ignored by some clusters, so a restriction is refused instead of hoped for."""
    environment = task.config.environment
    used = [f"network_mode: {mode}" for mode in sorted(network_modes(task) - {"public"})]
    used += ["environment/docker-compose.yaml: a compose file"] if task.compose_file else []
    problems = [f"{task.where}: {what} is not supported on kubernetes; use --nasde-sandbox=docker" for what in used]
    if environment.gpus and environment.gpu_types and not task.project.config.kubernetes.gpu_type_label:
        problems.append(
            f"{task.where}: environment.gpu_types: set kubernetes.gpu_type_label in nasde.toml "
            "to the node label that holds these names"
        )
    return problems


def published_image(request: SandboxRequest, repository: str) -> tuple[str, dict[str, Any]]:
    """The task's image with the agent's CLI, where nodes can pull it: its name, and what the engine knows about it."""
    request.run.put(ENGINE_USED, True)
    image = task_image(request)
    if tools := request.tools(platform_of(image, request.run.id)) if request.tools else []:
        base = image["Id"]
        tag = f"{REPOSITORY}:{digest(base, [(tool.name, tool.folder.name) for tool in tools])}"
        named = [own for own in (*image["RepoTags"], *image["RepoDigests"]) if not own.startswith(f"{repository}:")]
        if not (named or find_image(tag)):
            raise changed_during_run(request.task.config.environment.docker_image or base)
        bases = dict.fromkeys(named[:1], content_hash(image))
        image = provided_image(
            tag, bases, request, "adding the agent", lambda: _add_tools(named[0], tools, tag, request)
        )
    return _published(image, repository, request), image


def _published_proxy(request: SandboxRequest, repository: str, arch: str) -> str:
    name = proxy_image_name(request)
    image = pulled_image(name, request)
    # The engine keeps one architecture of an image, so a node that needs another pulls it from its source.
    return _published(image, repository, request) if image["Architecture"] == arch else name


def _published(image: dict[str, Any], repository: str, request: SandboxRequest) -> str:
    # Named after its content, so a node that has the name has the image.
    version = digest(image["Id"])
    request.report("pushing the image")
    request.run.once(_PUSHED.of(repository, version), lambda: _push(image["Id"], repository, version, request))
    return f"{repository}:{version}"


def _add_tools(base: str, tools: Sequence[Tool], tag: str, request: SandboxRequest) -> None:
    """The layer is the same in every task's image, so the registry stores it once."""

    def uniform(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=1, mode=mode, deep=False)

    home = PurePosixPath(Layout.tools.lstrip("/"))
    with request.scratch() as scratch:
        with tarfile.open(scratch / "tools.tar", "w") as archive:
            for folder in (home.parent, home):
                archive.add(scratch, str(folder), recursive=False, filter=uniform)
            for tool in tools:
                archive.add(tool.folder.resolve(), str(home / tool.name), filter=uniform)
        build_from(f"FROM {base}\nADD tools.tar /\n", scratch, tag, request)


def _push(image_id: str, repository: str, version: str, request: SandboxRequest) -> None:
    name = f"{repository}:{version}"
    with machine_lock("push", name), engine() as api:
        api.tag(image_id, repository, version)
        try:
            run_docker(f"pushing to kubernetes.registry, {repository},", request, "push", "--quiet", name)
        finally:
            # A second name would keep the image from `nasde clean`.
            api.remove_image(name, noprune=True)
