"""A private folder on this machine per trial, under bubblewrap where that works."""

import io
import json
import os
import platform
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_nasde.benchmark.equipment.plugins import Plugin
from pytest_nasde.benchmark.files import File, write_folder
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cached_folder, digest, remove_tree
from pytest_nasde.host.programs import last_lines, run_program
from pytest_nasde.host.run_state import Key
from pytest_nasde.sandboxes.base import (
    Finished,
    Layout,
    OwnScript,
    Platform,
    Sandbox,
    SandboxRequest,
    Tool,
    administer,
    baseline,
    network_modes,
)
from pytest_nasde.sandboxes.ledger import kept_folder, note_made
from pytest_nasde.sandboxes.listing import Touched, read_touched, touched_script
from pytest_nasde.sandboxes.local import bubblewrap
from pytest_nasde.sandboxes.local.namespace import RESOLVER_SETTINGS, forwarded_resolver_settings
from pytest_nasde.sandboxes.local.network import HostNetwork, OwnNetwork
from pytest_nasde.sandboxes.posix import Process, ShellSandbox
from pytest_nasde.sandboxes.proxy.addresses import loopback_address
from pytest_nasde.sandboxes.shell import Channel, exports, pipe_channel

if TYPE_CHECKING:
    import psutil

_TEMPLATE = Key[str]("template")

_HOME = "/home/agent"
_INHERITED = ("LANG", "LC_ALL", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


@dataclass(frozen=True)
class Local:
    allow_unconfined: bool = False
    uses_gateway = True

    @property
    def name(self) -> str:
        return "local" if bubblewrap.works() else "local-unconfined"

    def problems(self, task: Task, *, trusted: bool, plugins: Sequence[Plugin] = ()) -> list[str]:
        config, confined = task.config, bubblewrap.works()
        if config.nasde.local is None:
            return [
                f"{task.where}: needs an image; use Docker, or add [nasde.local] if it runs with this machine's tools"
            ]
        asked = {
            "environment.cpus": config.environment.cpus,
            "environment.memory_mb": config.environment.memory_limit_mb,
            "environment.gpus": config.environment.gpus,
            "the sidecars in environment/docker-compose.yaml": task.compose_file,
            "network_mode: allowlist": "allowlist" in network_modes(task),
            "another network_mode for one phase": len(network_modes(task)) > 1,
            "agent.user": config.agent.user,
            "verifier.user": config.verifier.user,
            "environment.workdir inside a system folder": bubblewrap.is_system_path(Path(_workdir(task))),
            "environment.workdir at /": _workdir(task) == "/",
            "no-network without bubblewrap": config.environment.network == "no-network" and not confined,
            "a plugin without bubblewrap": plugins and not confined,
            "a plugin's install_root inside a system folder": any(map(bubblewrap.is_out_of_reach, plugins)),
        }
        problems = [
            f"{task.where}: the local sandbox cannot honour {key}; remove it or use Docker"
            for key, value in asked.items()
            if value
        ]
        if not (confined or trusted or self.allow_unconfined):
            problems.append(
                "bubblewrap is missing or cannot make namespaces here, so the agent could read and change all your "
                "files; install bubblewrap, use Docker, or pass --nasde-allow-unconfined"
            )
        return problems

    def model_problems(self, task: Task, urls: Sequence[str]) -> list[str]:
        if all(map(loopback_address, urls)) or task.config.environment.network != "no-network":
            return []
        return [
            f"{task.where}: the local sandbox cannot honour no-network for an agent that has to reach its model "
            "without the gateway; use Docker"
        ]

    def host_paths(self, task: Task) -> list[Path]:
        return bubblewrap.read_only_paths(task.project)

    def start(self, request: SandboxRequest) -> Sandbox:
        return self._copy_of(_template(request, with_setup=bubblewrap.works()), request)

    def keep(self, sandbox: Sandbox, name: str, redact: Callable[[bytes], bytes]) -> None:
        assert isinstance(sandbox, LocalSandbox)
        sandbox.stop()
        _redact_files(sandbox.root, redact)
        note_made("kept folder", name, sandbox.request.job)
        cached_folder("kept", name, lambda to: run_program(["cp", "-a", sandbox.root, to / "root"], fault=Fault.DISK))

    def reopen(self, request: SandboxRequest, name: str) -> Sandbox | None:
        root = kept_folder(name) / "root"
        return self._copy_of(root, request) if root.is_dir() else None

    def attach(self, sandbox: Sandbox, script: str, *, user: str | None, terminal: bool) -> int:
        assert isinstance(sandbox, LocalSandbox)
        starter = f"{sandbox.layout.private}/attach.sh"
        variables = sandbox.variables | sandbox.network.variables_for({})
        sandbox.upload([File(starter, os.fsencode(f'{exports(variables)}. "$1"'))])
        walls = sandbox.visitors_walls(terminal=terminal) if isinstance(sandbox, ConfinedSandbox) else []
        return _hand_over([*walls, "/bin/sh", starter, script], terminal=terminal)

    def _copy_of(self, template: Path, request: SandboxRequest) -> Sandbox:
        kind = ConfinedSandbox if bubblewrap.works() else UnconfinedSandbox
        tools = list(request.tools(host_platform())) if request.tools else []
        sandbox = kind(request, Path(tempfile.mkdtemp(prefix=f"nasde-{request.run.id}-")).resolve(), template.name)
        with sandbox.launching():
            run_program(["cp", "-a", template, sandbox.root], fault=Fault.DISK)
            sandbox.launch(tools)
            if kind is UnconfinedSandbox:
                # Each one has its own paths, and an installed environment cannot be moved.
                _run_setup(sandbox, request)
            sandbox.begin()
        return sandbox


class LocalSandbox(ShellSandbox):
    def __init__(self, request: SandboxRequest, folder: Path, start_key: str, prefix: str) -> None:
        layout = Layout(_workdir(request.task))
        paths = {name: prefix + path for name, path in vars(layout).items() if name != "user"}
        super().__init__(replace(layout, **paths), digest(start_key, bool(prefix)))
        self.folder, self.root, self.request = folder, folder / "root", request
        self.variables = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            "HOME": prefix + _HOME,
            "TMPDIR": f"{prefix}/tmp",
            "PATH": os.environ.get("PATH", os.defpath) if prefix else bubblewrap.search_path(request),
            **request.task.variables("environment").values,
            **self.layout.variables,
        }
        self.network = HostNetwork(request)
        self._children: list[subprocess.Popen[bytes]] = []

    def exec(self, command: str, **options: Any) -> Finished:
        """A command that lost its network must not pass for one that failed. Our own need none."""
        if isinstance(command, OwnScript):
            return super().exec(command, **options)
        options["env"] = self.network.variables_for(options.get("env") or {})
        done = super().exec(command, **options)
        self.network.check()
        return done

    def reach(self, url: str) -> str:
        return self.network.reach(url)

    def divert(self, endpoints: Sequence[tuple[str, int]], port: int, env: Mapping[str, str]) -> dict[str, str]:
        return self.network.divert(endpoints, port, env)

    def spawn(self, argv: list[str], *shared: int) -> "subprocess.Popen[bytes]":
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"pass_fds": shared}
        child = subprocess.Popen(argv, env=self.variables, cwd="/", bufsize=0, start_new_session=True, **pipes)
        self._children.append(child)
        return child

    def touched(self) -> Touched | None:
        """Seen from outside, where the host's own folders are not mounted in it."""
        script = touched_script(str(self.root), self._begun_at, [f"{self.root}{Layout.tools}"])
        outside = "" if self.layout.logs.startswith(str(self.root)) else str(self.root)
        return read_touched(run_program(["sh", "-c", script], fault=Fault.ENGINE), outside)

    def memory_kills(self) -> int:
        # The counter in reach is the whole machine's.
        return 0

    def destroy(self) -> None:
        self.stop()
        remove_tree(self.folder)

    def stop(self) -> None:
        for child in self._children:
            with suppress(OSError, subprocess.TimeoutExpired), child:
                assert child.stdin
                child.stdin.close()
                try:
                    child.wait(2)
                finally:
                    child.kill()
        self.network.close()


class ConfinedSandbox(LocalSandbox):
    """One bubblewrap for the whole trial, so that a server which the agent starts is still there for the tests."""

    def __init__(self, request: SandboxRequest, folder: Path, start_key: str) -> None:
        super().__init__(request, folder, start_key, "")
        self._pipes = folder / "pipes"
        self._opened = 0
        self._resolver: list[tuple[Path, str]] = []

    def launch(self, tools: list[Tool]) -> None:
        if settings := forwarded_resolver_settings():
            (self.folder / "resolv.conf").write_text(settings)
            self._resolver = [(self.folder / "resolv.conf", str(RESOLVER_SETTINGS.resolve()))]
        mounts = [*self._resolver, *((tool.folder, f"{self.layout.tools}/{tool.name}") for tool in tools)]
        with (self.folder / "bubblewrap.json").open("w+") as facts:
            self._start_launcher(mounts, ["--unshare-net", "--info-fd", str(facts.fileno())], facts.fileno())
            # The namespaces can be entered only once bubblewrap has set them up.
            administer(self, ":")
            facts.seek(0)
            self.network = network = OwnNetwork(self.request)
            network.start(json.load(facts)["child-pid"], self.folder)

    def launch_for_setup(self) -> None:
        """Like an image's build, it is no trial: it runs once, and may use a package cache on the host's loopback."""
        self._start_launcher([], ["--unshare-net"] if baseline(self.request.task).mode == "no-network" else [])

    def visitors_walls(self, *, terminal: bool) -> list[str]:
        """A second bubblewrap, on the same files and network."""
        assert isinstance(self.network, OwnNetwork)
        walls = bubblewrap.command(self.root, self.request, self._resolver, own_terminal=terminal)
        return [*self.network.namespace.entrance, *walls]

    def open_shell(self, user: str) -> Channel:
        self._opened += 1
        paths = [self._pipes / f"{self._opened}.{end}" for end in ("out", "err", "in")]
        for path in paths:
            os.mkfifo(path)
        readers = [io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) for path in paths[:2]]
        assert self._launcher.stdin and self._launcher.stderr
        with suppress(OSError):
            # Unlike `&`, setsid leaves SIGINT working for whatever the shell starts.
            self._launcher.stdin.write(b"setsid -f sh >%(n)s.out 2>%(n)s.err <%(n)s.in\n" % {b"n": self._inner_name()})
        deadline = time.monotonic() + 60
        while self._launcher.poll() is None and time.monotonic() < deadline:
            # This open fails until the shell holds the other end, and by then it holds the two outputs as well.
            with suppress(OSError):
                writer = io.FileIO(os.open(paths[2], os.O_WRONLY | os.O_NONBLOCK), "w")
                for pipe in (writer, *readers):
                    os.set_blocking(pipe.fileno(), True)
                return pipe_channel(writer, *readers)
            time.sleep(0.001)
        for reader in readers:
            reader.close()
        self._launcher.kill()
        raise InfrastructureError(Fault.ENGINE, f"bubblewrap has ended: {last_lines(self._launcher.stderr.read(), 3)}")

    def _start_launcher(self, mounts: list[tuple[Path, str]], options: list[str], *shared: int) -> None:
        self._pipes.mkdir()
        walls = bubblewrap.command(self.root, self.request, [(self._pipes, "/nasde/pipes"), *mounts])
        # The outer shell reaps orphans, and takes over if the inner one is killed.
        self._launcher = self.spawn([*walls, *options, "sh", "-c", "sh; exec sh"], *shared)

    def _inner_name(self) -> bytes:
        return b"/nasde/pipes/%d" % self._opened


class UnconfinedSandbox(LocalSandbox):
    def __init__(self, request: SandboxRequest, folder: Path, start_key: str) -> None:
        super().__init__(request, folder, start_key, str(folder / "root"))
        self.variables["PATH"] += f":{sys.base_prefix}/bin"

    def launch(self, tools: list[Tool]) -> None:
        Path(self.layout.tools).mkdir(parents=True, exist_ok=True)
        for tool in tools:
            Path(self.layout.tools, tool.name).symlink_to(tool.folder)

    def open_shell(self, user: str) -> Channel:
        child = self.spawn(["/bin/sh"])
        assert child.stdin and child.stdout and child.stderr
        return pipe_channel(child.stdin, child.stdout, child.stderr)

    def processes(self) -> tuple[dict[int, Process], int | None]:
        # Lets the last command's own pipes close first.
        for shell in self._reusable.values():
            shell.is_idle()
        return {member.pid: Process(member.info["ppid"], member.info["name"]) for member in self._members()}, None

    def stop(self) -> None:
        import psutil

        for member in self._members():
            with suppress(psutil.Error):
                member.kill()
        super().stop()

    def _members(self) -> Iterator["psutil.Process"]:
        """With no namespace, a process is known by the session or the variables that it inherited."""
        import psutil

        sessions = {child.pid for child in self._children}
        for process in psutil.process_iter(["ppid", "name", "status", "environ"]):
            with suppress(OSError):
                marked = (process.info["environ"] or {}).get("NASDE_LOGS") == self.layout.logs
                if process.info["status"] != psutil.STATUS_ZOMBIE and (marked or os.getsid(process.pid) in sessions):
                    yield process


def host_platform() -> Platform:
    arch = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    return Platform(sys.platform, arch, musl=sys.platform == "linux" and platform.libc_ver()[0] != "glibc")


def _workdir(task: Task) -> str:
    return task.config.environment.workdir or "/app"


def _template(request: SandboxRequest, *, with_setup: bool) -> Path:
    """The files that every trial of the task starts with, kept in the cache."""
    task, source = request.task, request.source
    setup = _setup_commands(task) if with_setup else []
    surroundings = (task.config.environment.env, sys.base_prefix) if setup else None
    key = digest(
        source and source.key, _workdir(task), _setup_commands(task), surroundings, [p.key for p in request.plugins]
    )

    def fill(folder: Path) -> None:
        request.report("preparing the workspace")
        for name in (_workdir(task), _HOME, "/tmp"):
            (folder / name.lstrip("/")).mkdir(parents=True, exist_ok=True)
        if source:
            source.write_to(folder / _workdir(task).lstrip("/"))
        for plugin in request.plugins:
            write_folder(plugin.files, folder / plugin.root.lstrip("/"))
            (folder / f"{plugin.root.lstrip('/')}-data").mkdir(exist_ok=True)
        if setup or any(plugin.build for plugin in request.plugins):
            scratch = Path(tempfile.mkdtemp(prefix=f"nasde-{request.run.id}-"))
            with closing(ConfinedSandbox(request, scratch, key)) as sandbox:
                sandbox.root = folder
                sandbox.launch_for_setup()
                _run_setup(sandbox, request)

    return Path(request.run.once(_TEMPLATE.of(key), lambda: str(cached_folder("local", key, fill))))


def _setup_commands(task: Task) -> list[str]:
    return task.config.nasde.local.setup if task.config.nasde.local else []


def _run_setup(sandbox: Sandbox, request: SandboxRequest) -> None:
    steps = [("nasde.local.setup", command) for command in _setup_commands(request.task)]
    steps += [(f"the build of {plugin.name}", plugin.build_script) for plugin in request.plugins if plugin.build]
    for origin, command in steps:
        done = sandbox.exec(command, timeout=request.task.config.environment.build_timeout_sec)
        if done.exit_code:
            ending = "ran past environment.build_timeout_sec" if done.timed_out else f"exited {done.exit_code}"
            said = last_lines(done.stdout + done.stderr)
            raise InfrastructureError(Fault.BUILD, f"{origin}: `{command}` {ending}:\n{said}")


def _hand_over(argv: Sequence[str], *, terminal: bool) -> int:
    """It starts with no variables. It gets a terminal of its own, so that nothing in it can type into the user's."""
    bare = ["env", "-i", *argv]
    if not terminal:
        return subprocess.call(bare)
    import pty

    columns, rows = shutil.get_terminal_size()
    sized = ["/bin/sh", "-c", f'stty rows {rows} cols {columns}; exec "$@"', "sh", *bare]
    return os.waitstatus_to_exitcode(pty.spawn(sized))


def _redact_files(root: Path, redact: Callable[[bytes], bytes]) -> None:
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in (*folders, *files)):
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode):
                path.chmod(mode | stat.S_IRWXU)
            elif stat.S_ISREG(mode):
                if not mode & stat.S_IRUSR:
                    path.chmod(mode | stat.S_IRUSR)
                if (clean := redact(content := path.read_bytes())) != content:
                    # A new file, since this one may be a hard link to a file of the user's.
                    path.unlink()
                    path.write_bytes(clean)
                    path.chmod(mode | stat.S_IRUSR)
