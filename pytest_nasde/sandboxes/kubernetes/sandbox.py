"""A sandbox in a pod."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.sandboxes.base import KILLED, ROOT, Finished, Layout, OwnScript, SandboxRequest, administer
from pytest_nasde.sandboxes.docker.sandbox import ENTRYPOINT_WAIT_SEC, KEEPER, READY
from pytest_nasde.sandboxes.kubernetes.cluster import Cluster, note_used
from pytest_nasde.sandboxes.kubernetes.manifest import first_input, pod_manifest
from pytest_nasde.sandboxes.kubernetes.pod import Pod
from pytest_nasde.sandboxes.kubernetes.streams import Stream
from pytest_nasde.sandboxes.posix import ShellSandbox
from pytest_nasde.sandboxes.proxy.addresses import loopback_address, proxy_settings, proxy_variables, route_of
from pytest_nasde.sandboxes.proxy.loopback import LoopbackProxy
from pytest_nasde.sandboxes.shell import Channel, exports

_BEGUN = "/dev/shm/.keeper-begun"
SURVEY = """
cat /etc/passwd; printf '\\0'; cat /etc/group; printf '\\0'
if setpriv --help 2>&1 | grep -q -e --reuid; then echo setpriv
elif chroot --help 2>&1 | grep -q -e --userspec; then echo chroot
elif command -v su >/dev/null; then echo su; fi
"""


@dataclass(frozen=True)
class Accounts:
    """Steps down from root to an account, as `docker exec --user` would."""

    users: list[list[str]]
    groups: list[list[str]]
    tool: str

    @classmethod
    def parse(cls, survey: bytes) -> Self:
        users, groups, tool = survey.decode(errors="replace").split("\0")
        return cls(_rows(users, 7), _rows(groups, 4), tool.strip())

    def home(self, user: str) -> str:
        return self._entry(user)[5]

    def command(self, user: str, argv: Sequence[str]) -> list[str]:
        """`user` is a name or a number, with an optional `:group`."""
        name, _, uid, gid, *_ = self._entry(user)
        memberships = [row[2] for row in self.groups if name and name in row[3].split(",")]
        if group := user.partition(":")[2]:
            chosen = next((row[2] for row in self.groups if row[0] == group), group)
            if not chosen.isdigit():
                raise InfrastructureError(Fault.SETUP, f"the image has no group {group!r}")
            name, gid, memberships = name if chosen == gid else "", chosen, []
        groups = ",".join(dict.fromkeys([gid, *memberships]))
        if uid == gid == "0":
            return list(argv)
        if self.tool == "setpriv":
            return ["setpriv", f"--reuid={uid}", f"--regid={gid}", f"--groups={groups}", *argv]
        if self.tool == "chroot":
            return ["chroot", f"--userspec=+{uid}:+{gid}", f"--groups={groups}", "/", *argv]
        if self.tool == "su" and name:
            return ["su", "-m", "-s", "/bin/sh", name, "-c", f"exec {shlex.join(argv)}"]
        raise InfrastructureError(Fault.SETUP, f"to run as {user!r} in a pod, the image needs setpriv; add util-linux")

    def _entry(self, user: str) -> list[str]:
        account = user.partition(":")[0]
        if found := next((row for row in self.users if account in {row[0], row[2]}), None):
            return found
        if not account.isdigit():
            raise InfrastructureError(Fault.SETUP, f"the image has no account {account!r}")
        return ["", "", account, "0", "", "/", ""]


def _rows(table: str, width: int) -> list[list[str]]:
    return [row for line in table.splitlines() if len(row := line.split(":")) == width]


class PodSandbox(ShellSandbox):
    def __init__(self, request: SandboxRequest, cluster: Cluster, image: dict[str, Any]) -> None:
        self._settings = image.get("Config") or {}
        workdir = request.task.config.environment.workdir or self._settings.get("WorkingDir") or "/"
        layout = Layout(workdir, user=self._settings.get("User") or ROOT)
        super().__init__(layout, digest("pod", image["Id"], workdir))
        self.pod = Pod(cluster)
        self._request = request
        self._arch = image["Architecture"]
        self._variables = {**request.task.variables("environment").values, **layout.variables}
        self._accounts = Accounts([], [], "")
        self._tunnel: Stream | None = None
        self._proxy: LoopbackProxy | None = None

    def launch(self, image_name: str, proxy_image: str | None) -> None:
        request, task = self._request, self._request.task
        manifest = pod_manifest(
            task,
            name=self.pod.name,
            run_id=request.run.id,
            image=image_name,
            arch=self._arch,
            lifetime_sec=request.lifetime_sec,
            variables=self.layout.variables,
            proxy_image=proxy_image,
        )
        note_used(self.pod.cluster, request.run)
        queue_sec, pull_sec = (
            task.project.config.kubernetes.queue_timeout_sec,
            task.config.environment.build_timeout_sec,
        )
        self.pod.start(manifest, request.report, queue_sec=queue_sec, pull_sec=pull_sec)
        if proxy_image:
            self._tunnel = self.pod.attach_proxy()
            self._proxy = LoopbackProxy(self._tunnel.channel)
        self._accounts = Accounts.parse(administer(self, SURVEY))
        self._check_users()
        self.make_workdir(task.config.agent.user)
        self._start_entrypoint()
        self.begin()

    def exec(self, command: str, **options: Any) -> Finished:
        """A command that the end of the pod or of a connection has cut short must not pass for one that failed."""
        cut_before = self.pod.cut_connections
        try:
            done = super().exec(command, **options)
        except InfrastructureError as error:
            if error.kind != Fault.ENGINE:
                raise
            raise self.pod.diagnose(patient=True) or error from None
        if done.exit_code == KILLED and (fault := self.pod.diagnose()):
            raise fault
        if done.exit_code == KILLED and self.pod.cut_connections > cut_before:
            raise InfrastructureError(Fault.ENGINE, "the connection to the pod was cut")
        if self._tunnel and self._tunnel.has_ended and not isinstance(command, OwnScript):
            raise self.pod.diagnose() or InfrastructureError(Fault.ENGINE, "the connection to the pod's proxy was cut")
        return done

    def open_shell(self, user: str) -> Channel:
        channel = self.pod.exec(self.command_as(user, ["/bin/sh"])).channel
        try:
            channel.write(self.exports_for(user).encode(errors="surrogateescape"))
        except OSError as error:
            raise InfrastructureError(Fault.ENGINE, f"the pod stopped answering: {error}") from None
        return channel

    def command_as(self, user: str, argv: Sequence[str]) -> list[str]:
        return self._accounts.command(user, argv)

    def exports_for(self, user: str) -> str:
        keeps_home = user == ROOT or any(entry.startswith("HOME=") for entry in self._settings.get("Env") or ())
        return exports(({} if keeps_home else {"HOME": self._accounts.home(user)}) | self._variables)

    def reach(self, url: str) -> str:
        return self._way_to_host().reach(url) if loopback_address(url) else url

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        """All other traffic leaves from the pod, so this machine's own proxy variables play no part."""
        of_image = dict(entry.partition("=")[::2] for entry in self._settings.get("Env") or ())
        route = route_of(proxy_settings(of_image, self._variables, env))._replace(endpoints=endpoints, gateway=port)
        return proxy_variables(self._way_to_host().url_for(route), route)

    def memory_kills(self) -> int:
        # With version 2 of cgroups, one kill takes the whole container.
        try:
            return super().memory_kills()
        except InfrastructureError as error:
            if error.kind != Fault.MEMORY:
                raise
            return 1

    def destroy(self) -> None:
        self.pod.remove()

    def _way_to_host(self) -> LoopbackProxy:
        if not self._proxy:
            raise InfrastructureError(
                Fault.SETUP, "this pod has no way to your machine's localhost; list the address in Plan.model_urls"
            )
        return self._proxy

    def _check_users(self) -> None:
        config = self._request.task.config
        users = {"USER": self.layout.user, "agent.user": config.agent.user, "verifier.user": config.verifier.user}
        for key, user in users.items():
            try:
                self.command_as(user or ROOT, [])
            except InfrastructureError as error:
                raise InfrastructureError(error.kind, f"{key}: {error}") from None

    def _start_entrypoint(self) -> None:
        """The pod ends when this connection closes, as it does if pytest is killed."""
        entrypoint, user = self._settings.get("Entrypoint") or [], self.layout.user
        inside = f"cd {shlex.quote(self._settings.get('WorkingDir') or '/')}\n: >{_BEGUN}\n{KEEPER}"
        keeper = self.command_as(
            user, ["/bin/sh", "-c", inside, str(math.ceil(self._request.lifetime_sec)), *entrypoint]
        )
        try:
            self.pod.attach().write(first_input(f"{self.exports_for(user)}exec {shlex.join(keeper)} >/dev/null 2>&1"))
        except OSError as error:
            raise InfrastructureError(Fault.ENGINE, f"the pod stopped answering: {error}") from None
        if not self.appears(_BEGUN, 60):
            raise InfrastructureError(Fault.ENGINE, "the pod's first process did not get its script")
        if entrypoint and not self._request.task.config.environment.healthcheck:
            self.appears(READY, ENTRYPOINT_WAIT_SEC)
