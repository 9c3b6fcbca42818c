"""What makes two trials alike: their fingerprints, and the circumstances that this machine added."""

import hmac
import os
import pickle
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from urllib.parse import urlsplit

from pytest_nasde.agents.base import Agent, Plan
from pytest_nasde.agents.registry import agent_name
from pytest_nasde.benchmark.files import content_digest, files_digest, stat_files, walk
from pytest_nasde.benchmark.fingerprints import task_fingerprint
from pytest_nasde.benchmark.sources.starting_tree import JOB_HOMES, pin_source
from pytest_nasde.benchmark.variables import Expanded
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cache_dir, cached_folder, digest
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.results.records import Fingerprints, TrialRecord
from pytest_nasde.sandboxes.base import BuildsOnImages, SandboxRequest, ShowsHost
from pytest_nasde.sandboxes.docker.compose.variables import compose_variables
from pytest_nasde.trial.spec import TrialSpec

_HOST_FILES = Key[str]("host files")
_CODE = Key[str]("agent code")
# These say who pays, and are renewed all the time.
_CREDENTIAL = re.compile(
    r"((API|ACCESS|SECRET|PRIVATE)_?KEY(_ID)?|TOKEN|SECRET|PASSWORD|CREDENTIALS|(^|_)PAT)$", re.IGNORECASE
)
_MAX_HASHED_BYTES = 10_000_000


def fingerprints_of(spec: TrialSpec, plan: Plan) -> Fingerprints:
    task, run, sandboxes = spec.task, spec.run, spec.sandboxes
    source, images = pin_source(task, run), dict[str, str]()
    if isinstance(sandboxes, BuildsOnImages):
        for part in (part for part in task.parts if part is task or part.context):
            request = SandboxRequest(part, None if part.context else source, run, 0, job=spec.job.folder)
            images |= sandboxes.base_images(request)
    return Fingerprints(
        task=task_fingerprint(task, source, sandboxes.name, run),
        configuration=configuration_fingerprint(spec.variant, spec.agent, plan),
        base_images=images,
        circumstances=_circumstances(spec, plan),
    )


def configuration_fingerprint(variant: Variant, agent: Agent, plan: Plan) -> str:
    """`[env]` counts as it is written, so the values of `${VAR}` references are no part of it."""
    names = {"model", "reasoning_effort", "max_turns", "command", "api", "env", "repo_config", "timeout_sec"}
    settings = variant.config.model_dump(include=names, exclude_defaults=True)
    equipment = plan.equipment
    staged = [files_digest(files) for files in (plan.workspace, plan.outside, plan.private)]
    servers = {name: server.to_json() for name, server in equipment.servers.items()}
    carried = (servers, [plugin.key for plugin in equipment.plugins], equipment.claude_config)
    return digest(settings, agent_name(variant, agent), staged, carried, plan.version, plan.identity)


def mark_changed_host_files(spec: TrialSpec, record: TrialRecord) -> None:
    """Since the run's first trial. They can be too large to freeze, so each sandbox sees them as they are."""
    now = (record.fingerprints.circumstances or {}).get("host files")
    if now is not None and now != spec.run.once(_HOST_FILES.of(spec.task.project.root), lambda: now):
        record.marks["host_files_changed"] = ""


def task_variables(spec: TrialSpec) -> list[Expanded]:
    parts = spec.task.parts
    return [
        *(part.variables(table) for part in parts for table in ("environment", "verifier")),
        *map(compose_variables, parts),
    ]


def _circumstances(spec: TrialSpec, plan: Plan) -> dict[str, str]:
    taken = {name: value for own in task_variables(spec) for name, value in own.referenced.items()}
    taken |= spec.variant.variables().referenced | plan.equipment.variables
    settings = sorted(entry for entry in taken.items() if not _CREDENTIAL.search(entry[0]))
    addresses = [
        (url.scheme, url.netloc.rpartition("@")[2], url.path.rstrip("/")) for url in map(urlsplit, plan.model_urls)
    ]
    paths = spec.sandboxes.host_paths(spec.task) if isinstance(spec.sandboxes, ShowsHost) else []
    found = {
        "variables": settings and _sealed(repr(settings).encode()),
        "parameters": spec.parameters and digest([_parameter(*own) for own in spec.parameters]),
        "endpoint": addresses and digest(addresses),
        "host files": paths and digest(list(_contents(paths, spec.run))),
        "agent code": _code_of(spec) if ":" in agent_name(spec.variant, spec.agent) else None,
    }
    return {name: str(value) for name, value in found.items() if value}


def _sealed(content: bytes) -> str:
    """A plain hash of a short secret can be reversed by guessing. This one's key is in no job."""
    key = os.environ.get("NASDE_FINGERPRINT_KEY")
    if not key:
        folder = cached_folder("keys", "circumstances", lambda into: (into / "key").write_text(secrets.token_hex()))
        key = (folder / "key").read_text()
    return hmac.new(os.fsencode(key), content, "sha256").hexdigest()[:20]


def _parameter(label: str, value: object) -> str:
    if isinstance(value, str | int | float) and label == str(value):
        # It stands in the variant's name anyway.
        return repr(value)
    try:
        return _sealed(pickle.dumps(value))
    except Exception:
        # Nothing tells whether it is the same as last time.
        return secrets.token_hex()


def _code_of(spec: TrialSpec) -> str:
    """Of the class as it was loaded, which is what runs, whatever its file says by now."""
    kind = type(spec.agent)
    own = (base for base in kind.__mro__[:-1] if not base.__module__.startswith("pytest_nasde."))
    members = [
        (name, value)
        for base in own
        for name, value in vars(base).items()
        if not name.endswith("__") or callable(value)
    ]
    code = digest([(name, _as_loaded(value)) for name, value in members])
    # Each worker imports it for itself.
    name = spec.variant.config.agent
    if ":" in name and spec.run.once(_CODE.of(spec.task.project.root, name, kind), lambda: code) != code:
        raise InfrastructureError(Fault.SETUP, f"{name} changed after the run began; start it again")
    return code


def _as_loaded(value: object) -> object:
    if isinstance(code := getattr(value, "__code__", value), CodeType):
        return code.co_code.hex(), code.co_names, list(map(_as_loaded, code.co_consts))
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, tuple | list):
        return list(map(_as_loaded, value))
    return repr(value) if isinstance(value, str | bytes | int | float | None) else type(value).__name__


def _contents(paths: list[Path], run: RunState) -> Iterator[object]:
    """A large file counts by its size and time, as a toolchain would take minutes to read."""
    ours = tuple(f"{folder}/" for folder in (cache_dir(), *(run.get(JOB_HOMES) or [])))
    for path in (path.resolve() for path in paths if path.exists()):
        folder = path if path.is_dir() else path.parent
        try:
            names = (
                [name for name in walk(path) if not f"{path}/{name}".startswith(ours)] if path.is_dir() else [path.name]
            )
            stats = stat_files(folder, names)
            large = {name: (s.st_size, s.st_mtime_ns) for name, s in stats.items() if s.st_size > _MAX_HASHED_BYTES}
            yield content_digest(folder, {name: stats[name] for name in stats.keys() - large}), large
        except OSError:
            yield run.id
