"""What one trial learns about a login, for every worker of the run: when to wait, and when to stop."""

import time
from dataclasses import dataclass

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.run_state import Key, RunState

_STOPPED = Key[tuple[str, str]]("stopped login")
_NOT_BEFORE = Key[float]("rate limit")


@dataclass(frozen=True)
class Limits:
    run: RunState
    login: str
    """A hash of the credential and of where it goes."""
    model: str
    """As the variant names it."""

    def stop(self, error: InfrastructureError, *, whole_login: bool) -> None:
        self.run.put(_STOPPED.of(self.login, *[self.model] * (not whole_login)), (error.kind, str(error)))

    def stopped(self) -> InfrastructureError | None:
        if found := self.run.get(_STOPPED.of(self.login)) or self.run.get(_STOPPED.of(self.login, self.model)):
            return InfrastructureError(Fault(found[0]), f"not started, because in another trial {found[1]}")
        return None

    def back_off(self, model: str, seconds: float) -> None:
        """Services count requests for each model apart."""
        key = _NOT_BEFORE.of(self.login, model)
        with self.run.lock(key):
            self.run.put(key, max(self.run.get(key) or 0, time.time() + seconds))

    def wait_sec(self, model: str) -> float:
        return max(0, (self.run.get(_NOT_BEFORE.of(self.login, model)) or 0) - time.time())
