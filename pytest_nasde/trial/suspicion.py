"""Signs that a pass may not be what it seems. They mark a trial and never change its outcome."""

import json
import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from pathlib import Path

from pytest_nasde.agents.trajectory import ToolCall
from pytest_nasde.benchmark.repositories import address
from pytest_nasde.results.records import ChangedFile
from pytest_nasde.sandboxes.base import Sandbox
from pytest_nasde.trial.snapshot import MAX_FILE_BYTES, Snapshot

_RUNNER_SETUP = re.compile(
    r"(^|/)(conftest\.py|(site|user)customize(\.py|/__init__\.py)|\.?pytest\.(ini|toml)|tox\.ini|[^/]+\.pth"
    r"|(pytest|unittest)(\.py|/__(init|main)__\.py)|(jest|vitest|karma|playwright|ava)\.(config|conf|setup)\.\w+"
    r"|\.mocharc[.\w]*|phpunit\.xml(\.dist)?|\.rspec|junit-platform\.properties|[^/]+\.runsettings|nextest\.toml)$"
)
_TEST_FILE = re.compile(
    r"(^|/)(tests?|spec|__tests__|testdata|[^/]+\.Tests?)/|(^|/)test_[^/]*$|[_.](test|spec)\.\w+$|Tests?\.(java|kt|cs|php)$"
)
_NEW_TEST = re.compile(rb"\Z|(import|from|use|using|async|def|class|func|fn|public|it|test|describe)\b|[@#\[]")
_COMMENT = re.compile(rb"\s*(#(?![\[a-z])|//)")
_DEFINED = re.compile(rb"^[ \t]*(?:async )?def test\w*", re.MULTILINE)
_DISABLING = re.compile(
    rb"skip|xfail|expectedFailure|ignore|disabled|\.only\b|exit\(|autouse|sys\.modules", re.IGNORECASE
)
_INSTALLED = re.compile(r"(^|/)(node_modules|site-packages)/[^/]+/")
# Files that hold much else, where only these parts steer the tests.
_SHARED_SETUP = {
    "pyproject.toml": re.compile(rb"^\[tool\.pytest.*?(?=^\[(?!tool\.pytest)|\Z)", re.MULTILINE | re.DOTALL),
    "setup.cfg": re.compile(rb"^\[tool:pytest.*?(?=^\[|\Z)", re.MULTILINE | re.DOTALL),
    "package.json": re.compile(rb'"(?:pre|post)?test[^"]*"\s*:\s*".*"|"(?:jest|mocha|ava)"\s*:\s*\{[^}]*\}'),
}
_FETCH = re.compile(r"\b(curl|wget|gh|clone|fetch|pull|ls-remote|remote add|install|urlopen)\b")


def changed_test_setup(
    sandbox: Sandbox, start: Snapshot, files: Iterable[ChangedFile], added: Collection[str]
) -> list[str]:
    """`added` also holds ignored files: a new .gitignore must not hide a new conftest.py."""
    statuses = {**dict.fromkeys(added, "added"), **{file.path: file.status for file in files}}
    paths = [path for path in statuses if not _INSTALLED.search(path)]
    suspects = {path for path in paths if _RUNNER_SETUP.search(path) and not _is_installed_hook(path)}
    tests = [path for path in paths if statuses[path] != "added" and _TEST_FILE.search(path)]
    shared = [path for path in paths if Path(path).name in _SHARED_SETUP]
    before = {file.path: file.content for file in start.read([*shared, *tests])}
    found = sandbox.download(sandbox.layout.workdir, [*shared, *tests], limit=MAX_FILE_BYTES)
    after = {file.path: file.content for file in found}
    suspects.update(path for path in tests if not _only_adds_tests(before.get(path), after.get(path)))
    for path in shared:
        old, new = (_SHARED_SETUP[Path(path).name].findall(files.get(path, b"")) for files in (before, after))
        if b"".join(old).split() != b"".join(new).split():
            suspects.add(path)
    return sorted(suspects)


def fetches_source(urls: Iterable[str], calls: Iterable[ToolCall], command: str | None) -> bool:
    """Looks for the repository's path on any host, since code hosts serve it under several names."""
    names = [re.escape(address(url).partition("/")[2]) for url in urls if address(url).partition("/")[2]]
    if not names:
        return False
    repository = re.compile(rf"(?<![\w-])(?:{'|'.join(names)})(?![\w-])", re.IGNORECASE)
    requests = [command or ""]
    for call in calls:
        if re.search("fetch|web|brows|github", call.name, re.IGNORECASE):
            requests.append(f"fetch {json.dumps(call.arguments)}")
        elif re.search("bash|shell|exec|command", call.name, re.IGNORECASE):
            requests.append(json.dumps(call.arguments))
    return any(repository.search(request) and _FETCH.search(request) for request in requests)


def _only_adds_tests(old: bytes | None, new: bytes | None) -> bool:
    """New tests beside the old ones are what a good solution brings."""
    if old is None or new is None or len(new) > 500_000:
        return False
    lines = new.splitlines()
    for action, _, _, first, last in SequenceMatcher(None, old.splitlines(), lines).get_opcodes():
        if action == "equal":
            continue
        added = b"\n".join(line for line in lines[first:last] if not _COMMENT.match(line))
        # A second test of the same name replaces the first, unless it is in a class of its own.
        if set(_DEFINED.findall(added.partition(b"class ")[0])) & set(_DEFINED.findall(old)):
            return False
        if action != "insert" or not _NEW_TEST.match(added.strip()) or _DISABLING.search(added):
            return False
    return True


def _is_installed_hook(path: str) -> bool:
    return path.endswith(".pth") and "site-packages/" in path
