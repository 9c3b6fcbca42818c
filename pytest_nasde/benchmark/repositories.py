"""Takes files out of git repositories, without ever changing the user's own."""

import os
import posixpath
import re
from pathlib import Path

from pytest_nasde.benchmark.files import LITTER
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cached_folder, digest, machine_lock
from pytest_nasde.host.programs import NEUTRAL_GIT, empty_repository, git, git_line, init_repository, split_paths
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
    listed = git(folder, "remote", "--verbose", accept=(0, 128)).decode(errors="replace")
    return sorted({without_login(word) for word in listed.split() if is_remote(word)})


def top_level(folder: Path) -> Path:
    bare = git_line(folder, "rev-parse", "--is-bare-repository") == "true"
    return folder if bare else Path(git_line(folder, "rev-parse", "--show-toplevel"))


def find_commit(repository: Path, ref: str) -> str | None:
    command = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    return git(repository, *command, accept=(0, 1)).decode().strip() or None


def fetch(url: str, ref: str) -> tuple[Path, str]:
    """Our copy of the remote repository, and the commit that `ref` names there now."""
    mirror = cached_folder("repositories", digest(url), lambda folder: init_repository(folder, "--bare"))
    with machine_lock("fetch", url):
        if _FULL_COMMIT.fullmatch(ref) and find_commit(mirror, ref):
            return mirror, ref
        try:
            git(mirror, "fetch", "--quiet", "--no-tags", "--depth=1", "--", url, f"+{ref}:refs/pinned/{digest(ref)}")
            commit = find_commit(mirror, f"refs/pinned/{digest(ref)}")
        except InfrastructureError:
            # A short hash or `main~3` can only be found in the whole history.
            depth = ["--unshallow"] if (mirror / "shallow").exists() else []
            refs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]
            # Our copy's HEAD says nothing about the remote's default branch.
            name = re.sub(r"^HEAD(?=[~^]|$)", "refs/pinned/default", ref)
            refs += ["+HEAD:refs/pinned/default"] if name != ref else []
            git(mirror, "fetch", "--quiet", "--prune", "--update-head-ok", *depth, "--", url, *refs)
            commit = find_commit(mirror, name)
    if commit is None:
        raise InfrastructureError(Fault.SETUP, f"{url} has no branch, tag or commit {ref!r}")
    return mirror, commit


def export(repository: Path, commit: str, into: Path, origin: str, subfolder: str = "") -> None:
    """Writes the commit's files, with its submodules. `git archive` would drop what is marked export-ignore."""
    into.mkdir(parents=True, exist_ok=True)
    tree = f"{commit}:{subfolder}"
    with scratch_folder() as scratch:
        git_dir = git_line(repository, "rev-parse", "--absolute-git-dir")
        env = {"GIT_DIR": git_dir, "GIT_WORK_TREE": str(into), "GIT_INDEX_FILE": f"{scratch}/index"}
        settings = ("autocrlf=false", "sparseCheckout=false", "splitIndex=false", "fsmonitor=false", "symlinks=true")
        options = [part for setting in settings for part in ("-c", f"core.{setting}")]
        options += ["-c", "core.eol=lf", "-c", f"core.hooksPath={os.devnull}"]
        if is_remote(origin):
            # Git LFS finds its server through the remote.
            options += ["-c", f"remote.origin.url={origin}"]
        git(into, *options, "read-tree", tree, env=env)
        git(into, *options, "checkout-index", "--all", "--force", env=env)
    for entry in split_paths(git(repository, "ls-tree", "-r", "-z", "--full-tree", tree)):
        details, _, path = entry.partition("\t")
        if details.startswith("160000"):
            _export_submodule(repository, commit, posixpath.join(subfolder, path), details[-40:], into / path, origin)


def working_files(folder: Path) -> list[str]:
    """The folder's files as they are now, without what git would ignore or a `.env` that it does not track."""
    own_repository = (folder / ".git").exists()
    env = None if own_repository else {**NEUTRAL_GIT, "GIT_DIR": str(empty_repository()), "GIT_WORK_TREE": str(folder)}
    excluded = [f"--exclude={name}" for name in (".env", *LITTER)]
    paths = []
    listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *excluded, env=env)
    for path in dict.fromkeys(path.rstrip("/") for path in split_paths(listed)):
        full = f"{folder}/{path}"
        if os.path.isfile(full) or os.path.islink(full):  # noqa: PTH113, PTH114 - pathlib is slow on 50,000 files
            paths.append(path)
        elif Path(full, ".git").exists():
            paths += [f"{path}/{inner}" for inner in working_files(Path(full))]
    return paths


def _export_submodule(parent: Path, parent_commit: str, path: str, commit: str, into: Path, origin: str) -> None:
    checked_out = parent / path
    if (checked_out / ".git").exists() and find_commit(checked_out, commit):
        export(checked_out, commit, into, str(checked_out))
    elif url := _submodule_url(parent, parent_commit, path, origin):
        if _is_elsewhere(origin) and not _is_elsewhere(url):
            raise InfrastructureError(Fault.SETUP, f"the remote source's submodule {path} names {url}, on this machine")
        export(fetch(url, commit)[0], commit, into, url)


def _is_elsewhere(location: str) -> bool:
    return is_remote(location) and not location.startswith("file:")


def _submodule_url(parent: Path, commit: str, path: str, origin: str) -> str | None:
    listed = git(parent, "config", "-z", "--blob", f"{commit}:.gitmodules", "--list", accept=(0, 128))
    settings = dict(entry.partition("\n")[::2] for entry in split_paths(listed))
    section = next((key[:-5] for key, value in settings.items() if key.endswith(".path") and value == path), None)
    url = settings.get(f"{section}.url")
    if url is None or not url.startswith(("./", "../")):
        return url
    if not is_remote(origin):
        origin = git(parent, "config", "remote.origin.url", accept=(0, 1)).decode().strip() or origin
    found = re.fullmatch(r"([a-z+]+://[^/]*|[^/:]+:)?(.*)", origin)
    assert found
    return (found[1] or "") + posixpath.normpath(f"{found[2]}/{url}")
