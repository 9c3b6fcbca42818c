"""Looks through a source before any trial: for files of ours, and for parts that an agent would fail without."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from shlex import quote

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.files import outside, stat_files, walk, within
from pytest_nasde.benchmark.sources import outputs
from pytest_nasde.benchmark.sources.outputs import Kind
from pytest_nasde.benchmark.sources.repositories import Commit
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cache_dir, digest, write_atomically
from pytest_nasde.host.git import SUBMODULE_MODE, Git
from pytest_nasde.host.ignores import Checkout
from pytest_nasde.host.run_state import scratch_folder
from pytest_nasde.host.text import some


@dataclass(frozen=True)
class _Survey:
    outputs: list[str]
    submodules: dict[str, str]
    lfs_pointers: list[str]


def committed_outputs(commit: Commit, left_out: Collection[str], *, whole: bool = True) -> list[str]:
    """With `whole`, submodules and Git LFS files are fetched and looked through too, and a missing one raises."""
    survey = _remembered(commit, with_lfs=whole)
    found = list(survey.outputs)
    if not whole:
        return found
    if pointers := outside(survey.lfs_pointers, [*left_out, *found]):
        raise InfrastructureError(
            Fault.SETUP,
            f"{commit.origin} has Git LFS pointers in place of {some(pointers)}; "
            "install Git LFS, and run `git lfs install`",
        )
    for path in outside(survey.submodules, [*left_out, *found]):
        if submodule := commit.submodule(path, survey.submodules[path]):
            found += [f"{path}/{inner}" for inner in committed_outputs(submodule, within(left_out, path))]
    return found


def _remembered(commit: Commit, *, with_lfs: bool) -> _Survey:
    memo = cache_dir("digests") / digest("survey", outputs.RULES_VERSION, commit.tree, with_lfs)
    with suppress(FileNotFoundError, ValueError):
        return _Survey(**json.loads(memo.read_bytes()))
    survey = _survey(commit, with_lfs=with_lfs)
    # Git LFS may be installed by the next run.
    if not (with_lfs and survey.lfs_pointers):
        write_atomically(memo, json.dumps(asdict(survey)))
    return survey


def _survey(commit: Commit, *, with_lfs: bool) -> _Survey:
    """Git searches the commit, and only the files in doubt are written out."""
    entries = commit.entries()
    named = (path for path in entries if path.endswith((".gitattributes", *outputs.TELLTALE_ENDINGS)))
    holding = Git(commit.repository).holding(commit.tree, outputs.TELLTALE_TEXTS)
    with scratch_folder() as scratch:
        commit.check_out(sorted({*named, *holding}), scratch, with_lfs=with_lfs)
        kinds = outputs.read_kinds(scratch, stat_files(scratch, walk(scratch, skip=())))
    submodules = {path: pinned for path, pinned in entries.items() if pinned}
    return _Survey(outputs.own_outputs(entries, kinds), submodules, commit.under_lfs(_pointers(kinds)))


def gaps(folder: Path, kinds: Mapping[str, Kind], left_out: Collection[str] = ()) -> list[str]:
    """What a checkout lacks, with fixes. `kinds` are those of its files; nothing under `left_out` is missed."""
    return sorted(_gaps(Checkout.of(folder), outside(_pointers(kinds), left_out), left_out))


def enclosing_submodule(path: Path) -> list[str]:
    """The problem, if `path` is or lies in a submodule that is not initialised."""
    checkout = Checkout.of(next(place for place in (path, *path.parents) if place.is_dir()))
    is_empty = not any(walk(checkout.folder))
    return [_uninitialised(checkout, checkout.folder)] if is_empty and "./" in checkout.git.list_files() else []


def _pointers(kinds: Mapping[str, Kind]) -> list[str]:
    """One that .gitattributes does not give to Git LFS is a file like any other."""
    return [path for path, kind in kinds.items() if kind == "lfs pointer"]


def _gaps(checkout: Checkout, pointers: list[str], left_out: Collection[str]) -> Iterator[str]:
    folder, command = checkout.folder, f"git -C {quote(shown(checkout.top))}"
    # Only a folder with no repository that git will read has variables, and it has no index.
    index = [] if checkout.git.env else checkout.git.list_files("--stage", "-t")
    skipped = outside((entry.partition("\t")[2] for entry in index if entry.startswith("S")), left_out)
    if absent := [path for path in skipped if not os.path.lexists(f"{folder}/{path}")]:
        yield f"the sparse checkout {shown(folder)} lacks {some(absent)}; run `{command} sparse-checkout disable`"
    submodules = (entry.partition("\t")[2] for entry in index if entry.startswith(SUBMODULE_MODE, 2))
    for path in outside({*submodules} - {*absent}, left_out):
        inner = folder / path
        if (inner / ".git").exists():
            yield from _gaps(Checkout.of(inner), within(pointers, path), within(left_out, path))
            pointers = outside(pointers, [path])
        elif not _is_filled(checkout, inner) and _settings(checkout, inner).get("update") != "none":
            yield _uninitialised(checkout, inner)
    if unfetched := checkout.git.under_lfs(pointers):
        yield (
            f"{shown(folder)} has Git LFS pointers in place of {some(unfetched)}; install Git LFS, "
            f"and run `git lfs install && {command} lfs pull`"
        )


def _is_filled(checkout: Checkout, submodule: Path) -> bool:
    """With files that were copied there. Git lists none of them, so they are taken only from a subfolder."""
    return checkout.folder != checkout.top and submodule.is_dir() and any(walk(submodule))


def _settings(checkout: Checkout, submodule: Path) -> dict[str, str]:
    return Git(checkout.top).submodule_settings(submodule.relative_to(checkout.top).as_posix())


def _uninitialised(checkout: Checkout, submodule: Path) -> str:
    command, path = f"git -C {quote(shown(checkout.top))}", quote(submodule.relative_to(checkout.top).as_posix())
    fix = (
        f"run `{command} submodule update --init --recursive`"
        if _settings(checkout, submodule)
        else f".gitmodules has no entry for it, so clone it there, or run `{command} rm --cached {path}`"
    )
    return f"the submodule {shown(submodule)} is not initialised; {fix}"
