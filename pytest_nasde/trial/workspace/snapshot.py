"""A workspace's starting state, read once per image into a git repository in the cache.

Files go from the sandbox straight into git's object store, so no name that an agent chose is ever opened on the host.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from pytest_nasde.benchmark.files import File, files_digest, is_agent_file
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cached_folder, digest
from pytest_nasde.host.git import Blob, Git
from pytest_nasde.host.ignores import ignored
from pytest_nasde.host.programs import join_paths, split_paths
from pytest_nasde.sandboxes.base import Sandbox, administer
from pytest_nasde.sandboxes.listing import Listing

MAX_FILE_BYTES = 20_000_000
MAX_TREE_BYTES = 10_000_000_000
# Entries without it may hold only part of their tree.
_CACHE_VERSION = 3
_READABLE = """xargs -0 sh -c 'for p; do [ ! -r "$p" ] || echo yes; done' -"""


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        facts = json.loads((folder / "facts.json").read_bytes())
        self.commit: str = facts["commit"]
        self.tree: str = facts["tree"]
        self.agent_files: list[str] = facts["agent_files"]
        self.unstored: set[str] = set(facts["unstored"])
        """Files that git would not ignore, but that are too large or too private to keep."""
        self.ignore_rules = {path: os.fsencode(text) for path, text in facts["ignore_rules"].items()}
        self.listing = Listing((folder / "listing").read_bytes())

    @cached_property
    def stored(self) -> frozenset[str]:
        return frozenset(split_paths((self.folder / "stored").read_bytes()))

    def read(self, paths: Collection[str]) -> list[File]:
        """Those of the paths that are stored, as they were at the start."""
        return [File(*blob) for blob in Git.own(self.folder).files(self.commit, self.stored.intersection(paths))]

    @property
    def pack(self) -> Path:
        return next(self.folder.glob("objects/pack/*.pack"))


def snapshot_of(sandbox: Sandbox, seed_files: Sequence[File]) -> Snapshot:
    key = digest(_CACHE_VERSION, sandbox.start_key, files_digest(seed_files))
    return _opened(cached_folder("snapshots", key, lambda folder: _take(sandbox, folder)))


def ignore_rules(sandbox: Sandbox, sizes: Mapping[str, int]) -> dict[str, bytes]:
    paths = [path for path, size in sizes.items() if path.rpartition("/")[2] == ".gitignore" and size < 1_000_000]
    files = sandbox.download(sandbox.layout.workdir, paths, limit=MAX_FILE_BYTES)
    return {file.path: file.content for file in files if not file.is_link}


def not_ignored(paths: Iterable[str], rules: Mapping[str, bytes]) -> set[str]:
    candidates = {path for path in paths if "__pycache__/" not in path}
    return candidates - ignored(candidates, rules)


@lru_cache(maxsize=2)
def _opened(folder: Path) -> Snapshot:
    return Snapshot(folder)


def _take(sandbox: Sandbox, folder: Path) -> None:
    workdir = sandbox.layout.workdir
    found = sandbox.changes(workdir)
    rules = ignore_rules(sandbox, found.written)
    # There may be no git, or no repository.
    tracked = administer(sandbox, "git -c safe.directory='*' ls-files -z; [ $? -le 128 ] || exit 137", cwd=workdir)
    wanted = not_ignored(found.written, rules) | (found.written.keys() & split_paths(tracked))
    unstored = {path for path in wanted if found.written[path] > MAX_FILE_BYTES or path.rpartition("/")[2] == ".env"}
    stored = sorted(wanted - unstored)
    if sum(found.written[path] for path in stored) > MAX_TREE_BYTES:
        raise InfrastructureError(Fault.SETUP, f"{workdir} holds over 10 GB that no .gitignore leaves out")

    unread = set(stored)

    def contents() -> Iterator[Blob]:
        for file in sandbox.download(workdir, stored, limit=MAX_TREE_BYTES):
            unread.discard(file.path)
            yield file.path, file.content, file.executable, file.is_link

    commit, tree = Git.create(folder).commit_files(None, [], contents())
    # A service may have removed a file of its own meanwhile. Any other gap would switch `protect` off for good.
    if unread and administer(sandbox, _READABLE, stdin=join_paths([f"./{path}" for path in unread]), cwd=workdir):
        raise InfrastructureError(Fault.ENGINE, f"only part of {workdir} could be read from the sandbox")
    facts = {
        "commit": commit,
        "tree": tree,
        "agent_files": [path for path in found.written if is_agent_file(path)],
        "unstored": sorted(unstored | unread),
        "ignore_rules": {path: os.fsdecode(content) for path, content in rules.items()},
    }
    (folder / "facts.json").write_text(json.dumps(facts))
    (folder / "listing").write_bytes(found.listing.raw)
    (folder / "stored").write_bytes(join_paths([path for path in stored if path not in unread]))
