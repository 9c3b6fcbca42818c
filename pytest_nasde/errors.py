"""The two ways a run goes wrong: the user's set-up, and the machinery under a trial."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum


class ConfigError(Exception):
    """Problems with files, options or the machine that the user has to fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = list(problems)


class Findings:
    """Gathers problems and warnings, so that one message can list them all."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.problems += error.problems

    def raise_problems(self) -> None:
        if self.problems:
            raise ConfigError(*dict.fromkeys(self.problems))


class Fault(StrEnum):
    AGENT = "agent"
    BUDGET = "budget"
    BUILD = "build"
    CRASH = "crash"
    DISK = "disk"
    DOWNLOAD = "download"
    ENGINE = "engine"
    LOGIN = "login"
    MEMORY = "memory"
    MODEL = "model"
    QUOTA = "quota"
    RATE_LIMIT = "rate_limit"
    REVIEW = "review"
    REWARD = "reward"
    SETUP = "setup"
    TESTS = "tests"
    TREATMENT = "treatment"


class InfrastructureError(Exception):
    """The agent had no fair try, or its work got no verdict. Never counted as a failure."""

    def __init__(self, kind: Fault, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def retryable(self) -> bool:
        return self.kind in {Fault.DOWNLOAD, Fault.ENGINE, Fault.MODEL, Fault.RATE_LIMIT}


class FailedStart(InfrastructureError):
    """The agent's program seems never to have started. It is no error if it turns out to have done some work."""

    def __init__(self, message: str) -> None:
        super().__init__(Fault.AGENT, message)
