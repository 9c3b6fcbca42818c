"""Notes on a trial that add up over its steps."""

from pytest_nasde.benchmark.task import Task
from pytest_nasde.results.records import TrialRecord


def add_mark(record: TrialRecord, task: Task, mark: str, details: str) -> None:
    if task.step:
        own = f"step {task.step.name}" + (f": {details}" if details else "")
        details = f"{record.marks[mark]}; {own}" if mark in record.marks else own
    record.marks[mark] = details
