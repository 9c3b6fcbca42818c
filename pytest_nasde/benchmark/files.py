"""Files on their way into or out of a sandbox."""

import codecs
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Self

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.cache import cache_dir, digest, write_atomically

LITTER = frozenset({".git", "__pycache__", ".pytest_cache", ".DS_Store", "Thumbs.db", "_nasde-plugin"})
"""The last is nasde-toolkit's copy of a task's plugin, which would reach every arm."""

Stats = Mapping[str, os.stat_result]
"""By relative path."""
_AGENT_FILE = re.compile(
    r"(^|/)((CLAUDE|CLAUDE\.local|AGENTS|AGENTS\.override|GEMINI)\.md$|\.mcp\.json$|\.cursorrules$|\.aider\.conf\.yml$"
    r"|opencode\.jsonc?$|\.github/(copilot-instructions\.md|(mcp|lsp|hooks/[^/]+)\.json)$"
    r"|\.(claude|codex|agents|gemini|cursor|opencode|pi|github/(agents|copilot|extensions|instructions|skills))(/|$))"
)


@dataclass(frozen=True)
class File:
    path: str
    content: bytes = field(repr=False)
    executable: bool = False
    is_link: bool = False
    """A link's content is its target."""

    def under(self, folder: str) -> Self:
        return replace(self, path=f"{folder.rstrip('/')}/{self.path}")


def walk(folder: Path, skip: Collection[str] = LITTER) -> Iterator[str]:
    """The relative paths of the files and links under `folder`."""
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name in skip:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{path}" for path in walk(Path(entry.path), skip))
            elif entry.is_symlink() or entry.is_file():
                yield entry.name


def outside(paths: Iterable[str], names: Collection[str]) -> list[str]:
    """The relative `paths` that are neither among `names` nor under one of them."""
    if not (taken := frozenset(names)):
        return list(paths)

    @cache
    def is_free(folder: str) -> bool:
        return not folder or (folder not in taken and is_free(folder.rpartition("/")[0]))

    return [path for path in paths if path not in taken and is_free(path.rpartition("/")[0])]


def within(paths: Iterable[str], folder: str) -> list[str]:
    """Those of the relative `paths` that lie under `folder`, as seen from there."""
    return [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]


def outermost(names: Collection[str]) -> list[str]:
    free = set(outside((name.rpartition("/")[0] for name in names), names))
    return sorted({name for name in names if name.rpartition("/")[0] in free})


def stat_files(folder: Path, paths: Iterable[str]) -> Stats:
    return {path: os.lstat(f"{folder}/{path}") for path in paths}


def read_folder(folder: Path, skip: Collection[str] = LITTER, only: Iterable[str] | None = None) -> list[File]:
    """A user's folder. Links that leave it are followed, since their targets are not in the sandbox."""
    files = []
    try:
        for path in walk(folder, skip) if only is None else only:
            source = folder / path
            if source.is_symlink() and _stays_inside(source, folder):
                files.append(File(path, os.fsencode(source.readlink()), is_link=True))
            elif source.is_dir():
                if folder.resolve().is_relative_to(source.resolve()):
                    raise ConfigError(f"{shown(source)}: links to a folder that contains it; remove the link")
                files += [file.under(path) for file in read_folder(source, skip)]
            else:
                files.append(read_file(source, path))
    except OSError as error:
        raise ConfigError(f"{shown(Path(error.filename or folder))}: cannot be read: {error.strerror}") from None
    return files


def read_file(source: Path, path: str) -> File:
    """A script saved on Windows, or without its run bit, comes out as the clean file."""
    content = source.read_bytes()
    text = content.removeprefix(codecs.BOM_UTF8)
    if source.suffix in {".sh", ".bash"} or text.startswith(b"#!"):
        # A script with Unix line ends may hold CRLF on purpose, in a patch for example.
        saved_on_windows = text.partition(b"\n")[0].endswith(b"\r")
        return File(path, text.replace(b"\r\n", b"\n") if saved_on_windows else text, executable=True)
    return File(path, content, executable=bool(source.stat().st_mode & 0o100))


def write_folder(files: Iterable[File], folder: Path) -> None:
    """For files of the user's own, whose paths and links are trusted."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        target = folder / file.path
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.is_link:
            target.symlink_to(os.fsdecode(file.content))
        else:
            target.write_bytes(file.content)
            target.chmod(0o755 if file.executable else 0o644)


def files_digest(files: Iterable[File]) -> str:
    return digest(sorted((f.path, hashlib.sha256(f.content).hexdigest(), f.executable, f.is_link) for f in files))


def folder_digest(folder: Path, paths: Iterable[str]) -> str:
    return content_digest(folder, stat_files(folder, paths))


def content_digest(folder: Path, stats: Stats) -> str:
    """A hash of these files' content. They are read only if one was touched since the last time."""
    stats = {path: stats[path] for path in sorted(stats)}
    signature = digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for path, s in stats.items()])
    memo = cache_dir("digests") / digest(str(folder))
    known_signature, _, known = memo.read_text().partition(" ") if memo.exists() else ("", "", "")
    if known_signature != signature:
        known = digest([(path, bool(s.st_mode & 0o100), _content_hash(folder / path)) for path, s in stats.items()])
        write_atomically(memo, f"{signature} {known}")
    return known


def _content_hash(path: Path) -> str:
    if path.is_symlink():
        return f"-> {path.readlink()}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stays_inside(link: Path, folder: Path) -> bool:
    target = link.readlink()
    return not target.is_absolute() and Path(os.path.normpath(link.parent / target)).is_relative_to(folder)


def is_agent_file(path: str) -> bool:
    """Whether a repository configures coding agents through it."""
    return bool(_AGENT_FILE.search(path))
