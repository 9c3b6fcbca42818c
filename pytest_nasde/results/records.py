"""The stored form of a trial and of its reviews."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pytest_nasde.benchmark.equipment.listing import Seen

FORMAT_VERSION = 1

Outcome = Literal["passed", "failed", "error"]
Loaded = Literal["yes", "no", "on_demand", "unknown"]
ControlName = Literal["reference", "untouched", "edits"]

MARKS = {
    "timed_out": "the agent ran out of time",
    "max_turns": "the agent ran out of turns",
    "agent_limit": "the agent reached a limit of its own",
    "refused": "the model refused",
    "rejected": "the model's service rejected the last request or reply as malformed",
    "other_model": "another model answered",
    "usage_incomplete": "the cost of a call is missing, as its reply was cut off or named none",
    "call_refused": "the gateway refused a request that was no call to a model",
    "agent_crashed": "the agent ended abnormally",
    "verifier_timeout": "the tests ran out of time",
    "tampered": "the agent interfered with the tests or the reward",
    "no_reward": "the tests gave no reward for this work, though they do for other work",
    "out_of_memory": "the kernel killed a process for lack of memory",
    "tests_unconfirmed": "the tests may not have worked",
    "processes_left_running": "the agent left processes running",
    "background_stopped": "the agent's CLI stopped its background processes when it ended",
    "test_setup_changed": "the agent changed existing tests or test-runner settings",
    "fetched_source": "the agent fetched the task's source, where the fix may be public",
    "stopped_early": "later steps did not run",
    "collect_failed": "a collect command failed",
    "precheck_failed": "precheck.sh failed",
    "check_could_not_run": "a check could not run",
    "host_files_changed": "files under local.read_only changed after the run began",
    "patch_cut": "files are missing from the patch",
    "patch_redacted": "a secret was redacted from the patch",
}
FAILING_MARKS = frozenset({"tampered", "stopped_early", "verifier_timeout", "no_reward"})
PARTS = {"skill": "skill", "mcp_server": "MCP server", "plugin": "plugin"}


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Tokens(Record):
    input: int = 0
    """Cache reads and writes included."""
    cached: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour, at a higher price."""
    output: int = 0
    """Reasoning included."""
    reasoning: int = 0
    web_searches: int = 0

    @classmethod
    def total(cls, parts: Iterable["Tokens"]) -> Self:
        listed = list(parts)
        return cls(**{name: sum(getattr(part, name) for part in listed) for name in cls.model_fields})


class ModelCall(Record):
    model: str
    tokens: Tokens
    is_sum: bool = False
    """Stands for several requests whose sizes are unknown."""
    asked_for: str | None = None
    """If another model answered."""
    cost_usd: float | None = None


class Failure(Record):
    kind: str
    message: str


class AgentRecord(Record):
    name: str
    version: str | None = None
    model: str | None = None
    effort: str | None = None
    answered_by: list[str] = Field(default_factory=list)
    """The models that answered in its main conversation, as their service names them."""
    exit_code: int | None = None
    reply: str = ""


class GatewayRecord(Record):
    not_used_because: str | None = None
    """Tokens and faults are then what the agent says they are."""
    credential_inside: bool = False
    """Whether the agent could read a real credential for its model."""

    @property
    def note(self) -> str:
        direct = f"no gateway, as {self.not_used_because}, so tokens and faults are the agent's own account"
        inside = "the model's credential is inside the sandbox"
        return "; ".join([direct] * bool(self.not_used_because) + [inside] * self.credential_inside)


class ChangedFile(Record):
    path: str
    status: Literal["added", "modified", "deleted"]
    in_patch: bool = True
    modified_at: float | None = None
    """Kept where the work could be judged again, as `make` goes by the order of these."""


class VerifierRecord(Record):
    exit_code: int | None = None
    output_end: str = ""


class StepRecord(Record):
    name: str
    rewards: dict[str, float] = Field(default_factory=dict)
    cost_usd: float | None = None


class Control(Record):
    name: ControlName
    result: str
    detail: str = ""


class Part(Record):
    kind: str
    """A key of `PARTS`."""
    name: str
    loaded: Loaded
    seen: Seen | None = None
    """For a skill, what the agent's first request said of it. None if the gateway did not see one."""
    uses: int | None = None


class Treatment(Record):
    parts: list[Part] = Field(default_factory=list)
    context_tokens: int = 0
    """An estimate of the instructions and skill descriptions that the variant puts before the model."""
    first_request_tokens: int | None = None
    """The input that was billed for the first request of the agent's main conversation."""
    shows_use: bool = False
    """Whether the agent reports its tool calls."""
    permission_denials: list[str] = Field(default_factory=list)


class CheckResult(Record):
    name: str
    type: str
    fraction: float | None
    """From 0 to 1: how far the check holds. None if it could not run."""
    passed: bool
    required: bool = True
    dimension: str | None = None
    points: float = 0
    """What the check is worth when it holds in full."""
    detail: str = ""
    reviewer: str | None = None
    """For an `llm` check, a fingerprint of who answered it, or was to."""


# Not a model, which is ten times the size: a large job has 100,000 of these.
@dataclass(slots=True)
class DimensionScore:
    score: float
    reasoning: str
    evidence: list[str] = field(default_factory=list)
    unfound_evidence: list[str] = field(default_factory=list)


class ReviewRecord(Record):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    number: int
    backend: str
    model: str
    maxima: dict[str, int]
    """Of every dimension at the time, also those that checks score."""
    scores: dict[str, DimensionScore] = Field(default_factory=dict)
    summary: str = ""
    cut: list[str] = Field(default_factory=list)
    error: Failure | None = None
    answer: str = ""
    """The text of an answer that could not be used."""
    calls: list[ModelCall] = Field(default_factory=list)
    started_at: datetime
    duration_sec: float = 0


class Ablation(Record):
    of: str
    """The variant that has the part."""
    kind: str
    """`instructions`, or a key of `PARTS`."""
    name: str

    @property
    def part(self) -> str:
        return f"{PARTS.get(self.kind, self.kind)} {self.name}".strip()


class Fingerprints(Record):
    task: str | None = None
    configuration: str | None = None
    base_images: dict[str, str] = Field(default_factory=dict)
    """A hash of each outside image's content, by name."""
    circumstances: dict[str, str] | None = None
    """Hashes of what else shaped the trial on this machine. Reuse compares them; the first release had none."""


def on_same_images(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """As far as both know: the first release did not record them."""
    return all(first[name] == second[name] for name in first.keys() & second.keys())


class TrialRecord(Record):
    format_version: int = FORMAT_VERSION
    benchmark: str
    task: str
    variant: str
    attempt: int
    outcome: Outcome = "error"
    reward: float | None = None
    rewards: dict[str, float] = Field(default_factory=dict)
    steps: list[StepRecord] = Field(default_factory=list)
    """Those of a multi-step task whose agent ran."""
    pass_threshold: float = 1
    error: Failure | None = None
    marks: dict[str, str] = Field(default_factory=dict)
    """Keys of `MARKS`, each with its details."""
    agent: AgentRecord
    gateway: GatewayRecord | None = None
    """None for an agent with no known model, and in the first release."""
    treatment: Treatment = Field(default_factory=Treatment)
    replay_of: str | None = None
    reused_from: str | None = None
    ablation: Ablation | None = None
    verifier: VerifierRecord = Field(default_factory=VerifierRecord)
    controls: list[Control] = Field(default_factory=list)
    maxima: dict[str, int] = Field(default_factory=dict)
    """The task's dimensions when the trial ran."""
    checks: list[CheckResult] = Field(default_factory=list)
    check_calls: list[ModelCall] = Field(default_factory=list)
    """Those of `llm` checks, which count as the reviewer's cost."""
    earlier_answers: dict[str, CheckResult] = Field(default_factory=dict)
    """Of `llm` checks that another reviewer has since been asked, by fingerprint and position."""
    precheck: dict[str, Any] | None = None
    score_cap: float | None = None
    changes: list[ChangedFile] = Field(default_factory=list)
    hidden_files: list[str] = Field(default_factory=list)
    restored_files: list[str] = Field(default_factory=list)
    calls: list[ModelCall] = Field(default_factory=list)
    """Those of discarded tries too."""
    tokens: Tokens | None = None
    cost_usd: float | None = None
    discarded_tries: list[Failure] = Field(default_factory=list)
    started_at: datetime
    duration_sec: float = 0
    phases_sec: dict[str, float] = Field(default_factory=dict)
    sandbox: str | None = None
    kept_sandbox: str | None = Field(default=None, pattern=r"^[0-9a-f]+$")
    """The name under which `--nasde-keep-failed` kept it."""
    not_kept_because: str | None = None
    source_commit: str | None = None
    starting_tree: str | None = None
    fingerprints: Fingerprints = Field(default_factory=Fingerprints)
    versions: dict[str, str] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)

    def mark_texts(self) -> list[str]:
        return [MARKS.get(mark, mark) + (f" ({details})" if details else "") for mark, details in self.marks.items()]
