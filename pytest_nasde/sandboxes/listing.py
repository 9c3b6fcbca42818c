"""Finds what changed in a folder by walking it with `find`, which needs no git and sees into volumes."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from shlex import quote
from typing import NamedTuple

from pytest_nasde.host.programs import split_paths

MAX_LISTING_BYTES = 100_000_000

# Where the working directory is `/`, these are not the agent's work.
_SYSTEM_FOLDERS = "bin boot dev etc lib lib32 lib64 logs nasde proc run sbin solution sys tests tmp usr var"
_STAR = re.compile(rb"\A(\S+ \S+ \w*)\*")
_GNU_ENTRY = re.compile(rb"\d+ (-?[\d.]+) \*?([fl])([0-7]+) (.*)", re.DOTALL)
_STAT_LINE = re.compile(rb"^(\d+ \d+ \w+) (\d+) \./(.*?)\n(?=\d+ \d+ \w+ \d+ \./|\Z)", re.MULTILINE | re.DOTALL)


class FileStatus(NamedTuple):
    modified_at: float
    is_link: bool
    permissions: int


@dataclass(frozen=True)
class Listing:
    raw: bytes
    """For each file and link: size, modification time, mode and path, ended by NUL."""

    @cached_property
    def entries(self) -> frozenset[bytes]:
        return frozenset(self.raw.split(b"\0")[:-1])

    def status_of(self, paths: Iterable[str]) -> dict[str, FileStatus]:
        """Of those that GNU find has listed. The other flavours' times are too coarse to be of use."""
        wanted = {os.fsencode(path): path for path in paths}
        found = (own.groups() for own in map(_GNU_ENTRY.fullmatch, self.entries) if own and own[4] in wanted)
        return {wanted[path]: FileStatus(float(time), kind == b"l", int(mode, 8)) for time, kind, mode, path in found}


@dataclass(frozen=True)
class Changes:
    written: dict[str, int]
    """Sizes by path. A file that was touched but not altered may be among them."""
    altered: frozenset[str]
    """Those of `written` that are new, or whose size, time or mode differs."""
    added: frozenset[str]
    deleted: Sequence[str]
    listing: Listing


def find_script(root: str, flavour: str, touched_after: str | None) -> str:
    skipped = ["-name .git", *(f"-path ./{name}" for name in _SYSTEM_FOLDERS.split() if root == "/")]
    # Renaming a folder touches none of its files, so the folder is reported: its status changed but not its content.
    # On overlayfs that holds for every folder above an edited file, and a rename is usually a copy.
    renamed = f"-type d -newerct @{touched_after} ! -newermt @{touched_after} ! -fstype overlay -printf '/%P/\\0' -o "
    folders = renamed if touched_after and flavour == "gnu" else ""
    find = f"find . \\( {' -o '.join(skipped)} \\) -prune -o {folders}\\( -type f -o -type l \\)"
    if flavour == "gnu":
        # The star makes a file that was rewritten with its old size and time differ from the earlier listing.
        star = f"-newerct @{touched_after} -printf '%s %T@ *%y%m %P\\0' -o " if touched_after else ""
        action = f"\\( {star}-printf '%s %T@ %y%m %P\\0' \\)"
    elif flavour == "busybox":
        action = "-exec stat -c '%s %Y %f %Z %n' {} +"
    else:
        action = "-exec stat -f '%z %m %p %c %N' {} +"
    return f"cd {quote(root)} 2>/dev/null || exit 0; {find} {action}"


def read_listing(output: bytes, flavour: str, touched_after: str | None) -> Listing:
    if flavour == "gnu":
        return Listing(_star_renamed(output))
    threshold = int(touched_after.partition(".")[0]) if touched_after else float("inf")
    entries = (
        b"%s%s %s\0" % (signature, b"*" if int(changed_at) >= threshold else b"", path)
        for signature, changed_at, path in _STAT_LINE.findall(output)
    )
    return Listing(b"".join(entries))


def compare(now: Listing, since: Listing | None) -> Changes:
    before = since.entries if since else frozenset()
    fresh = now.entries - before
    written, replaced = _sizes(fresh), _sizes(before - now.entries)
    only_touched = _sizes(entry for entry in fresh if _STAR.sub(rb"\1", entry) in before)
    altered, added = frozenset(written.keys() - only_touched), frozenset(written.keys() - replaced)
    deleted = sorted(replaced.keys() - written)
    if deleted:
        # A file that is gone may have moved, with its folder, onto another of the same name, size and time.
        names = {os.fsencode(path) for path in deleted}
        gone = {_likeness(entry) for entry in before - now.entries if entry.split(b" ", 3)[-1] in names}
        written |= _sizes(entry for entry in now.entries & before if _likeness(entry) in gone)
    return Changes(written, altered, added, deleted, now)


def is_safe(path: str) -> bool:
    """Whether a path that came out of a sandbox stays inside the folder it is relative to."""
    return not {"", ".", "..", ".git"}.intersection(path.lower().split("/"))


def _star_renamed(output: bytes) -> bytes:
    if not output.startswith(b"/") and b"\0/" not in output:
        return output
    records = output.split(b"\0")[:-1]
    folders = tuple(record[1:] for record in records if record.startswith(b"/"))
    entries = (record.split(b" ", 3) for record in records if not record.startswith(b"/"))
    return b"".join(
        b"%s %s %s %s\0" % (size, time, b"*" + mode.lstrip(b"*") if path.startswith(folders) else mode, path)
        for size, time, mode, path in (fields for fields in entries if len(fields) == 4)
    )


def _likeness(entry: bytes) -> tuple[bytes, ...]:
    *signature, path = entry.split(b" ", 3)
    return (*signature, path.rpartition(b"/")[2])


def _sizes(entries: Iterable[bytes]) -> dict[str, int]:
    fields = (entry.split(b" ", 3) for entry in entries)
    named = ((os.fsdecode(parts[3]), int(parts[0])) for parts in fields if len(parts) == 4 and parts[0].isdigit())
    return dict(sorted((path, size) for path, size in named if is_safe(path)))


Touched = dict[str, str]
"""By absolute path: `f` for a file or link, `d` for a folder, `e` for an empty one or else what git cannot hold."""


# Overlayfs copies up every folder above a change. So a folder that is older than the top layer has no change in it,
# unless another file system is mounted there. This leaves the test for such a folder in "$@". In any doubt none passes.
_STILL_THE_IMAGES = r"""
set -- -false; born=$(stat -c %W /)
if [ "$(stat -f -c %T /)" = overlayfs ] && [ "$born" -gt 1 ] && [ -r /proc/self/mountinfo ]; then
  set -- -type d ! -newerct "@$((born - 1))"
  while read -r _ _ _ _ mount _; do
    case $mount in / | /proc/* | /sys/* | /dev/*) continue ;; *[!A-Za-z0-9/._-]*) set -- -false; break ;; esac
    set -- "$@" ! -path "$mount/*"
    while [ -n "$mount" ]; do set -- "$@" ! -path "$mount"; mount=${mount%/*}; done
  done </proc/self/mountinfo
fi
"""


def touched_script(root: str, moment: str, skipped: Sequence[str]) -> str:
    """For GNU find. Its output ends in a dot if it is whole."""
    pruned = " -o ".join([*(f"-path {quote(path)}" for path in skipped), '"$@"'])
    start = _STILL_THE_IMAGES if root == "/" else "set -- -false;"
    kinds = (
        r"-type d \( -empty -printf 'e%p\0' -o -printf 'd%p\0' \) -o \( -type f -links 1 -o -type l \) -printf 'f%p\0'"
    )
    kinds += r" -o -printf 'e%p\0'"
    walk = rf"timeout 20 find {quote(root)} \( {pruned} \) -prune -o -newerct @{moment} \( {kinds} \)"
    return f"{{ {start} {walk} && printf .; }} 2>/dev/null | head -c 1000000"


def read_touched(output: bytes, prefix: str = "") -> Touched | None:
    entries = split_paths(output)
    return {own[1:].removeprefix(prefix) or "/": own[0] for own in entries} if output[-2:] in {b".", b"\0."} else None
