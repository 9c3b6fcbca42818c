"""Looks over a whole run before anything is built or paid for."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from pytest_nasde.agents.base import Agent, Plan
from pytest_nasde.agents.observing import gateway_record, why_direct
from pytest_nasde.agents.registry import choose_agent, traits_named
from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.comparison.baseline import Baseline
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.run_state import RunState
from pytest_nasde.host.text import counted, some
from pytest_nasde.results.plan import JobPlan
from pytest_nasde.reviewers.registry import choose_reviewer
from pytest_nasde.sandboxes.base import SandboxFactory
from pytest_nasde.session.budget import price_problems
from pytest_nasde.session.options import Options
from pytest_nasde.session.plan import Case
from pytest_nasde.trial.identity import configuration_fingerprint
from pytest_nasde.trial.judging.checks.llm import required_questions
from pytest_nasde.trial.preflight import Planner, check_agent, check_task, sandbox_problems


def _planned(task: Task, variant: Variant) -> tuple[Agent, Plan]:
    agent = choose_agent(variant)
    return agent, agent.plan(task, variant)


class Preflight:
    def __init__(self, options: Options, run: RunState, sandbox_for: Callable[[Task], SandboxFactory]) -> None:
        self._options, self._run, self._sandbox_for = options, run, sandbox_for
        self.sandboxes: dict[Path, str] = {}
        """The name of each task's."""
        self.reviewers: dict[Path, str] = {}
        self._gateways: dict[tuple[str, str], None] = {}
        self._checked: set[Path] = set()
        self._alike: defaultdict[tuple[Path, str], list[tuple[Task, Variant, Plan]]] = defaultdict(list)

    def case(self, case: Case, findings: Findings) -> Plan:
        task, variant, replaced = case.task, case.variant, case.replaced
        if "task" not in replaced and task.folder not in self._checked:
            self._checked.add(task.folder)
            check_task(task, self._run, findings)
        plan = None if replaced & {"variant", "agent"} else self.agent(task, variant, findings)
        is_paid = bool(plan) and traits_named(variant.config.agent).uses_model
        plan = plan or Plan(trusted=True)
        is_metered = plan.needs_model or bool(plan.gateway_urls and plan.wants_gateway)
        if not replaced & {"task", "sandbox"}:
            with findings.gathering():
                sandboxes = self._sandbox_for(task)
                self.sandboxes[task.folder] = sandboxes.name
                findings.problems += sandbox_problems(task, plan, sandboxes, keeps=self._options.keep_failed)
                if plan.has_known_model:
                    self._gateways[variant.name, gateway_record(task, plan, sandboxes).note] = None
                    is_metered = plan.needs_model or not why_direct(plan, sandboxes)
        if self._options.max_cost and is_paid:
            if not is_metered:
                findings.warnings.append(
                    f"{variant.where}: --nasde-max-cost counts only the usage that the agent reports"
                )
            elif variant.config.model:
                findings.problems += price_problems(variant.config.model, variant.project)
        if self._options.needs_reviewer(task, variant) and task.project.root not in self.reviewers:
            brought = "the nasde_reviewer fixture" if "reviewer" in replaced else None
            self.reviewers[task.project.root] = brought or self._reviewer(task, findings)
        return plan

    def agent(self, task: Task, variant: Variant, findings: Findings, planner: Planner = _planned) -> Plan | None:
        if not (found := check_agent(task, variant, planner, findings)):
            return None
        agent, plan = found
        self._alike[task.folder, configuration_fingerprint(variant, agent, plan)].append((task, variant, plan))
        if plan.max_attempts and self._options.attempts > plan.max_attempts:
            findings.problems.append(
                f"{variant.where}: has only {counted(plan.max_attempts, 'attempt')} at {task.name} to replay"
            )
        return plan

    def alike_variants(self) -> Iterator[str]:
        """Only warnings: running one configuration twice is how a team measures its noise."""
        tasks = defaultdict(list)
        for alike in (alike for alike in self._alike.values() if len(alike) > 1):
            task, _, plan = alike[0]
            names = " and ".join(variant.name for _, variant, _ in alike)
            tasks[names, bool(task.config.nasde.plugin and plan.equipment.plugins)].append(task.name)
        for (names, has_plugin), own in tasks.items():
            if has_plugin:
                remedy = "the task's plugin reaches each, so set plugins = false in the arm that should lack it"
            else:
                remedy = "check that the change you meant to test is in one of them"
            yield f"{names} are the same configuration on {some(own)}; {remedy}"

    def header(self, cases: Sequence[Case], remark: Callable[[Case], str | None]) -> list[str]:
        """`remark` gives what to say of a case's agent."""
        tasks = counted(len({case.task.folder for case in cases}), "task")
        remarks = dict.fromkeys((case.variant.name, remark(case)) for case in cases)
        variants = ", ".join(f"{name} (agent {agent})" if agent else name for name, agent in remarks)
        where = f"; sandbox: {', '.join(dict.fromkeys(self.sandboxes.values()))}" if self.sandboxes else ""
        lines = [f"{counted(len(cases), 'trial')} of {tasks}; variants: {variants}{where}"]
        lines += [f"{name}: {note}" for name, note in self._gateways if note]
        if sum(each := [self._options.repetitions(case.task, case.variant) for case in cases]):
            by = f", by {', '.join(dict.fromkeys(self.reviewers.values()))}" if self.reviewers else ""
            lines.append(f"{counted(sum(each), 'review')}, {max(each)} a trial{by}")
        return lines

    def _reviewer(self, task: Task, findings: Findings) -> str:
        try:
            reviewer = choose_reviewer(task.project)
            self._gateways["the reviewer", reviewer.prepare().note] = None
        except ConfigError as error:
            hint = "--nasde-without-eval skips the reviews"
            if required_questions(task):
                hint = f"{task.name} has a required llm check"
            findings.problems += [f"{problem}; {hint}" for problem in error.problems]
            return ""
        if self._options.max_cost:
            findings.problems += price_problems(reviewer.model, task.project)
        return f"{reviewer.name} ({reviewer.model})"


def scope_problems(cases: Sequence[Case]) -> list[str]:
    if any(case.variant.covers(case.task) for case in cases):
        return []
    named = ", ".join(dict.fromkeys(case.task.name for case in cases))
    return [
        f"{case.variant.where}: tasks: covers only {', '.join(case.variant.config.tasks)}, and you selected {named}"
        for case in cases
    ]


def check_outputs(options: Options, projects: Iterable[Project], findings: Findings, *, uploads: bool = True) -> None:
    for path in options.report_paths:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        is_right_kind = not path.is_dir() if existing == path else existing.is_dir()
        if not (is_right_kind and os.access(existing, os.W_OK)):
            findings.problems.append(
                f"{shown(path)}: a report cannot be written there; name a file in a writable folder"
            )
    if options.opik and uploads:
        from pytest_nasde.reports.opik.server import Server

        for project in projects:
            with findings.gathering():
                Server.configured(project)


def check_design(plan: JobPlan, baseline: Baseline, findings: Findings) -> None:
    """A run whose result could not pass the gate, however it came out, is not worth paying for."""
    from pytest_nasde.comparison.gate import Rules, attempts_for_significance
    from pytest_nasde.comparison.permutation import can_reach

    counts = Counter((trial.variant, trial.task) for trial in plan.trials if trial.is_wanted)
    candidates = [name for name in plan.variants if name not in {baseline.variant, *plan.ablated}]
    if not candidates:
        findings.problems.append(f"--nasde-baseline: no other variant than {baseline.variant} has a trial to run")

    def check(name: str, alpha: float) -> None:
        label, stored = baseline.arm_for(name, {})
        on_record = Counter(own.task for own in stored if own.outcome != "error")
        sizes = [
            (before, attempts)
            for (arm, task), attempts in counts.items()
            if arm == name and (before := counts[label, task] if baseline.variant else on_record[task])
        ]
        if not sizes:
            raise ConfigError(f"--nasde-baseline: {label} has no trial of any task that {name} is to run")
        if not can_reach(alpha, sizes):
            needed = attempts_for_significance(alpha, lambda n: [(n if baseline.variant else b, n) for b, _ in sizes])
            raise ConfigError(
                f"--nasde-baseline: with {counted(len(sizes), 'task')} and so few attempts, no result of {name} could "
                f"be significant; pass --nasde-attempts={needed} or more, or add tasks"
            )

    for name in candidates:
        with findings.gathering():
            check(name, Rules(candidates=len(candidates)).alpha)
