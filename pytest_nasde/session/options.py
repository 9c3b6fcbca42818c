"""What a run is asked to do. Each is the pytest option of the same name, without `--nasde-`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, ValidationError

from pytest_nasde.agents.registry import traits_named
from pytest_nasde.benchmark.documents import suggest
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import MemoryVariant, Variant
from pytest_nasde.errors import ConfigError
from pytest_nasde.trial.review import has_work_for_a_reviewer, repetitions_for

_Name = Annotated[str, Field(min_length=1)]
_Count = Annotated[int, Field(ge=1, le=10_000)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Fraction = Annotated[float, Field(ge=0, lt=1)]
_ONE_OR_MORE = BeforeValidator(lambda given: [given] if isinstance(given, str | MemoryVariant) else given)
_OR_A_PATH = BeforeValidator(lambda given: str(given) if isinstance(given, Path) else given)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    variants: Annotated[list[_Name | InstanceOf[MemoryVariant]], _ONE_OR_MORE] = []
    all_variants: bool = False
    attempts: _Count = 1
    sandbox: _Name | None = None
    allow_unconfined: bool = False
    model: _Name | None = None
    effort: _Name | None = None
    timeout: _Amount | None = None
    without_eval: bool = False
    eval_repetitions: _Count | None = None
    keep_failed: bool = False
    baseline: Annotated[_Name | None, _OR_A_PATH] = None
    tolerance: _Fraction = 0
    target_drop: _Fraction = 0.1
    by: Annotated[list[str], _ONE_OR_MORE] = []
    reuse: bool = False
    max_cost: _Amount | None = None
    ablate: bool = False
    opik: bool = False
    html: Path | None = None
    markdown: Path | None = None
    jobs_dir: Path | None = None
    start: Path = Field(default_factory=Path.cwd)
    """Where relative paths start."""

    @classmethod
    def of(cls, **given: Any) -> Self:
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise ConfigError(*(f"no option {name!r}; {suggest(name, list(cls.model_fields))}" for name in unknown))
        try:
            return cls(**given)
        except ValidationError as error:
            raise ConfigError(*(f"{own['loc'][0]}: {own['msg']}" for own in error.errors())) from None

    def path(self, given: Path | None) -> Path | None:
        return self.start / given.expanduser() if given else None

    @property
    def named_variants(self) -> list[str]:
        return [variant for variant in self.variants if isinstance(variant, str)]

    @property
    def report_paths(self) -> list[Path]:
        return [path for given in (self.html, self.markdown) if (path := self.path(given))]

    def repetitions(self, task: Task, variant: Variant) -> int:
        return 0 if self.without_eval else repetitions_for(task, variant.config.agent, self.eval_repetitions)

    def asks_scored_checks(self, variant: Variant) -> bool:
        if self.without_eval:
            return False
        return bool(self.eval_repetitions) or not traits_named(variant.config.agent).is_control

    def needs_reviewer(self, task: Task, variant: Variant) -> bool:
        return has_work_for_a_reviewer(task, self.repetitions(task, variant), self.asks_scored_checks(variant))
