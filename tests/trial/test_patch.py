import shutil

from tests.rig.bench import git

WORK = r"""
printf '\0\1\2' > image.bin; chmod +x run.py; ln -s README.md link; rm gone.txt
mv package moved; rm was-file; mkdir was-file; echo x > was-file/inner
cp -p same.txt /tmp/same; echo bbb > same.txt; touch -r /tmp/same same.txt
echo x > 'a "quoted" \ name'; echo x > "$(printf 'two\nlines')"; echo x > żółć; echo x > ':(top)'; echo x > -rf
printf 'a\r\nb\r\n' > windows.txt
mkdir -p build deep/cache __pycache__; echo x > build/out; echo x > deep/cache/x; echo x > __pycache__/x.pyc
echo cache/ > deep/.gitignore
git add -A; git commit -qm 'The agent commits'
"""


def tree(folder):
    return {
        str(path.relative_to(folder)): str(path.readlink())
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def test_the_patch_rebuilds_the_agents_work(any_bench, tmp_path):
    start = {"run.py": "", "gone.txt": "x\n", "package/a.py": "a\n", "was-file": "x\n", "same.txt": "aaa\n"}
    any_bench.write({f"app/{name}": text for name, text in {**start, ".gitignore": "build/\n"}.items()})
    any_bench.write({"app/.gitattributes": "* text=auto\n"})
    any_bench.task()
    result = any_bench.play(WORK)

    patched = shutil.copytree(any_bench.root / "app", tmp_path / "patched")
    git(patched, "apply", result.trial.folder / "changes.patch")
    plain = ('a "quoted" \\ name', "two\nlines", "żółć", ":(top)", "-rf", "was-file/inner")
    assert tree(patched) == {
        **dict.fromkeys(plain, (b"x\n", 0)),
        ".gitattributes": (b"* text=auto\n", 0),
        ".gitignore": (b"build/\n", 0),
        "README.md": (b"An application.\n", 0),
        "deep/.gitignore": (b"cache/\n", 0),
        "image.bin": (b"\0\1\2", 0),
        "link": "README.md",
        "moved/a.py": (b"a\n", 0),
        "run.py": (b"", 0o100),
        "same.txt": (b"bbb\n", 0),
        "windows.txt": (b"a\r\nb\r\n", 0),
    }
    statuses = {change.path: change.status for change in result.record.changes}
    assert (statuses["gone.txt"], statuses["run.py"], statuses["link"]) == ("deleted", "modified", "added")


def test_an_agent_that_removes_the_workspace_fails(any_bench):
    any_bench.task()
    result = any_bench.play('cd /; rm -rf "$NASDE_WORKDIR"')
    assert result.record.outcome == "failed", result
    assert [(change.path, change.status) for change in result.record.changes] == [("README.md", "deleted")]
