"""A task folder."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_nasde.benchmark.checks import Check, Label, check_points, read_checks, read_labels
from pytest_nasde.benchmark.documents import check_file_names, parse_document, read_text, shown, validate
from pytest_nasde.benchmark.files import File, read_file, read_folder
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.rubric import Rubric, load_rubric
from pytest_nasde.benchmark.task_file import TaskFile
from pytest_nasde.benchmark.variables import Expanded, expand
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.ignores import matching

# Published tasks start with a marker that asks to be kept out of training data. A heading about canaries is not one.
_CANARY_LINES = re.compile(
    r"\A(?:[ \t]*(?:#.*canary.*(?:\bguid\b|\bstring\b|[0-9a-f]{8}-).*|<!--.*canary.*-->[ \t]*)(?:\n+|\Z))+",
    re.IGNORECASE,
)
_GENERATED_BLOCK = re.compile(r"^# >>> nasde plugin.*?^# <<< nasde plugin[^\n]*", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Task:
    name: str
    folder: Path
    config: TaskFile = field(repr=False)
    instruction: str = field(repr=False)
    project: Project = field(repr=False)
    rubric: Rubric = field(default_factory=Rubric, repr=False)
    checks: list[Check] = field(default_factory=list, repr=False)
    labels: dict[str, list[Label]] = field(default_factory=dict, repr=False)
    precheck: File | None = field(default=None, repr=False)

    @property
    def where(self) -> str:
        return shown(self.folder / "task.toml")

    @property
    def names(self) -> set[str]:
        """What a variant's `tasks` list may call it."""
        package = self.config.task
        return {self.name, package.name, package.name.rpartition("/")[2]} if package else {self.name}

    @property
    def has_source(self) -> bool:
        return bool(self.config.nasde.source.git or self.config.nasde.source.path)

    @property
    def has_solution(self) -> bool:
        return (self.folder / "solution/solve.sh").is_file()

    @property
    def has_test_script(self) -> bool:
        """Only required checks can stand in for it: a task with no judge at all must never pass."""
        required = any(check.is_required for check in self.checks)
        return not required or any(file.path == "test.sh" for file in self.tests)

    @property
    def dockerfile(self) -> Path | None:
        path = self.folder / "environment/Dockerfile"
        return path if path.is_file() else None

    @property
    def base_image(self) -> str:
        return self.config.nasde.docker.base_image or self.project.config.docker.base_image

    @property
    def build_commands(self) -> list[str]:
        own = self.config.nasde.docker.build_commands
        return self.project.config.docker.build_commands if own is None else own

    @cached_property
    def tests(self) -> list[File]:
        return self._read("tests")

    @cached_property
    def solution(self) -> list[File]:
        return self._read("solution")

    @cached_property
    def seed_files(self) -> list[File]:
        """With nothing to build, `environment/` is simply copied into the working directory."""
        return [] if self.dockerfile or self.has_source or self.compose_file else self._read("environment")

    def variables(self, table: str) -> Expanded:
        """The `env` of the table `environment`, `verifier` or `solution`, with the host's values filled in."""
        return expand(getattr(self.config, table).env, self.project.environ, f"{self.where}: {table}.env")

    def unsupported(self) -> list[str]:
        """Parts of the format that this task uses and we cannot run."""
        config, environment, verifier = self.config, self.config.environment, self.config.verifier
        used = {
            "steps: multi-step tasks are": config.steps,
            "artifacts: collecting artifacts is": config.artifacts,
            "verifier.collect: collect commands are": verifier.collect,
            "verifier.environment: a separate verifier is": verifier.environment is not None
            or verifier.environment_mode == "separate",
            "environment.os: Windows tasks are": environment.os == "windows",
            "environment.tpu: TPUs are": environment.tpu,
            "environment.skills_dir: skills inside the image are": environment.skills_dir,
            "trajectory.json: starting from an earlier trajectory is": (self.folder / "trajectory.json").exists(),
        }
        return [f"{self.where}: {feature} not supported yet" for feature, value in used.items() if value]

    @property
    def compose_file(self) -> Path | None:
        compose = self.folder / "environment/docker-compose.yaml"
        # nasde-toolkit leaves one behind that only names its temporary build context.
        is_own = compose.is_file() and not (self.has_source and "nasde-build-" in read_text(compose))
        return compose if is_own else None

    def _read(self, name: str) -> list[File]:
        files = read_folder(self.folder / name) if (self.folder / name).is_dir() else []
        rules = self.folder / ".harborignore"
        if not rules.is_file():
            return files
        left_out = matching((f"{name}/{file.path}" for file in files), read_text(rules).splitlines())
        return [file for file in files if f"{name}/{file.path}" not in left_out]


def load_task(folder: Path, project: Project, findings: Findings) -> Task:
    own, config, instruction = Findings(), TaskFile(), ""
    with own.gathering():
        path = folder / "task.toml"
        config = validate(
            parse_document(without_generated_blocks(read_text(path)), path), TaskFile, shown(path), findings
        )
    checks: list[Check] = []
    labels: dict[str, list[Label]] = {}
    # A task.toml that could not be read may well have checks in place of a script.
    needs_script = not (config.nasde.check or own.problems)
    with own.gathering():
        checks = read_checks(config.nasde.check, shown(path))
        needs_script = not (own.problems or any(check.is_required for check in checks))
        labels = read_labels(checks, folder)
    if not (config.steps or (folder / "steps").is_dir()):
        with own.gathering():
            instruction = _read_instruction(folder / "instruction.md")
        with own.gathering():
            if config.environment.os == "linux" and (needs_script or (folder / "tests/test.sh").exists()):
                _check_script(folder / "tests/test.sh")
            else:
                check_file_names(folder / "tests", ["test.sh"])
    with own.gathering():
        precheck = _read_precheck(folder)
    if (folder / "solution/solve.sh").exists():
        with own.gathering():
            _check_script(folder / "solution/solve.sh")
    for part, name in (("environment", "Dockerfile"), ("solution", "solve.sh")):
        with own.gathering():
            check_file_names(folder / part, [name])
    with own.gathering():
        rubric = load_rubric(folder, project, frozenset(check.dimension for check in checks if check.dimension))
        check_points(checks, rubric.maxima, shown(path))
    own.raise_problems()
    return Task(folder.name, folder, config, instruction, project, rubric, checks, labels, precheck)


def without_generated_blocks(text: str) -> str:
    """nasde-toolkit writes a task's plugin into task.toml and the Dockerfile, where it would reach every arm."""
    return _GENERATED_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)


def _read_instruction(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"{shown(path)}: is missing; it holds the agent's prompt")
    instruction = _CANARY_LINES.sub("", read_text(path))
    if not instruction.strip():
        raise ConfigError(f"{shown(path)}: is empty; write the agent's prompt in it")
    return instruction


def _read_precheck(folder: Path) -> File | None:
    path = folder / "precheck.sh"
    check_file_names(folder, [path.name])
    if not path.is_file():
        return None
    read_text(path)
    return read_file(path, path.name)


def _check_script(path: Path) -> None:
    if not path.is_file():
        raise ConfigError(
            f"{shown(path)}: is missing; it must write 1 or 0 to $NASDE_LOGS/verifier/reward.txt, "
            "unless the task has a required [[nasde.check]]"
        )
    with path.open("rb") as script:
        if b"\0" in script.read(8):
            raise ConfigError(f"{shown(path)}: looks like UTF-16; save the file as UTF-8")
