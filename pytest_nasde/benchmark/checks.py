"""The `[[nasde.check]]` tables of task.toml."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pytest_nasde.benchmark.documents import (
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    T,
    Table,
    Texts,
    Word,
    read_document,
    shown,
    suggest,
    validate,
)
from pytest_nasde.benchmark.rubric import DIMENSIONS
from pytest_nasde.errors import ConfigError, Findings


def _compiles(pattern: str) -> str:
    import regex

    try:
        regex.compile(pattern)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}; put \\ before a literal ( [ * + or ?") from None
    return pattern


def _in_workspace(path: str) -> str:
    if not path.strip() or "\n" in path or ".." in path.split("/"):
        raise ValueError("should be a path or glob inside the working directory")
    return path[1:] if path.startswith("./") else path


def _each_in_workspace(paths: list[str]) -> list[str]:
    return [_in_workspace(path) for path in paths]


Pattern = Annotated[str, Field(min_length=1), AfterValidator(_compiles)]
Globs = Annotated[Texts, AfterValidator(_each_in_workspace)]
Share = Annotated[NonNegative, Field(le=1)]


class Check(Table):
    type: str
    name: Word | None = None
    required: bool | None = None
    dimension: Word | None = None
    points: Positive | None = None

    @model_validator(mode="after")
    def _counts_for_something(self) -> Self:
        if (self.dimension is None) != (self.points is None):
            raise ValueError("dimension and points go together; give both, or neither for a required check")
        if self.required is False and not self.dimension:
            raise ValueError("a check that is not required needs dimension and points")
        return self

    @property
    def is_required(self) -> bool:
        return bool(self.required or not self.dimension)

    @property
    def subject(self) -> str:
        raise NotImplementedError

    @property
    def title(self) -> str:
        return self.name or f"{self.type} {' '.join(self.subject.split())[:80]}"


class Searching(Check):
    timeout_sec: Positive = 10
    """For one search with a regular expression."""


class CommandCheck(Check):
    command: Word
    timeout_sec: Positive | None = None

    @property
    def subject(self) -> str:
        return self.command


class GrepCheck(Searching):
    pattern: Pattern
    files: Globs = Field(default_factory=list)
    reply: bool = False
    absent: bool = False
    include_ignored: bool = False

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if bool(self.files) == self.reply:
            raise ValueError("give either files, or reply = true")
        return self

    @property
    def subject(self) -> str:
        return self.pattern


class FileExistsCheck(Check):
    path: Annotated[str, AfterValidator(_in_workspace)]
    absent: bool = False

    @property
    def subject(self) -> str:
        return self.path


class ToolUse(Table):
    """Picks out tool calls. Every key that is given has to match."""

    tool: Texts = Field(default_factory=list)
    skill: Word | None = None
    server: Word | None = None
    arguments: Pattern | None = None

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.tool or self.skill or self.server):
            raise ValueError('give tool, skill or server; tool = "*" is any tool')
        return self

    @property
    def subject(self) -> str:
        words = (" or ".join(self.tool), self.skill and f"skill {self.skill}", self.server and f"server {self.server}")
        return " ".join(filter(None, (*words, self.arguments and f"with {self.arguments}")))


class ToolUsedCheck(ToolUse, Searching):
    min: Count | None = None
    max: Count | None = None

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        if self.max is not None and self.fewest > self.max:
            raise ValueError("min is above max; swap them")
        if self.max is None and not self.fewest:
            raise ValueError("min = 0 alone always holds; add max = 0 to forbid the use")
        return self

    @property
    def fewest(self) -> int:
        return int(self.max != 0) if self.min is None else self.min


class ToolOrderCheck(Searching):
    order: list[Annotated[ToolUse, BeforeValidator(lambda use: {"tool": use} if isinstance(use, str) else use)]] = (
        Field(min_length=2)
    )
    anywhere: bool = False

    @property
    def subject(self) -> str:
        return ", then ".join(use.subject for use in self.order)


class Label(Table):
    name: Word
    pattern: Pattern | None = None
    file: Word | None = None
    line: PositiveCount | None = None
    end_line: PositiveCount | None = None

    @model_validator(mode="after")
    def _can_be_recognised(self) -> Self:
        if not (self.pattern or self.file):
            raise ValueError("give pattern, file or both")
        if self.line and not self.file:
            raise ValueError("line needs file")
        if self.end_line and not (self.line and self.line <= self.end_line):
            raise ValueError("end_line needs a line that is not after it")
        return self


class LabelsFile(Table):
    findings: list[Label] = Field(max_length=500)


class FindingsCheck(Searching):
    labels: Word
    file: Annotated[str, AfterValidator(_in_workspace)] | None = None
    item_pattern: Pattern | None = None
    line_tolerance: Count = 3
    min_precision: Share = 1
    min_recall: Share = 1

    @property
    def subject(self) -> str:
        return f"in {self.file or 'the reply'}"


class LlmCheck(Check):
    prompt: Word
    reply: bool = False

    @property
    def subject(self) -> str:
        return self.prompt


TYPES: dict[str, type[Check]] = {
    "command": CommandCheck,
    "grep": GrepCheck,
    "file_exists": FileExistsCheck,
    "tool_used": ToolUsedCheck,
    "tool_order": ToolOrderCheck,
    "findings": FindingsCheck,
    "llm": LlmCheck,
}


def read_checks(tables: Sequence[dict[str, Any]], where: str) -> list[Check]:
    findings, checks = Findings(), []
    for index, table in enumerate(tables):
        place, kind = f"{where}: nasde.check.{index}", str(table.get("type", ""))
        if kind not in TYPES:
            fault = f"{kind!r} is unknown" if kind else "is required"
            findings.problems.append(f"{place}: type: {fault}; {suggest(kind, list(TYPES))}")
            continue
        with findings.gathering():
            checks.append(_strictly(table, TYPES[kind], place))
    findings.raise_problems()
    return checks


def read_labels(checks: Sequence[Check], folder: Path) -> dict[str, list[Label]]:
    """By the name that a `findings` check gives its file."""
    labels = {}
    for name in (check.labels for check in checks if isinstance(check, FindingsCheck)):
        path, where = folder / name, f"{shown(folder / 'task.toml')}: nasde.check: labels: {name}"
        if Path(name).is_absolute() or ".." in Path(name).parts or Path(name).parts[:1] == ("environment",):
            raise ConfigError(f"{where} could reach the agent; keep it beside task.toml")
        if not path.is_file():
            raise ConfigError(f"{where} does not exist; the path starts at the task's folder")
        labels[name] = _strictly(read_document(path), LabelsFile, shown(path)).findings
    return labels


def check_points(checks: Sequence[Check], maxima: Mapping[str, int], where: str) -> None:
    problems = []
    for name in dict.fromkeys(check.dimension for check in checks if check.dimension):
        total = sum(check.points or 0 for check in checks if check.dimension == name)
        if name not in maxima:
            fix = suggest(name, list(maxima)) if maxima else "add it there"
            problems.append(f"{where}: nasde.check: dimension: {name!r} is not in {DIMENSIONS}; {fix}")
        elif not math.isclose(total, maxima[name]):
            problems.append(
                f"{where}: nasde.check: points: those of {name!r} add up to {total:g}, but its max_score is "
                f"{maxima[name]}; change either so that they agree"
            )
    if problems:
        raise ConfigError(*problems)


def _strictly(data: object, model: type[T], where: str) -> T:
    """No other tool writes these tables, and a key that was passed over could turn a verdict round."""
    findings, problems = Findings(), []
    try:
        table = validate(data, model, where, findings)
    except ConfigError as error:
        problems = [problem.replace(f"{where}: the file:", f"{where}:") for problem in error.problems]
    for warning in findings.warnings:
        keys = f"; the keys are {', '.join(model.model_fields)}"
        is_nested = "." in warning.removeprefix(where)
        problems.append(warning.removesuffix(", ignored") + ("; remove it" if is_nested else keys))
    if problems:
        raise ConfigError(*problems)
    return table
