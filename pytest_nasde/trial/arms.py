"""Finds variants that do not differ from one another."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pytest_nasde.agents.base import Agent, Plan
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.host.text import some
from pytest_nasde.trial.spec import configuration_fingerprint


class Arms:
    def __init__(self) -> None:
        self._alike: defaultdict[tuple[Path, str], list[tuple[Task, Variant, Plan]]] = defaultdict(list)

    def add(self, task: Task, variant: Variant, agent: Agent, plan: Plan) -> None:
        self._alike[task.folder, configuration_fingerprint(variant, agent, plan)].append((task, variant, plan))

    def warnings(self) -> Iterator[str]:
        """Only warnings: running one configuration twice is how a team measures its noise."""
        tasks = defaultdict(list)
        for alike in (alike for alike in self._alike.values() if len(alike) > 1):
            task, _, plan = alike[0]
            names = " and ".join(variant.name for _, variant, _ in alike)
            tasks[names, bool(task.config.nasde.plugin and plan.equipment.plugins)].append(task.name)
        for (names, has_plugin), own in tasks.items():
            remedy = "the task's plugin reaches each, so set plugins = false in the arm that should lack it"
            remedy = remedy if has_plugin else "check that the change you meant to test is in one of them"
            yield f"{names} are the same configuration on {some(own)}; {remedy}"
