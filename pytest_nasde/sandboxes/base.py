"""What every sandbox offers."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Protocol, Self, runtime_checkable

from pydantic import BaseModel

from pytest_nasde.benchmark.equipment.plugins import Plugin
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.sources.starting_tree import StartingTree
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.task_file import Networked
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import last_lines
from pytest_nasde.host.run_state import RunState
from pytest_nasde.sandboxes.listing import Changes, Listing, Touched

ROOT = "0"
KILLED = 137

Sink = Callable[[bytes], object]


class OwnScript(str):
    """A POSIX script that leaves nothing running, so a sandbox may start it with less ceremony."""


class MovingLimit(float):
    """A timeout that can change while its command runs. To a sandbox that knows no better, it is the first value."""

    left: Callable[[], float]

    def __new__(cls, left: Callable[[], float]) -> Self:
        limit = super().__new__(cls, max(left(), 0.001))
        limit.left = left
        return limit


class Stop(Exception):
    """Raised by a sink to end the command that feeds it."""


@dataclass(frozen=True)
class Platform:
    os: str
    arch: str
    """`x64` or `arm64`, as npm spells them."""
    musl: bool = False


@dataclass(frozen=True)
class Tool:
    """A host folder that appears read-only under `Layout.tools`. Its content must never change."""

    name: str
    folder: Path


@dataclass(frozen=True)
class Layout:
    workdir: str
    tests: str = "/tests"
    solution: str = "/solution"
    logs: str = "/logs"
    tools: str = "/nasde/tools"
    private: str = "/nasde/private"
    """For our own files, outside the workspace and the logs."""
    user: str = ROOT
    """Who runs a command that names no user."""

    @property
    def variables(self) -> dict[str, str]:
        return {
            "NASDE_WORKDIR": self.workdir,
            "NASDE_TESTS": self.tests,
            "NASDE_SOLUTION": self.solution,
            "NASDE_LOGS": self.logs,
        }


@dataclass(frozen=True)
class SandboxRequest:
    task: Task
    source: StartingTree | None
    run: RunState
    lifetime_sec: float
    tools: Callable[[Platform], Sequence[Tool]] | None = None
    report: Callable[[str], None] = lambda activity: None
    plugins: Sequence[Plugin] = ()
    """Each is to be at its `root`, with its `build` done there."""
    job: Path | None = None
    """What the sandbox is made from is safe from `nasde clean` for as long as this folder exists."""
    may_be_kept: bool = False
    reaches_host: bool = False
    """`reach` or `divert` may be called, so whatever they need has to start with the sandbox."""

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the host, named so that the run's sweep finds it."""
        with TemporaryDirectory(prefix=f"nasde-{self.run.id}-") as folder:
            yield Path(folder)


@dataclass(frozen=True)
class Finished:
    exit_code: int
    stdout: bytes = field(default=b"", repr=False)
    stderr: bytes = field(default=b"", repr=False)
    timed_out: bool = False
    left_running: Sequence[str] = ()
    """The names of processes that outlived a command that had a timeout."""


@dataclass(frozen=True)
class NetworkPolicy:
    mode: Literal["public", "no-network", "allowlist"]
    allowed_hosts: Sequence[str] = ()
    """Hosts, `*.suffix` patterns, addresses and CIDR ranges, on any port."""
    model_urls: Sequence[str] = ()
    """Open in every mode, each on its own port only."""


class Sandbox(Protocol):
    layout: Layout
    start_key: str
    """Equal for sandboxes that start with the same files."""

    def exec(
        self,
        command: str,
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        timeout: float | None = None,
        stdout: Sink | None = None,
        stderr: Sink | None = None,
    ) -> Finished:
        """Runs a shell command. At the timeout every process it started is killed. `env` reaches only this command."""

    def upload(self, files: Iterable[File], *, user: str | None = ROOT) -> None:
        """Writes files at their absolute paths."""

    def download(self, root: str, paths: Sequence[str], *, limit: int) -> Iterator[File]:
        """Those of the relative `paths` that are files or links, up to `limit` bytes in all. Links are not followed."""

    def changes(self, root: str, since: Listing | None = None) -> Changes:
        """The files and links under `root` that may differ from `since`; all of them without it."""

    def reach(self, url: str) -> str:
        """The address at which the sandbox finds what the host finds at `url`."""

    def memory_kills(self) -> int:
        """How many processes the kernel has killed here for using too much memory."""

    def close(self) -> None: ...


@runtime_checkable
class HasServices(Protocol):
    """What a sandbox adds for a task with sidecars."""

    def service(self, name: str) -> Sandbox:
        """The running compose service, or this sandbox for `main`. It is closed with this sandbox."""


@runtime_checkable
class Restricts(Protocol):
    """What a sandbox adds for network modes. It starts under the task's baseline."""

    def use_network(self, policy: NetworkPolicy) -> None:
        """Holds from now on. Connections made under another policy are cut."""


@runtime_checkable
class Diverts(Protocol):
    """What a sandbox adds for the gateway. Its `reach` has to lead to the host's loopback, in every network mode."""

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        """Proxy variables that send a command's HTTPS for `endpoints` to the proxy at this port of the host's loopback.

        Its other connections go where they would with `env`, for as long as the sandbox lives.
        """


@runtime_checkable
class TellsTouched(Protocol):
    """What a sandbox adds so that a trial whose tests were cut off can be judged again from its patch."""

    def touched(self) -> Touched | None:
        """Whatever has changed since the start, anywhere in it. None if that cannot be told."""


class SandboxFactory(Protocol):
    """What `--nasde-sandbox` and the `nasde_sandbox` fixture choose. Every try of a trial gets a new sandbox."""

    @property
    def name(self) -> str: ...

    def problems(self, task: Task, *, trusted: bool, plugins: Sequence[Plugin] = ()) -> list[str]:
        """Why the task cannot run here. `trusted` agents run only what the benchmark's authors wrote."""

    def start(self, request: SandboxRequest) -> Sandbox: ...


@runtime_checkable
class BuildsOnImages(Protocol):
    """What a factory adds if its sandboxes come from images whose tags can move."""

    def base_images(self, request: SandboxRequest) -> dict[str, str]:
        """Each outside image's name, with a hash of its content. Machines of one architecture agree on it."""


@runtime_checkable
class LimitsModels(Protocol):
    """What a factory adds if its sandboxes cannot reach every model."""

    def model_problems(self, task: Task, urls: Sequence[str]) -> list[str]: ...


@runtime_checkable
class ShowsHost(Protocol):
    """What a factory adds if the user can show this machine's files to its sandboxes."""

    def host_paths(self, task: Task) -> list[Path]:
        """A trial is reused only while these hold the same."""


@runtime_checkable
class Keeps(Protocol):
    """What a factory adds for `--nasde-keep-failed`."""

    def keep(self, sandbox: Sandbox, name: str, redact: Callable[[bytes], bytes]) -> None:
        """Stores the sandbox's files, each passed through `redact`. It is closed next, and nothing may stay running."""

    def reopen(self, request: SandboxRequest, name: str) -> Sandbox | None:
        """A new sandbox with a copy of the kept files, or None if they are gone."""


@runtime_checkable
class Attaches(Protocol):
    """What a factory adds for `nasde shell`."""

    def attach(self, sandbox: Sandbox, script: str, *, user: str | None, terminal: bool) -> int:
        """Runs the shell script at this path in the sandbox on our own input and output. Returns its exit code."""


def administer(sandbox: Sandbox, script: str, *, stdin: bytes = b"", user: str | None = ROOT, cwd: str = "/") -> bytes:
    """Runs a script of our own, which has to succeed."""
    done = sandbox.exec(OwnScript(script), user=user, cwd=cwd, stdin=stdin)
    if done.exit_code:
        said = last_lines(done.stderr, 5)
        kind = Fault.DISK if "No space left" in said else Fault.ENGINE if done.exit_code == KILLED else Fault.SETUP
        raise InfrastructureError(kind, f"preparing the sandbox failed with exit code {done.exit_code}: {said}")
    return done.stdout


def baseline(task: Task) -> NetworkPolicy:
    environment = task.config.environment
    return NetworkPolicy(environment.network, tuple(environment.allowed_hosts or ()))


def network_modes(task: Task) -> set[str]:
    """Those of the baseline and of every phase."""
    return {task.config.environment.network, *filter(None, (table.network_mode for table in networked(task.config)))}


def is_restricted(task: Task) -> bool:
    return network_modes(task) != {"public"}


def host_list_problems(task: Task) -> Iterator[str]:
    for table in networked(task.config):
        if table.allowed_hosts and table.network_mode != "allowlist":
            yield f'{task.where}: allowed_hosts: needs network_mode = "allowlist" in the same table'
        for host in table.allowed_hosts or ():
            try:
                if not re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*\.?", host, re.ASCII):
                    ipaddress.ip_network(host, strict=False)
            except ValueError:
                kinds = "a host, *.suffix, address or CIDR range, with no scheme or port"
                yield f"{task.where}: allowed_hosts: {host!r} should be {kinds}"


def networked(part: object) -> Iterator[Networked]:
    """Every table, however deep, that can set a mode."""
    if isinstance(part, Networked):
        yield part
    for inner in vars(part).values() if isinstance(part, BaseModel) else part if isinstance(part, list) else ():
        yield from networked(inner)
