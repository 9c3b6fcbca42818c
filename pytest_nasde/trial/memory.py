"""Tells a process that the kernel killed from work that failed."""

from contextlib import suppress

from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.base import Sandbox


def blame_memory(sandbox: Sandbox, task: Task) -> None:
    kills = 0
    with suppress(InfrastructureError):
        kills = sandbox.memory_kills()
    if kills:
        limit = task.config.environment.memory_limit_mb
        remedy = f"raise environment.memory_mb above {limit}" if limit else "no memory_mb is set, so use fewer workers"
        raise InfrastructureError(Fault.MEMORY, f"the kernel killed a process for lack of memory; {remedy}") from None
