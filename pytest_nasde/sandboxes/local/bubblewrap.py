"""What a bubblewrap sandbox sees of the host: the system, read-only, and nothing of the user's."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pytest_nasde.benchmark.equipment.plugins import Plugin
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.sources.starting_tree import JOB_HOMES
from pytest_nasde.host.cache import cache_dir
from pytest_nasde.sandboxes.base import SandboxRequest

SYSTEM_FOLDERS = ("/bin", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/opt", "/sbin", "/sys", "/usr")

_PLUGINS_HOME = Path("/opt")
_MANAGED_AGENT_SETTINGS = ("/etc/claude-code", "/etc/codex", "/etc/gemini-cli")
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"),
    *("--die-with-parent", "--new-session", "--as-pid-1"),
)


@cache
def works() -> bool:
    """It can be installed and still be refused its namespaces, inside a container for example."""
    if not all(map(shutil.which, ("bwrap", "setsid", "nsenter"))):
        return False
    # Binding all of / would fail whenever any mount on the machine goes away meanwhile, as a container's does.
    system = (word for folder in SYSTEM_FOLDERS for word in ("--ro-bind-try", folder, folder))
    trial = ["bwrap", *_ISOLATION, "--unshare-net", *system, "--proc", "/proc", "--dev", "/dev", "/bin/sh", "-c", ":"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def command(
    root: Path, request: SandboxRequest, mounts: Sequence[tuple[Path, str]], *, own_terminal: bool = False
) -> list[str]:
    """It shares its caller's network unless `--unshare-net` is added."""
    # A new session would cost a shell its job control, and is only there to protect the user's terminal.
    isolation = [option for option in _ISOLATION if not (own_terminal and option == "--new-session")]
    arguments = [shutil.which("bwrap") or "bwrap", *isolation, "--bind", str(root), "/"]
    # Inside another sandbox's namespaces we would otherwise pass for root.
    arguments += ["--uid", str(os.getuid()), "--gid", str(os.getgid())]
    hidden = _hidden(request)
    # Outer folders first, so that whatever is named more exactly decides.
    for path in sorted({*_beside_plugins(visible(request), request), *hidden}):
        if path not in hidden:
            arguments += ["--ro-bind-try", str(path), str(path)]
        elif path.is_dir() and any(path.is_relative_to(folder) for folder in visible(request)):
            arguments += ["--tmpfs", str(path)]
    for source, target in mounts:
        arguments += ["--ro-bind", str(source), target]
    return [*arguments, "--proc", "/proc", "--dev", "/dev", "--chdir", "/"]


def visible(request: SandboxRequest) -> list[Path]:
    project = request.task.project
    paths = [Path(folder) for folder in SYSTEM_FOLDERS]
    # The Python that runs pytest may be the only one, and often lies in the user's home.
    paths += [Path(sys.base_prefix, part) for part in ("bin", "lib", "include")]
    paths += read_only_paths(project)
    # With systemd, /etc/resolv.conf is a link into /run.
    paths.append(Path("/etc/resolv.conf").resolve())
    return [
        path for path in paths if str(path) in SYSTEM_FOLDERS or not is_system_path(path) or _in_hidden(path, request)
    ]


def search_path(request: SandboxRequest) -> str:
    folders = [*os.get_exec_path(), f"{sys.base_prefix}/bin", "/usr/local/bin", "/usr/bin", "/bin"]
    shown = visible(request)
    return ":".join(dict.fromkeys(f for f in folders if any(Path(f).is_relative_to(path) for path in shown)))


def is_system_path(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in SYSTEM_FOLDERS)


def is_out_of_reach(plugin: Plugin) -> bool:
    return is_system_path(Path(plugin.root)) and not Path(plugin.root).parent.is_relative_to(_PLUGINS_HOME)


def _beside_plugins(paths: list[Path], request: SandboxRequest) -> list[Path]:
    """Plugins live in /opt, so the host's own folders there are mounted one by one."""
    roots = [Path(plugin.root + suffix) for plugin in request.plugins for suffix in ("", "-data")]
    if not roots:
        return paths
    others = [path for path in _PLUGINS_HOME.glob("*") if not any(root.is_relative_to(path) for root in roots)]
    return [path for path in paths if path != _PLUGINS_HOME] + others


def _in_hidden(path: Path, request: SandboxRequest) -> bool:
    return any(path.is_relative_to(folder) for folder in _hidden(request))


def _hidden(request: SandboxRequest) -> set[Path]:
    paths = {Path.home(), cache_dir(), request.task.project.root, *map(Path, request.run.get(JOB_HOMES) or [])}
    paths.update(map(Path, _MANAGED_AGENT_SETTINGS))
    if request.source:
        paths.add(Path(request.source.folder))
        if request.source.origin.startswith("file://"):
            paths.add(Path(unquote(urlsplit(request.source.origin).path)))
    paths = {path.resolve() for path in paths}
    repositories = {folder for path in paths for folder in path.parents if (folder / ".git").exists()}
    return {path for path in paths | repositories if len(path.parts) > 1 and str(path) not in SYSTEM_FOLDERS}


def read_only_paths(project: Project) -> list[Path]:
    return [Path(os.path.normpath(project.root / Path(path).expanduser())) for path in project.config.local.read_only]
