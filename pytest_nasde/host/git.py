"""Every git command that runs on the host.

GitPython reads trees, files, history and the diffs of commits. What writes or searches is a plain subprocess, and so is
what every run needs, such as pinning a source and making a trial's patch: those would pay for GitPython's import.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cached_folder
from pytest_nasde.host.programs import NO_PROMPT, join_paths, last_lines, run_program, split_paths
from pytest_nasde.host.run_state import scratch_folder

LINK_MODE, SUBMODULE_MODE = "120000", "160000"
LIST_OBJECTS = ("cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)")

Blob = tuple[str, bytes, bool, bool]
"""A file's path and content, whether it is executable, and whether it is a link."""

# For repositories of our own, where the user's settings must not change the result.
_NEUTRAL = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
    "GIT_DIFF_OPTS": "",
    **{f"GIT_{role}_NAME": "nasde" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "nasde@localhost" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2000-01-01T00:00:00Z" for role in ("AUTHOR", "COMMITTER")},
}
# Nor must they change what we read from theirs.
_PLAIN_DIFF = ("--no-renames", "--no-ext-diff", "--no-textconv", "--no-color", "--diff-algorithm=myers")
_PLAIN_LOG = ("-z", "--no-show-signature", "--encoding=UTF-8")
_PLAIN_CHECKOUT = (
    *("core.autocrlf=false", "core.eol=lf", "core.symlinks=true", "core.sparseCheckout=false"),
    *("core.splitIndex=false", "core.fsmonitor=false", f"core.hooksPath={os.devnull}"),
)
_BY_PATTERN = ("--extended-regexp", "-I", "-e")


@dataclass(frozen=True)
class Git:
    """Git in a folder. It keeps no process, so threads can share it."""

    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    settings: Sequence[str] = ()
    fault: Fault = Fault.SETUP
    timeout: float | None = None

    @classmethod
    def own(cls, folder: Path) -> Self:
        """A bare repository of ours."""
        return cls(folder, {**_NEUTRAL, "GIT_DIR": str(folder)})

    @classmethod
    def create(cls, folder: Path, *, bare: bool = True) -> Self:
        git = cls(folder, _NEUTRAL)
        git.run("init", "--quiet", "--template=", "--initial-branch=main", *["--bare"] * bare)
        return cls.own(folder) if bare else git

    @classmethod
    def lent(cls, folder: Path, top: Path, *, neutral: bool = True) -> Self:
        """Lends git's rules for ignoring and attributes to the files under `top`, which need be no repository."""
        return cls(folder, {**(_NEUTRAL if neutral else {}), "GIT_DIR": str(_empty()), "GIT_WORK_TREE": str(top)})

    @property
    def scratch(self) -> Path:
        """The temporary folder of an open pack."""
        return Path(self.env["GIT_OBJECT_DIRECTORY"])

    def using(self, *settings: str, **env: str) -> Self:
        return replace(self, settings=(*self.settings, *settings), env={**self.env, **env})

    def run(self, *arguments: str | Path, stdin: bytes | IO[bytes] = b"", accept: Sequence[int] = (0,)) -> bytes:
        argv = ["git", *(part for setting in self.settings for part in ("-c", setting)), *arguments]
        return run_program(
            argv, fault=self.fault, cwd=self.folder, env=self.env, stdin=stdin, timeout=self.timeout, accept=accept
        )

    # Refs, trees, files and history

    def top_level(self) -> Path:
        bare = _line(self.run("rev-parse", "--is-bare-repository")) == "true"
        return self.folder if bare else Path(_line(self.run("rev-parse", "--show-toplevel")))

    def find_commit(self, ref: str) -> str | None:
        name = f"{ref}^{{commit}}"
        return _line(self.run("rev-parse", "--verify", "--quiet", "--end-of-options", name, accept=(0, 1))) or None

    def entries(self, tree: str, only: Collection[str] | None = None) -> Iterator[tuple[str, list[str]]]:
        """The path of every file and submodule, with its mode, kind and id."""
        for line in split_paths(self.run("ls-tree", "-r", "-z", "--full-tree", tree)):
            about, _, path = line.partition("\t")
            if only is None or path in only:
                yield path, about.split()

    def paths(self, tree: str) -> list[str]:
        return split_paths(self._read("ls_tree", "-r", "-z", "--full-tree", "--name-only", tree))

    def files(self, tree: str, paths: Iterable[str]) -> Iterator[Blob]:
        """Those of the paths that are files of the tree."""
        if not (wanted := frozenset(paths)):
            return
        with self._reader() as reader:
            for path, (mode, kind, name) in self.entries(tree, wanted):
                if kind == "blob":
                    *_, size, content = reader.get_object_data(name)
                    if len(content) != size:
                        raise InfrastructureError(self.fault, f"git gave only part of {path} in {self.folder}")
                    yield path, content, mode == "100755", mode == LINK_MODE

    def history(self, *selection: str) -> Iterator[tuple[list[str], str, list[tuple[str, list[str], int, int]]]]:
        """For each commit: its id, date and parents; its message; and its edits against the first parent.

        An edit is a path, git's raw fields for it (modes, ids and status), and the numbers of added and removed lines.
        """
        layout = ("--format=%x00%H %cs %P%x00%B", "--raw", "--numstat", "--diff-merges=first-parent")
        # Each commit is an empty field, a heading and a message, then two raw fields and one count for each file.
        fields, at = self._read("log", *_PLAIN_LOG, *_PLAIN_DIFF, *layout, *selection, "--").split(b"\0"), 0
        while at + 2 < len(fields):
            heading, message, raw, edits = fields[at + 1], fields[at + 2], [], []
            at += 3
            while fields[at].lstrip(b"\n").startswith(b":"):
                raw.append((os.fsdecode(fields[at + 1]), fields[at].lstrip(b"\n:").decode().split()))
                at += 2
            for path, about in raw:
                added, removed = (0 if number == b"-" else int(number) for number in fields[at].split(b"\t")[:2])
                edits.append((path, about, added, removed))
                at += 1
            yield heading.decode().split(), message.decode(errors="replace"), edits

    def messages(self, span: str, most: int) -> list[str]:
        """Oldest first, without those of merges."""
        options = ("--format=%B", "--no-merges", "--reverse", f"--max-count={most}")
        return self._read("log", *_PLAIN_LOG, *options, span, "--").decode(errors="replace").split("\0")[:-1]

    def commit_diff(self, before: str, after: str, paths: Iterable[str]) -> bytes:
        return self._read("diff_tree", "-p", *_PLAIN_DIFF, before, after, "--", *map(literal, paths))

    def holding(self, tree: str, texts: Iterable[str]) -> list[str]:
        """The files in which one of the texts occurs."""
        search = ("--text", "--fixed-strings", "--no-recurse-submodules", "-f", "-")
        return self._files_found(tree, search, stdin=os.fsencode("\n".join(texts)))

    def matching_files(self, tree: str, pattern: str, pathspec: str) -> list[str]:
        """The text files in which the extended regular expression matches."""
        return self._files_found(tree, (*_BY_PATTERN, pattern), pathspec)

    def matching_lines(self, tree: str, pattern: str, paths: Iterable[str], most_bytes: int) -> bytes:
        """Each as `path:number:text`."""
        options = ("--line-number", "--no-color", *_BY_PATTERN, pattern)
        found = self.run("grep", *options, tree, "--", *map(literal, paths), accept=(0, 1))
        return re.sub(rb"(?m)^%s:" % re.escape(tree.encode()), b"", found[:most_bytes])

    def all_objects(self) -> list[str]:
        return self.run(*LIST_OBJECTS).decode().split()

    # Settings, remotes and working files

    def remotes(self) -> list[str]:
        """Their names and addresses, mixed."""
        return self.run("remote", "--verbose", accept=(0, 128)).decode(errors="replace").split()

    def origin(self) -> str:
        return _line(self.run("config", "remote.origin.url", accept=(0, 1)))

    def submodule_settings(self, path: str, commit: str | None = None) -> dict[str, str]:
        source = f"--blob={commit}:.gitmodules" if commit else "--file=.gitmodules"
        listed = split_paths(self.run("config", "-z", source, "--list", accept=(0, 128)))
        values = dict(entry.partition("\n")[::2] for entry in listed)
        section = next((key[:-5] for key, value in values.items() if key.endswith(".path") and value == path), None)
        return {key.rpartition(".")[2]: value for key, value in values.items() if key.rpartition(".")[0] == section}

    def fetch(self, url: str, refs: Sequence[str], *, whole: bool) -> None:
        """With `whole` the history comes too, and otherwise only the newest commits."""
        unshallow = ["--unshallow"] if (self.folder / "shallow").exists() else []
        options = ["--prune", "--update-head-ok", *unshallow] if whole else ["--no-tags", "--depth=1"]
        self.run("fetch", "--quiet", *options, "--", url, *refs)

    def work_tree(self) -> Path:
        """Of no use if git refuses the repository: one of another user's, or a worktree whose main folder is gone."""
        return Path(_line(self.run("rev-parse", "--show-toplevel", accept=(0, 128))))

    def list_files(self, *options: str) -> list[str]:
        return split_paths(self.run("ls-files", "-z", *options))

    def exclude_files(self) -> list[Path]:
        """The user's, then the clone's."""
        default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
        users = self.run("config", "--type=path", f"--default={default}", "core.excludesFile")
        return [self.folder / _line(path) for path in (users, self.run("rev-parse", "--git-path", "info/exclude"))]

    def check_ignore(self, paths: Sequence[str], *, verbose: bool) -> list[str]:
        git, options = self.using("core.ignoreCase=false", GIT_FLUSH="0"), ["--no-index", *["--verbose"] * verbose]
        return split_paths(git.run("check-ignore", *options, "--stdin", "-z", stdin=join_paths(paths), accept=(0, 1)))

    def under_lfs(self, paths: Sequence[str]) -> list[str]:
        """Those that .gitattributes gives to Git LFS."""
        said = split_paths(self.run("check-attr", "--stdin", "-z", "filter", stdin=join_paths(paths))) if paths else []
        return sorted(path for path, value in zip(said[::3], said[2::3], strict=True) if value == "lfs")

    def check_out(self, tree: str, paths: Sequence[str], into: Path) -> None:
        """Leaves the repository as it is. `git archive` would drop what is marked export-ignore."""
        env = {"GIT_DIR": _line(self.run("rev-parse", "--absolute-git-dir")), "GIT_WORK_TREE": str(into)}
        with scratch_folder() as scratch:
            git = replace(self, folder=into).using(*_PLAIN_CHECKOUT, **env, GIT_INDEX_FILE=f"{scratch}/index")
            git.run("read-tree", tree)
            git.run("checkout-index", "--force", "-z", "--stdin", stdin=join_paths(paths))

    # Repositories of our own

    def commit_everything(self) -> None:
        # One pack instead of a file per object, which every copy of the tree would have to repeat.
        self.using("core.bigFileThreshold=1", "core.compression=1").run("add", "--all", "--force")
        quiet = self.using("gc.auto=0", "maintenance.auto=false", "core.logAllRefUpdates=false")
        quiet.run("commit", "--quiet", "--allow-empty", "--message=Initial commit")
        self.run("config", "user.name", "nasde")
        self.run("config", "user.email", "nasde@localhost")

    def commit_files(self, parent: str | None, deleted: Iterable[str], files: Iterable[Blob]) -> tuple[str, str]:
        """Makes a commit that no ref points to. Gives its id, and its tree's."""
        with tempfile.TemporaryFile() as stream:
            stream.write(b"commit refs/heads/scratch\nmark :1\ncommitter nasde <nasde@localhost> 0 +0000\ndata 0\n")
            stream.write(f"from {parent}\n".encode() if parent else b"")
            stream.writelines(b"D %s\n" % _quoted(path) for path in deleted)
            for path, content, executable, is_link in files:
                mode = b"120000" if is_link else b"100755" if executable else b"100644"
                stream.writelines([b"M %s inline %s\ndata %d\n" % (mode, _quoted(path), len(content)), content])
            stream.write(b'\nget-mark :1\nls :1 ""\nreset refs/heads/scratch\n\n')
            stream.seek(0)
            git = self.using("pack.compression=1", "fastimport.unpackLimit=0", "core.fsync=none")
            git = git.using("core.ignoreCase=false", "core.protectNTFS=false", "core.protectHFS=false")
            commit, _, _, tree = git.run("fast-import", "--quiet", "--depth=0", stdin=stream).decode().split()
        return commit, tree

    def changed(self, before: str, after: str) -> dict[str, str]:
        """A, D, M or T, by path."""
        listed = split_paths(self.run("diff-tree", "-r", "--no-renames", "-z", "--name-status", before, after))
        return dict(zip(listed[1::2], listed[::2], strict=True))

    def write_patch(self, before: str, after: str, target: Path) -> None:
        self.run("diff-tree", "-r", "--no-renames", "--patch", "--binary", f"--output={target}", before, after)

    def readable_diff(self, before: str, after: str, pathspecs: Iterable[str]) -> bytes:
        """Renames are shown as such, and binary files only by name."""
        return self.run("diff-tree", "-r", "--patch", "--find-renames", before, after, "--", *pathspecs)

    def content(self, tree: str, path: str) -> bytes:
        return self._read("cat_file", "blob", f"{tree}:{path}")

    def edited(self, tree: str, *, without: Collection[str] = (), patch: Path | None = None) -> str:
        """The tree less these paths, and then with the patch applied. The index holds it afterwards."""
        self.run("read-tree", tree)
        if without:
            removals = [f"0 {'0' * len(tree)}\t{path}" for path in without]
            self.run("update-index", "-z", "--index-info", stdin=join_paths(removals))
        if patch and patch.stat().st_size:
            self.run("apply", "--cached", "--whitespace=nowarn", patch.absolute())
        return _line(self.run("write-tree"))

    def add(self, path: str, content: bytes) -> str:
        """Puts a file in the index, and gives the tree that this makes."""
        blob = _line(self.run("hash-object", "-w", "--stdin", stdin=content))
        self.run("update-index", "--add", "--replace", "--cacheinfo", f"100644,{blob},{path}")
        return _line(self.run("write-tree"))

    def write_without_links(self, tree: str, into: Path) -> None:
        with scratch_folder() as scratch:
            git = self.using("core.symlinks=false", GIT_INDEX_FILE=f"{scratch}/index", GIT_WORK_TREE=str(into))
            git.run("read-tree", "--reset", "-u", tree)

    def _files_found(self, tree: str, search: Sequence[str], *pathspecs: str, stdin: bytes = b"") -> list[str]:
        options = ("--files-with-matches", "-z", "--no-color", *search)
        found = self.run("grep", *options, tree, "--", *pathspecs, stdin=stdin, accept=(0, 1))
        return [path[len(tree) + 1 :] for path in split_paths(found)]

    @contextmanager
    def _reader(self) -> Iterator[Any]:
        if not shutil.which("git"):
            raise InfrastructureError(Fault.SETUP, "cannot run git: git was not found")
        from pytest_nasde.host.gitpython import Reader

        reader = Reader(self.folder.absolute())
        reader.update_environment(**NO_PROMPT, **self.env)
        try:
            yield reader
        except (ValueError, BrokenPipeError) as error:
            raise InfrastructureError(self.fault, f"git cannot read an object in {self.folder}: {error}") from None
        finally:
            # Ends the `cat-file` process that GitPython keeps.
            reader.clear_cache()

    def _read(self, command: str, *arguments: str) -> bytes:
        raw = {"with_exceptions": False, "stdout_as_string": False, "strip_newline_in_stdout": False}
        with self._reader() as reader:
            code, output, said = getattr(reader, command)(*arguments, with_extended_output=True, **raw)
        if code:
            raise InfrastructureError(self.fault, last_lines(os.fsencode(said)) or f"git exited {code}")
        return bytes(output)


@contextmanager
def open_pack(pack: Path, fault: Fault = Fault.SETUP, timeout: float | None = None) -> Iterator[Git]:
    """A stored starting tree, to edit and compare. New objects and the index go to a temporary folder."""
    with scratch_folder() as scratch:
        (scratch / "pack").mkdir()
        for suffix in (".pack", ".idx"):
            (scratch / f"pack/pack-start{suffix}").symlink_to(pack.absolute().with_suffix(suffix))
        env = {"GIT_OBJECT_DIRECTORY": str(scratch), "GIT_INDEX_FILE": f"{scratch}/index"}
        git = Git.own(_empty()).using("core.quotePath=false", "core.protectNTFS=false", **env)
        yield replace(git, fault=fault, timeout=timeout)


def literal(path: str) -> str:
    """A pathspec for this path alone."""
    return f":(literal){path}"


def _empty() -> Path:
    return cached_folder("git", "empty", Git.create)


def _line(output: bytes) -> str:
    return os.fsdecode(output).rstrip("\n")


def _quoted(path: str) -> bytes:
    return b'"%s"' % re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
