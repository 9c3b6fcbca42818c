"""Tells whether an agent's patch is all that it did. Only then can its work be judged again in a new sandbox."""

import posixpath
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from pytest_nasde.host.programs import join_paths
from pytest_nasde.results.records import ChangedFile
from pytest_nasde.sandboxes.base import Sandbox, TellsTouched, administer
from pytest_nasde.sandboxes.listing import Changes
from pytest_nasde.trial.staging import Staged

# What tools leave behind as they run, and make again when it is gone.
_LITTER = re.compile(
    r"(^|/)(__pycache__|\.pytest_cache|\.mypy_cache|\.ruff_cache)(/|$)|/\.git/(index|info(/exclude)?)$"
)
_CACHES = (
    "/tmp/pytest-of-*",
    "/tmp/node-compile-cache",
    "/tmp/hsperfdata_*",
    "~/.npm",
    "~/.cache/pip",
    "~/.cache/go-build",
)
# A patch knows no mode but the run bit.
_MODES_OF_A_PATCH = frozenset({0o644, 0o664, 0o755, 0o775})


def is_whole_work(
    sandbox: Sandbox, changes: Changes, patched: Collection[str], staged: Staged, scratch: Sequence[str]
) -> bool:
    """In any doubt it is not. `scratch` are the patterns in the agent's traits."""
    layout, edited = sandbox.layout, {*changes.altered, *changes.deleted}
    if any(path not in patched and not _LITTER.search(path) for path in edited):
        return False
    status = changes.listing.status_of(patched)
    usual = {path for path, own in status.items() if own.is_link or own.permissions in _MODES_OF_A_PATCH}
    if not usual.issuperset(path for path in patched if path in changes.written):
        return False
    if (touched := sandbox.touched() if isinstance(sandbox, TellsTouched) else None) is None:
        return False
    patterns = [re.sub("^~", staged.home, own) for own in (*_CACHES, *scratch, layout.private, f"{layout.logs}/agent")]
    ours = {posixpath.join(layout.workdir, path) for path in (*staged.hidden, *staged.in_workspace, *staged.outside)}
    deleted = {posixpath.join(layout.workdir, path) for path in changes.deleted}
    # A folder changes with what is in it, so only one that has nothing else to explain it is a sign.
    explained = ours | {str(above) for path in {*touched, *ours, *deleted} for above in PurePosixPath(path).parents}
    explained |= {f"{layout.logs}/{name}" for name in ("verifier", "artifacts")} | {"/tmp", layout.workdir}

    def is_work(path: str, kind: str) -> bool:
        if path in explained or _LITTER.search(path):
            return False
        if path.startswith(f"{layout.workdir}/"):
            return kind == "e" or (kind == "f" and "/.git/" in path)
        return not any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*") for pattern in patterns)

    if any(is_work(path, kind) for path, kind in touched.items()):
        return False
    # `git status` rewrites the index too, so only its entries tell.
    repositories = (path.removesuffix("/.git/index") for path in touched if path.endswith("/.git/index"))
    compare = "git diff-index --cached --quiet HEAD"
    return not any(sandbox.exec(compare, user=staged.git_user, cwd=folder).exit_code for folder in repositories)


def note_times(files: Sequence[ChangedFile], changes: Changes) -> None:
    by_path = {file.path: file for file in files}
    for path, own in changes.listing.status_of(by_path).items():
        by_path[path].modified_at = own.modified_at


def restore_order_of_times(sandbox: Sandbox, files: Sequence[ChangedFile]) -> None:
    """All after the starting files, as they were, and a microsecond apart."""
    ranks = {moment: rank for rank, moment in enumerate(sorted({file.modified_at or 0 for file in files}))}
    now = float(administer(sandbox, "date +%s.%N"))
    timed = ((moment_after(now, ranks[own.modified_at]), f"./{own.path}") for own in files if own.modified_at)
    if words := [word for pair in timed for word in pair]:
        administer(sandbox, "xargs -0 -n 2 touch -h -d", stdin=join_paths(words), cwd=sandbox.layout.workdir)


def moment_after(seconds: float, microseconds: int) -> str:
    """For `touch -d`. Added as whole numbers: a float is too coarse to keep two microseconds of today apart."""
    whole, part = divmod(round(seconds * 10**6) + microseconds, 10**6)
    return f"@{whole}.{part:06}"
