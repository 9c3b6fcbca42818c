"""Takes files out of git repositories, without ever changing the user's own."""

import os
import posixpath
import re
import shutil
import stat
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_nasde.benchmark.files import LITTER, Stats, outside, within
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cached_folder, digest, machine_lock
from pytest_nasde.host.git import Git
from pytest_nasde.host.ignores import unignored
from pytest_nasde.host.run_state import scratch_folder

_FULL_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_remote(location: str) -> bool:
    return bool(re.match(r"[a-z+]+://|[^/\\:]{2,}:", location))


def without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", url)


def address(url: str) -> str:
    """Host and path alone, which the HTTPS and SSH forms of one repository share."""
    bare = re.sub(r"^(?:[a-z+]+://)?(?:[^/@]+@)?", "", url.lower()).replace(":", "/")
    return bare.rstrip("/").removesuffix(".git")


def remotes(folder: Path) -> list[str]:
    return sorted({without_login(word) for word in Git(folder).remotes() if is_remote(word)})


def fetch(url: str, ref: str) -> tuple[Path, str]:
    """Our copy of the remote repository, and the commit that `ref` names there now."""
    mirror = cached_folder("repositories", digest(url), Git.create)
    git = Git(mirror)
    with machine_lock("fetch", url):
        if _FULL_COMMIT.fullmatch(ref) and git.find_commit(ref):
            return mirror, ref
        try:
            git.fetch(url, [f"+{ref}:refs/pinned/{digest(ref)}"], whole=False)
            commit = git.find_commit(f"refs/pinned/{digest(ref)}")
        except InfrastructureError:
            # A short hash or `main~3` can only be found in the whole history.
            refs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
            # Our copy's HEAD says nothing about the remote's default branch.
            name = re.sub(r"^HEAD(?=[~^]|$)", "refs/pinned/default", ref)
            refs += ["+HEAD:refs/pinned/default"] if name != ref else []
            git.fetch(url, refs, whole=True)
            commit = git.find_commit(name)
    if commit is None:
        raise InfrastructureError(Fault.SETUP, f"{url} has no branch, tag or commit {ref!r}")
    return mirror, commit


@dataclass(frozen=True)
class Commit:
    repository: Path
    id: str
    origin: str
    subfolder: str = ""
    """Paths start here."""

    def entries(self) -> dict[str, str | None]:
        """Every path, with its commit if it is a submodule."""
        listed = Git(self.repository).entries(self.tree)
        return {path: name if kind == "commit" else None for path, (_, kind, name) in listed}

    def check_out(self, paths: Sequence[str], into: Path, *, with_lfs: bool = True) -> None:
        into.mkdir(parents=True, exist_ok=True)
        # Git LFS finds its server through the remote.
        remote = [f"remote.origin.url={self.origin}"] if is_remote(self.origin) else []
        git = Git(self.repository).using(*remote, GIT_LFS_SKIP_SMUDGE="0" if with_lfs else "1")
        # A subfolder's own tree lacks the rules above it.
        large = self.under_lfs(paths) if self.subfolder else []
        git.check_out(self.tree, outside(paths, large), into)
        if large:
            with scratch_folder() as scratch:
                git.check_out(self.id, [f"{self.subfolder}/{path}" for path in large], scratch)
                for path in large:
                    (into / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(scratch / self.subfolder / path, into / path)

    def under_lfs(self, paths: Sequence[str]) -> list[str]:
        """Those that any .gitattributes of the commit gives to Git LFS."""
        if not paths:
            return []
        git, by_full_path = Git(self.repository), {posixpath.join(self.subfolder, path): path for path in paths}
        rules = [path for path, _ in git.entries(self.id) if posixpath.basename(path) == ".gitattributes"]
        with scratch_folder() as scratch:
            git.check_out(self.id, rules, scratch)
            return [by_full_path[path] for path in Git.lent(scratch, scratch).under_lfs(list(by_full_path))]

    def export(self, into: Path, left_out: Collection[str] = ()) -> None:
        """Writes the files, with those of the submodules."""
        entries = self.entries()
        paths = outside(entries, left_out)
        self.check_out(paths, into)
        for path in paths:
            if (pinned := entries[path]) and (submodule := self.submodule(path, pinned)):
                submodule.export(into / path, within(left_out, path))

    def submodule(self, path: str, pinned: str) -> "Commit | None":
        """None if the commit does not say where it is from: then it is an empty folder in every clone."""
        path = posixpath.join(self.subfolder, path)
        checked_out = self.repository / path
        if (checked_out / ".git").exists() and Git(checked_out).find_commit(pinned):
            return Commit(checked_out, pinned, str(checked_out))
        if not (url := self._submodule_url(path)):
            return None
        if _is_elsewhere(self.origin) and not _is_elsewhere(url):
            raise InfrastructureError(Fault.SETUP, f"the remote source's submodule {path} names {url}, on this machine")
        try:
            return Commit(fetch(url, pinned)[0], pinned, url)
        except InfrastructureError as error:
            fix = "clone the source, name the clone instead, and " if is_remote(self.origin) else ""
            raise InfrastructureError(
                error.kind,
                f"the submodule {path} cannot be fetched from {url}; get access to it, or {fix}put a clone that has "
                f"its commit {pinned[:12]} at {path}\n{error}",
            ) from None

    @property
    def tree(self) -> str:
        return f"{self.id}:{self.subfolder}" if self.subfolder else self.id

    def _submodule_url(self, path: str) -> str | None:
        url = Git(self.repository).submodule_settings(path, self.id).get("url")
        if url is None or not url.startswith(("./", "../")):
            return url
        origin = self.origin if is_remote(self.origin) else Git(self.repository).origin() or self.origin
        found = re.fullmatch(r"([a-z+]+://[^/]*|[^/:]+:)?(.*)", origin)
        assert found
        return (found[1] or "") + posixpath.normpath(f"{found[2]}/{url}")


def working_files(folder: Path) -> Stats:
    """The folder's files as they are now, without what git would ignore or a `.env` that it does not track."""
    files = {}
    for path in dict.fromkeys(path.rstrip("/") for path in unignored(folder, (".env", *LITTER))):
        try:
            about = os.lstat(f"{folder}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISREG(about.st_mode) or stat.S_ISLNK(about.st_mode):
            files[path] = about
        elif Path(folder, path, ".git").exists():
            files |= {f"{path}/{inner}": own for inner, own in working_files(folder / path).items()}
    return files


def _is_elsewhere(location: str) -> bool:
    return is_remote(location) and not location.startswith("file:")
