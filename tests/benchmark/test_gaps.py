"""A source that lacks part of its repository stops the run before any trial."""

import shutil
import subprocess
from pathlib import Path

import pytest

from pytest_nasde.benchmark.equipment.referenced import referenced_files
from pytest_nasde.benchmark.files import LITTER
from pytest_nasde.errors import ConfigError
from tests.rig.bench import commit, git, passes_if, write
from tests.rig.parts import IMAGE, require

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"
UNDER_LFS = {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"}


@pytest.fixture(autouse=True)
def without_the_machines_git_lfs(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def add_tasks(bench, condition="true", **sources):
    for name, source in sources.items():
        source = {key: str(value) for key, value in source.items()}
        bench.task(name, test=passes_if(condition), nasde={"source": {"path": None, **source}})


def refusals(bench):
    """By task."""
    result = bench.run("nop")
    assert (result.code, result.trials) == (4, []), result
    return {text.partition("/")[0]: text for text in result.output.split("  - tasks/")[1:]}


def follow_advice(bench, message):
    env = ["env", "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=protocol.file.allow", "GIT_CONFIG_VALUE_0=always"]
    subprocess.run([*env, "sh", "-c", message.split("`")[1]], cwd=bench.root, check=True, capture_output=True)


@pytest.fixture
def clone(tmp_path):
    """Its submodule app/lib, which has the submodule inner, is not initialised."""
    commit(tmp_path / "inner", {"code": ""})
    for name, submodule, place in (("lib", "inner", "inner"), ("origin", "lib", "app/lib")):
        commit(tmp_path / name, {"app/code": "", "other/code": ""})
        git(tmp_path / name, "submodule", "--quiet", "add", f"../{submodule}", place)
        commit(tmp_path / name, {})
    git(tmp_path, "clone", "--quiet", "origin", "the clone")
    return tmp_path / "the clone"


def test_an_uninitialised_submodule_is_named_with_a_fix_that_works(any_bench, clone):
    lib = clone / "app/lib"
    add_tasks(
        any_bench,
        "find . -name code | grep -q .",
        whole={"git": clone, "ref": ""},
        around={"path": clone / "app"},
        itself={"path": lib},
        within={"path": lib / "app"},
        repository={"git": lib},
        beside={"path": clone / "other"},
    )
    found = refusals(any_bench)
    assert found.keys() == {"whole", "around", "itself", "within", "repository"}
    assert all("app/lib is not initialised" in message for message in found.values())
    git(clone, "submodule", "--quiet", "update", "--init")
    nested = refusals(any_bench)
    assert nested.keys() == {"whole", "around", "itself"}
    assert all("app/lib/inner is not initialised" in message for message in nested.values())
    follow_advice(any_bench, found["whole"])
    assert any_bench.run("nop").code == 0


def test_a_submodule_that_no_clone_gets_or_that_is_left_out_is_not_missed(bench, clone):
    git(clone, "config", "--file=.gitmodules", "submodule.app/lib.update", "none")
    git(clone, "add", ".gitmodules")
    bench.root = clone / "bench"
    bench.configure()
    git(clone, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},bench/more")
    add_tasks(bench, task={"path": clone})
    assert bench.run("nop").code == 0
    git(clone, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},stray")
    follow_advice(bench, refusals(bench)["task"])
    assert bench.run("nop").code == 0


def test_a_ref_whose_submodule_cannot_be_fetched_is_named(any_bench, clone, tmp_path):
    shutil.move(tmp_path / "lib", tmp_path / "moved")
    add_tasks(any_bench, "[ -e app/lib/inner/code ]", local={"git": clone}, url={"git": (tmp_path / "origin").as_uri()})
    found = refusals(any_bench)
    assert found.keys() == {"local", "url"}
    assert all("the submodule app/lib cannot be fetched" in message for message in found.values())
    git(clone, "clone", "--quiet", "--recurse-submodules", "../moved", "app/lib")
    assert any_bench.run("nop", "-k", "not url").record.outcome == "passed"


def test_a_dockerfile_that_clones_for_itself_needs_no_submodule_here(docker_bench, clone, tmp_path):
    shutil.rmtree(tmp_path / "lib")
    files = {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\n"}
    docker_bench.task(files=files, nasde={"local": None, "source": {"path": None, "git": clone.as_uri()}})
    assert docker_bench.run("oracle").record.outcome == "passed"


def test_a_sparse_checkout_is_named(any_bench, tmp_path):
    commit(top := tmp_path / "top", {"app/code": "", "lib/code": ""})
    git(top, "sparse-checkout", "set", "--sparse-index", "app")
    add_tasks(
        any_bench, "[ -e code -o -e lib/code ]", whole={"path": top}, part={"path": top / "app"}, ref={"git": top}
    )
    found = refusals(any_bench)
    assert (list(found), "lacks lib/code" in found["whole"]) == (["whole"], True)
    follow_advice(any_bench, found["whole"])
    assert any_bench.run("nop").code == 0


def test_lfs_pointers_are_named_unless_they_are_plain_files(any_bench, tmp_path):
    commit(top := tmp_path / "top", {**UNDER_LFS, "app/data.bin": POINTER, "tests/pointer.txt": POINTER})
    download = write(tmp_path / "download", {**UNDER_LFS, "data.bin": POINTER})
    sources = {"whole": top, "part": top / "app", "download": download, "plain": top / "tests"}
    add_tasks(any_bench, ref={"git": top}, **{name: {"path": path} for name, path in sources.items()})
    found = refusals(any_bench)
    assert found.keys() == {"whole", "part", "download", "ref"}
    assert all("data.bin; install Git LFS" in message for message in found.values())


def test_with_git_lfs_the_files_come_whole_and_a_report_among_them_stays_out(bench, tmp_path, monkeypatch):
    require(None if shutil.which("git-lfs") else "git-lfs is not installed")
    monkeypatch.setenv("HOME", str(write(tmp_path / "home", {})))
    git(tmp_path, "lfs", "install", "--skip-repo")
    report = Path(__file__).with_name("released_outputs").joinpath("report.html").read_bytes()
    commit(tmp_path / "origin", {**UNDER_LFS, "data.bin": "whole", "report.bin": report})
    git(tmp_path, "lfs", "uninstall", "--skip-repo")
    git(tmp_path, "clone", "--quiet", "origin", top := tmp_path / "top")
    sources = {"tree": {"path": top}, "ref": {"git": top}, "url": {"git": (tmp_path / "origin").as_uri()}}
    add_tasks(bench, "grep -q whole data.bin && [ ! -e report.bin ]", **sources)
    found = refusals(bench)
    assert found.keys() == sources.keys()
    follow_advice(bench, found["tree"])
    assert bench.run("nop").code == 0


def test_a_subfolder_at_a_ref_follows_the_roots_rules_for_git_lfs_and_no_others(tmp_path, monkeypatch):
    require(None if shutil.which("git-lfs") else "git-lfs is not installed")
    monkeypatch.setenv("HOME", str(write(tmp_path / "home", {})))
    git(tmp_path, "lfs", "install", "--skip-repo")
    rules = UNDER_LFS[".gitattributes"] + "*.md eol=crlf\n"
    commit(top := tmp_path / "top", {".gitattributes": rules, "skill/data/model.bin": "whole", "skill/SKILL.md": "a\n"})
    git(tmp_path, "lfs", "uninstall", "--skip-repo")
    with pytest.raises(ConfigError, match=r"data/model\.bin; install Git LFS"):
        referenced_files(top / "skill", "HEAD", LITTER, "here")
    git(tmp_path, "lfs", "install", "--skip-repo")
    files = referenced_files(top / "skill", "HEAD", LITTER, "here")
    assert {file.path: file.content for file in files} == {"data/model.bin": b"whole", "SKILL.md": b"a\n"}


def test_a_plugin_or_skill_with_a_gap_is_refused(clone, tmp_path):
    commit(tmp_path / "large", {**UNDER_LFS, "model.bin": POINTER})
    for folder, ref, problem in (
        (clone / "app", "", "app/lib is not initialised"),
        (clone / "app/lib/skills", "", "app/lib is not initialised"),
        (tmp_path / "large", "", "model.bin; install Git LFS"),
        (tmp_path / "large", "HEAD", "model.bin; install Git LFS"),
    ):
        with pytest.raises(ConfigError, match=problem):
            referenced_files(folder, ref, LITTER, "here")
