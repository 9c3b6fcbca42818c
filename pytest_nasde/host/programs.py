"""Running git and other programs on the host."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cached_folder

# A git hook that starts pytest exports these, and they would point every call at the user's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")

# For repositories of our own, where the user's settings must not change the result.
NEUTRAL_GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
    "GIT_DIFF_OPTS": "",
    **{f"GIT_{role}_NAME": "nasde" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "nasde@localhost" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2000-01-01T00:00:00Z" for role in ("AUTHOR", "COMMITTER")},
}


def run_program(
    argv: Sequence[str | Path],
    *,
    fault: Fault,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes | IO[bytes] = b"",
    timeout: float | None = None,
    accept: Sequence[int] = (0,),
) -> bytes:
    """The program's output. Any other exit code than `accept` raises with the end of what it printed."""
    name = Path(argv[0]).name
    feed: dict[str, Any] = {"input" if isinstance(stdin, bytes) else "stdin": stdin}
    try:
        done = subprocess.run(argv, cwd=cwd, env=program_env(env), capture_output=True, timeout=timeout, **feed)
    except FileNotFoundError as error:
        raise InfrastructureError(Fault.SETUP, f"cannot run {name}: {error.filename} was not found") from None
    except subprocess.TimeoutExpired:
        raise InfrastructureError(fault, f"{name} did not finish within {timeout:g} s") from None
    if done.returncode not in accept:
        raise InfrastructureError(fault, last_lines(done.stdout + done.stderr) or f"{name} exited {done.returncode}")
    return bytes(done.stdout)


def program_env(extra: Mapping[str, str] | None) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    return {**inherited, "GIT_TERMINAL_PROMPT": "0", **(extra or {})}


def git(
    folder: Path,
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    stdin: bytes | IO[bytes] = b"",
    accept: Sequence[int] = (0,),
) -> bytes:
    return run_program(["git", *arguments], fault=Fault.SETUP, cwd=folder, env=env, stdin=stdin, accept=accept)


def git_line(folder: Path, *arguments: str | Path, env: Mapping[str, str] | None = None) -> str:
    return os.fsdecode(git(folder, *arguments, env=env)).rstrip("\n")


def init_repository(folder: Path, *options: str) -> None:
    git(folder, "init", "--quiet", "--template=", "--initial-branch=main", *options, env=NEUTRAL_GIT)


def empty_repository() -> Path:
    """Lends git's ignore rules to a folder that is no repository."""
    return cached_folder("git", "empty", lambda folder: init_repository(folder, "--bare"))


def split_paths(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def join_paths(paths: Sequence[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def last_lines(output: bytes, count: int = 30) -> str:
    lines = output[-8000:].decode(errors="replace").strip().splitlines()
    return "\n".join(lines[-count:])
