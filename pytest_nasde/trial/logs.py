"""A trial's log files: redacted as they are written, and of bounded size."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import BinaryIO, Self

from pytest_nasde.host.programs import last_lines
from pytest_nasde.sandboxes.base import ROOT, Sandbox
from pytest_nasde.trial.redaction import Redactor

KEPT_AT_EACH_END = 5_000_000
MAX_COPIED_BYTES = 100_000_000
MAX_COPIED_FILES = 2000
MAX_COPIED_DEPTH = 100


class Log:
    """A sink. Past the limit it keeps the head and the tail, and says how much lies between."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path, self._redactor = path, redactor
        self._file: BinaryIO | None = None
        self._held = b""
        self._seen = 0
        self._tail = bytearray()

    def __enter__(self) -> Self:
        return self

    def __call__(self, data: bytes) -> None:
        safe, self._held = self._redactor.split(self._held + data)
        self._write(safe)

    def __exit__(self, *error: object) -> None:
        self._write(self._redactor(self._held))
        self._held = b""
        if self._file:
            with self._file:
                unwritten = self._seen - KEPT_AT_EACH_END
                if unwritten > KEPT_AT_EACH_END:
                    self._file.write(f"\n[{unwritten - KEPT_AT_EACH_END:,} bytes cut]\n".encode())
                if unwritten > 0:
                    self._file.write(self._tail[-min(unwritten, KEPT_AT_EACH_END) :])

    @property
    def end(self) -> str:
        return last_lines(bytes(self._tail[-8000:]))

    def _write(self, data: bytes) -> None:
        if data and self._seen < KEPT_AT_EACH_END:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("wb")
            self._file.write(data[: KEPT_AT_EACH_END - self._seen])
            self._file.flush()
        self._seen += len(data)
        self._tail += data
        del self._tail[:-KEPT_AT_EACH_END]


def copy_out(
    sandbox: Sandbox,
    root: str,
    sizes: dict[str, int],
    into: Path,
    redactor: Redactor,
    place: Callable[[str], str] = str,
) -> bool:
    """Copies plain files, each to its `place`, never over one of ours. False if `not-copied.txt` lists any."""
    chosen, total = [], 0
    for path in sorted(sizes, key=sizes.__getitem__)[:MAX_COPIED_FILES]:
        total += sizes[path]
        if sizes[path] <= 2 * KEPT_AT_EACH_END and total <= MAX_COPIED_BYTES:
            chosen.append(path)
    copied = set()
    for file in sandbox.download(root, chosen, limit=MAX_COPIED_BYTES):
        if not file.is_link and (target := _free_path(into, place(file.path), redactor)):
            target.write_bytes(redactor(file.content))
            copied.add(file.path)
    for path in [path for path, size in sizes.items() if size > 2 * KEPT_AT_EACH_END][:5]:
        if target := _free_path(into, place(path), redactor):
            _copy_both_ends(sandbox, f"{root}/{path}", sizes[path], target, redactor)
            copied.add(path)
    if missing := sorted(map(place, sizes.keys() - copied)):
        into.mkdir(parents=True, exist_ok=True)
        with (into / "not-copied.txt").open("ab") as listed:
            listed.write(redactor(os.fsencode("\n".join(missing[:MAX_COPIED_FILES]) + "\n")))
    return not missing


def _free_path(folder: Path, path: str, redactor: Redactor) -> Path | None:
    if path.count("/") > MAX_COPIED_DEPTH:
        return None
    target = folder / redactor.text(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(exist_ok=False)
        return target
    except OSError as error:
        if error.errno not in {errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG}:
            raise
        return None


def _copy_both_ends(sandbox: Sandbox, path: str, size: int, target: Path, redactor: Redactor) -> None:
    head, tail = (
        sandbox.exec(f"{end} -c {KEPT_AT_EACH_END} {quote(path)}", user=ROOT, cwd="/", timeout=60).stdout
        for end in ("head", "tail")
    )
    # Cut at white space only: half a secret would get past the redactor.
    head, tail = b"".join(head.rsplit(None, 1)[:-1]), b"".join(tail.split(None, 1)[1:])
    target.write_bytes(redactor(head) + f"\n[{size - len(head) - len(tail):,} bytes cut]\n".encode() + redactor(tail))
