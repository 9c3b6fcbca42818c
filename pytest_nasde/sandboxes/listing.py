"""Finds what changed in a folder by walking it with `find`, which needs no git and sees into volumes."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from shlex import quote

MAX_LISTING_BYTES = 100_000_000

# Where the working directory is `/`, these are not the agent's work.
_SYSTEM_FOLDERS = "bin boot dev etc lib lib32 lib64 logs nasde proc run sbin solution sys tests tmp usr var"
_STAT_LINE = re.compile(rb"^(\d+ \d+ \w+) (\d+) \./(.*?)\n(?=\d+ \d+ \w+ \d+ \./|\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Listing:
    raw: bytes
    """For each file and link: size, modification time, mode and path, ended by NUL."""

    @cached_property
    def entries(self) -> frozenset[bytes]:
        return frozenset(self.raw.split(b"\0")[:-1])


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
    find = f"find . \\( {' -o '.join(skipped)} \\) -prune -o \\( -type f -o -type l \\)"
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
        return Listing(output)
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
    only_touched = _sizes(entry for entry in fresh if entry.replace(b"*", b"", 1) in before)
    altered, added = frozenset(written.keys() - only_touched), frozenset(written.keys() - replaced)
    return Changes(written, altered, added, sorted(replaced.keys() - written), now)


def is_safe(path: str) -> bool:
    """Whether a path that came out of a sandbox stays inside the folder it is relative to."""
    return not {"", ".", "..", ".git"}.intersection(path.lower().split("/"))


def _sizes(entries: Iterable[bytes]) -> dict[str, int]:
    fields = (entry.split(b" ", 3) for entry in entries)
    named = ((os.fsdecode(parts[3]), int(parts[0])) for parts in fields if len(parts) == 4 and parts[0].isdigit())
    return dict(sorted((path, size) for path, size in named if is_safe(path)))
