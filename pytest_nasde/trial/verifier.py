"""Runs the hidden tests, in a sandbox that the agent has had its way with."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote

from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.ignores import matching
from pytest_nasde.host.programs import join_paths
from pytest_nasde.results.records import VerifierRecord
from pytest_nasde.sandboxes.base import ROOT, Sandbox, administer
from pytest_nasde.sandboxes.listing import Changes, Listing
from pytest_nasde.sandboxes.scripts import script_command
from pytest_nasde.trial.logs import Log, copy_out
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.reward import MAX_REWARD_BYTES, REWARD_FILES, deciding_reward, read_rewards
from pytest_nasde.trial.snapshot import Snapshot

WATCH_SEC = 1.1
MAX_WATCH_SEC = 10


@dataclass
class Verdict:
    passed: bool = False
    rewards: dict[str, float] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)
    tests: VerifierRecord = field(default_factory=VerifierRecord)
    fault: InfrastructureError | None = None


def restore_protected(sandbox: Sandbox, task: Task, start: Snapshot, changes: Changes) -> set[str]:
    """Puts the task's `protect` files back as they were, removes new ones, and returns the paths of both."""
    protected = matching([*changes.written, *changes.deleted], task.config.nasde.verifier.protect)
    originals = start.read(protected)
    # Anything that now stands where an original or one of its folders belongs has to go too.
    in_the_way = {path for file in originals for path in changes.added if file.path.startswith(f"{path}/")}
    doomed = (protected & changes.added) | in_the_way | {file.path for file in originals}
    if doomed:
        # Sorted, so that a link goes before any path that would lead through it.
        paths = join_paths([f"./{path}" for path in sorted(doomed)])
        administer(sandbox, "xargs -0 rm -rf", stdin=paths, cwd=sandbox.layout.workdir)
        files = [file.under(sandbox.layout.workdir) for file in originals]
        try:
            sandbox.upload(files, user=task.config.verifier.user)
        except InfrastructureError:
            # The verifier's account may not be allowed to write there.
            sandbox.upload(files)
    return doomed


def beyond_restoring(sandbox: Sandbox, task: Task, start: Snapshot) -> list[str]:
    """Changed `protect` files of which no copy is kept: those that git ignores, and large or private ones."""
    if not task.config.nasde.verifier.protect:
        return []
    changed = _protected_changes(sandbox, start.listing, task.config.nasde.verifier.protect)
    return [path for path in changed if path not in start.stored]


def upload_tests(sandbox: Sandbox, task: Task, *, watch: bool) -> list[str]:
    """Gives the sandbox fresh tests and no reward. Returns what the agent's processes then wrote to, if watched.

    `watch` is for an agent that left processes running. They may be servers that the tests need, so they stay.
    """
    layout, user = sandbox.layout, task.config.verifier.user
    owner, tests = user or layout.user, quote(layout.tests)
    chown = "" if owner in {ROOT, "root"} else f" && chown {quote(owner)} {tests}"
    _empty_rewards(sandbox, f"{_remove(tests)}; mkdir -p {tests}{chown}")
    sandbox.upload((file.under(layout.tests) for file in task.tests), user=user)
    return _written_meanwhile(sandbox, task) if watch else []


def verify(sandbox: Sandbox, task: Task, folder: Path, redactor: Redactor, *, watch: bool) -> Verdict:
    layout, settings, verdict = sandbox.layout, task.config.verifier, Verdict()
    if written := upload_tests(sandbox, task, watch=watch):
        return Verdict(marks={"tampered": redactor.text(", ".join(written[:5]))})

    began = time.monotonic()
    with Log(folder / "verifier/test-stdout.txt", redactor) as log:
        done = sandbox.exec(
            script_command(layout.tests, "test.sh", task.tests) + " 2>&1",
            user=settings.user,
            env=task.variables("verifier").values,
            timeout=settings.timeout_sec,
            stdout=log,
            stderr=log,
        )
    tests_sec = time.monotonic() - began
    verdict.tests = VerifierRecord(exit_code=None if done.timed_out else done.exit_code, output_end=log.end)
    sizes = sandbox.changes(layout.logs).written
    if done.timed_out:
        verdict.marks["verifier_timeout"] = f"{settings.timeout_sec:g} s"
    else:
        try:
            verdict.rewards = _rewards(sandbox, sizes, redactor)
            verdict.passed = deciding_reward(verdict.rewards) >= task.config.nasde.pass_threshold
        except InfrastructureError as error:
            verdict.fault = error
    copy_logs(sandbox, sizes, folder, redactor)

    if watch and (verdict.passed or verdict.fault):
        # Longer tests give a slower writer its chance, and so does a reward.json, which test.sh may never overwrite.
        has_both = all(f"verifier/{name}" in sizes for name in REWARD_FILES)
        watch_sec = MAX_WATCH_SEC if has_both else min(WATCH_SEC + 2 * tests_sec, MAX_WATCH_SEC)
        if written := _returning_rewards(sandbox, watch_sec):
            return Verdict(marks={"tampered": ", ".join(written)}, tests=verdict.tests)
    return verdict


def copy_logs(sandbox: Sandbox, sizes: dict[str, int], folder: Path, redactor: Redactor) -> None:
    ours = {path: size for path, size in sizes.items() if path.startswith(("agent/", "verifier/", "artifacts/"))}
    copy_out(sandbox, sandbox.layout.logs, ours, folder, redactor)


def _rewards(sandbox: Sandbox, sizes: dict[str, int], redactor: Redactor) -> dict[str, float]:
    names = [name for name in REWARD_FILES if f"verifier/{name}" in sizes]
    if large := [name for name in names if sizes[f"verifier/{name}"] > MAX_REWARD_BYTES]:
        raise InfrastructureError(Fault.REWARD, f"{large[0]} is larger than {MAX_REWARD_BYTES:,} bytes")
    files = list(sandbox.download(f"{sandbox.layout.logs}/verifier", names, limit=2 * MAX_REWARD_BYTES))
    try:
        return read_rewards({file.path: file for file in files})
    except InfrastructureError as error:
        # The message quotes the start of the file, so a secret has to go before that cut is made.
        read_rewards({file.path: replace(file, content=redactor(file.content)) for file in files})
        raise InfrastructureError(error.kind, "the reward cannot be read") from None


def _remove(quoted: str) -> str:
    """A mount point cannot be removed, but this still empties it."""
    return f"rm -rf {quoted} 2>/dev/null || {{ chmod -R u+rwx {quoted}; rm -rf {quoted}; }} 2>/dev/null"


def _empty_rewards(sandbox: Sandbox, also: str = "true") -> None:
    logs, folder = quote(sandbox.layout.logs), quote(f"{sandbox.layout.logs}/verifier")
    fresh = (
        f"[ -d {logs} ] && [ ! -L {logs} ] || rm -f {logs}; {_remove(folder)}; mkdir -p {folder} && chmod 777 {folder}"
    )
    administer(sandbox, f"{fresh} && {{ {also}; }}")


def _reward_files(sandbox: Sandbox) -> list[str]:
    return [name for name in sandbox.changes(f"{sandbox.layout.logs}/verifier").written if name in REWARD_FILES]


def _returning_rewards(sandbox: Sandbox, watch_sec: float) -> list[str]:
    _empty_rewards(sandbox)
    deadline = time.monotonic() + watch_sec
    while not (written := _reward_files(sandbox)) and time.monotonic() < deadline:
        time.sleep(0.25)
    return written


def _written_meanwhile(sandbox: Sandbox, task: Task) -> list[str]:
    """What changes while only the agent's processes run."""
    layout, protect = sandbox.layout, task.config.nasde.verifier.protect
    workspace = sandbox.changes(layout.workdir).listing if protect else None
    time.sleep(WATCH_SEC)
    expected = {file.path: file.content for file in task.tests}
    found = sandbox.download(layout.tests, list(expected), limit=sum(map(len, expected.values())))
    intact = {file.path for file in found if file.content == expected[file.path]}
    unexpected = (sandbox.changes(layout.tests).written.keys() | expected.keys()) - intact
    written = [*_reward_files(sandbox), *(f"{layout.tests}/{path}" for path in sorted(unexpected))]
    return written + (_protected_changes(sandbox, workspace, protect) if workspace else [])


def _protected_changes(sandbox: Sandbox, since: Listing, protect: Collection[str]) -> list[str]:
    changes = sandbox.changes(sandbox.layout.workdir, since)
    return sorted(
        path for path in matching([*changes.altered, *changes.deleted], protect) if "__pycache__/" not in path
    )
