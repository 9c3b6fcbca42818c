"""One run: its inputs, its plan, its trials and its verdict."""

import logging
import pickle
import resource
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pytest_nasde.agents.registry import choose_agent
from pytest_nasde.benchmark import folders
from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.loading import Benchmark, variant_names
from pytest_nasde.benchmark.sources.starting_tree import JOB_HOMES, OUTPUT_PATHS
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import MemoryVariant, Overrides, Variant, load_variant
from pytest_nasde.comparison.baseline import Baseline
from pytest_nasde.comparison.verdict import Verdict, verdict_of
from pytest_nasde.errors import ConfigError, Findings, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.host.run_state import RunState
from pytest_nasde.host.threads import in_parallel, interrupted_by_sigterm
from pytest_nasde.results.plan import JobPlan, PlannedTrial
from pytest_nasde.results.store import Job, Trial
from pytest_nasde.results.summary import grouped
from pytest_nasde.reviewers.base import Reviewer
from pytest_nasde.reviewers.registry import choose_reviewer
from pytest_nasde.sandboxes.base import SandboxFactory
from pytest_nasde.sandboxes.cleanup import sweep
from pytest_nasde.sandboxes.registry import choose_sandbox
from pytest_nasde.session import reuse
from pytest_nasde.session.budget import overspending
from pytest_nasde.session.costs import forecast_line
from pytest_nasde.session.dispatcher import Dispatcher, Skipped
from pytest_nasde.session.inputs import load_each, only_benchmark_at, runnable
from pytest_nasde.session.options import Options
from pytest_nasde.session.outputs import write_outputs
from pytest_nasde.session.plan import Case, Parts, Queue, Slot, cases_of
from pytest_nasde.session.preflight import Preflight, check_design, check_outputs, scope_problems
from pytest_nasde.trial.review import Reviewing
from pytest_nasde.trial.setup import built_marker
from pytest_nasde.trial.spec import TrialSpec


class Session:
    def __init__(
        self,
        benchmark: str | Path | Sequence[Benchmark] = ".",
        variants: Sequence[str | MemoryVariant] = (),
        **options: Any,
    ) -> None:
        """Reads the benchmark in that folder, or raises ConfigError. Our own callers bring theirs loaded."""
        self.options = Options.of(variants=variants, **options)
        self.findings = findings = Findings()
        if isinstance(benchmark, str | Path):
            loaded = load_each([only_benchmark_at(self.options.start / benchmark)], self.options)
            benchmark = runnable(loaded, self.options, findings)
            check_outputs(self.options, (own.project for own in benchmark), findings)
        findings.raise_problems()
        self.benchmarks = {own.project.root: own for own in benchmark}
        self.baseline = self._named_baseline()
        name = Job.new_name()
        self.jobs = {root: self._job_of(root, name) for root in self.benchmarks}
        self.slots: list[Slot] = []
        """The trials that it is to make, once it has begun."""
        self.verdicts: dict[Path, Verdict] = {}
        """By benchmark, once it has finished."""
        self._plans: dict[Path, JobPlan] = {}

    def run(
        self, *, tasks: Sequence[str] = (), workers: int = 1, on_trial: Callable[[Trial], object] = lambda trial: None
    ) -> Verdict:
        """Runs the trials in `workers` threads. `on_trial` is called with each, in its thread."""
        if "state" in vars(self):
            raise ConfigError("a Session runs once; make a new one")
        if workers < 1:
            raise ConfigError("workers: should be 1 or more")
        chosen = cases_of(self.benchmarks.values(), [tasks] if isinstance(tasks, str) else tasks, self.options.attempts)
        cases = {str(self.folder_of(case)): case for case in chosen}

        def work(slot: Slot) -> None:
            with suppress(Skipped):
                on_trial(self.trial(cases[slot.folder]))

        _allow_open_files(32 * workers)
        with interrupted_by_sigterm(), self:
            slots, _ = self.look_ahead(chosen, in_parallel=workers > 1)
            self.findings.raise_problems()
            self.begin(slots)
            for warning in dict.fromkeys(self.findings.warnings):
                logging.getLogger("pytest_nasde").warning("nasde: %s", warning)
            try:
                in_parallel(work, self.queue(), min(workers, len(slots)))
            finally:
                verdict = self.finish()
            verdict.troubles += [line for line, is_good in self.write_outputs(verdict) if not is_good]
        return verdict

    def decline_rest(self, reason: str = "", *, only: Callable[[PlannedTrial], bool] = lambda trial: True) -> None:
        """Trials that have not started are not needed. They are not lost either, so the verdict stands without them."""
        if not self.slots:
            raise ConfigError("decline_rest: the run has not begun; choose its tasks with run(tasks=...)")
        for slot in self.slots:
            if only(slot.planned) and not Path(slot.folder).exists():
                self.dispatcher.skip(slot.folder, "not_needed", f"not needed: {reason}" if reason else "not needed")

    # The steps of `run`, for pytest and the commands, which take them one at a time.

    @cached_property
    def state(self) -> RunState:
        return RunState.begin()

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self.options, self.state, self.benchmarks, self._planned_spec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _sweep_quietly(self.state)

    def preflight(self) -> Preflight:
        return Preflight(self.options, self.state, self.sandbox_for)

    def look_ahead(
        self,
        cases: Sequence[Case],
        *,
        in_parallel: bool,
        only_lists: bool = False,
        remark: Callable[[Case], str | None] = lambda case: None,
    ) -> tuple[list[Slot], list[str]]:
        """Checks and freezes all that the cases need. Gives their slots, and lines that say what will run."""
        findings, preflight = self.findings, self.preflight()
        wanted = [case for case in cases if not case.skip_reason]
        if not wanted:
            findings.problems += scope_problems(cases)
        markers: dict[tuple[Path, str], str] = {}
        if not (findings.problems or only_lists):
            self.state.put(JOB_HOMES, [str(job.folder.parent.resolve()) for job in self.jobs.values()])
            self.will_write(self.options.report_paths)
            for pair, (first, *_) in grouped(wanted, lambda case: (case.task.folder, case.variant.name)).items():
                plan, task = preflight.case(first, findings), first.task
                if in_parallel and not findings.problems and (sandbox := preflight.sandboxes.get(task.folder)):
                    markers[pair] = str(built_marker(task, sandbox, plan.equipment.plugins, self.state))
            findings.warnings += preflight.alike_variants()
        header = preflight.header(wanted, remark) if wanted else []
        if only_lists:
            forecast = [forecast_line(wanted, self.jobs, self.options)] if wanted else []
            return [], header + forecast
        slots = [case.slot(self.folder_of(case), markers.get((case.task.folder, case.variant.name))) for case in cases]
        return slots, header

    def will_write(self, paths: Iterable[Path]) -> None:
        """These stay out of every starting tree, whatever they hold now."""
        self.state.put(OUTPUT_PATHS, [*(self.state.get(OUTPUT_PATHS) or []), *(str(path.resolve()) for path in paths)])

    def begin(self, slots: Sequence[Slot], *, reruns_failures: bool = False) -> None:
        """Stores the plan, or raises ConfigError."""
        findings, baseline = Findings(), self.baseline
        wanted = [slot for slot in slots if not slot.skip_reason]
        roots = dict.fromkeys(slot.root for slot in wanted)
        plans = {Path(root): self._plan([own for own in slots if own.root == root], reruns_failures) for root in roots}
        if baseline:
            for plan in plans.values():
                check_design(plan, baseline, findings)
            reuse.set_aside(self.state, baseline.trials)
        findings.raise_problems()
        for root, plan in plans.items():
            job = self.jobs[root]
            try:
                job.create()
                if baseline:
                    baseline.keep_in(job)
                job.save_plan(plan)
            except OSError as error:
                raise ConfigError(
                    f"{shown(job.folder.parent)}: {error.strerror}; choose another --nasde-jobs-dir"
                ) from None
        self._plans, self.slots = plans, wanted
        self.dispatcher.begin(wanted)
        if wanted:
            for dead in RunState.dead_runs():
                _sweep_quietly(dead)

    def queue(self) -> Queue:
        return Queue(self.slots, self.jobs)

    def trial(self, case: Case, brought: Parts | None = None, folder: Path | None = None) -> Trial:
        """Whoever asks first gets it reused or run. Any other test or worker gets the same one."""
        folder = folder or self.folder_of(case)
        return self.dispatcher.trial_in(folder, lambda: self._spec(case, brought, folder))

    def control_trial(self, task: Task, variant_name: str, attempt: int) -> Trial:
        """Of `oracle` or `nop`, outside any plan."""
        self.jobs[task.project.root].create()
        return self.trial(Case(task, load_variant(variant_name, None, task.project, Overrides(), Findings()), attempt))

    def folder_of(self, case: Case) -> Path:
        return self.jobs[case.task.project.root].trial_folder(case.task.name, case.arm, case.attempt)

    def sandbox_for(self, task: Task) -> SandboxFactory:
        return choose_sandbox(self.options.sandbox, task, self.state, allow_unconfined=self.options.allow_unconfined)

    def reviewer_for(self, task: Task, variant: Variant) -> Reviewer | None:
        return choose_reviewer(task.project) if self.options.needs_reviewer(task, variant) else None

    def finish(self) -> Verdict:
        """Stores what was skipped, and gives the verdict on the stored jobs."""
        for root, plan in self._plans.items():
            job = self.jobs[root]
            plan.over_budget = overspending(self.state, self.options.max_cost)
            self.dispatcher.note_skips(plan, job)
            # On a full disk the first plan stays, by which those trials never finished.
            with suppress(OSError):
                job.save_plan(plan)
            self.verdicts[root] = verdict_of([job])
        return Verdict.joined(self.verdicts.values())

    def write_outputs(self, verdict: Verdict, *, is_interrupted: bool = False) -> Iterable[tuple[str, bool]]:
        """The reports and the upload. Gives lines to show, each with whether it is good news."""
        jobs = [(self.benchmarks[root].project, self.jobs[root]) for root in self._plans]
        return write_outputs(verdict, jobs, self.options, is_interrupted=is_interrupted)

    def handover(self) -> bytes:
        """For `pickle.loads` in another process, which then sees the same inputs, whatever the files say by then."""
        for benchmark in self.benchmarks.values():
            benchmark.project.frozen.shared_in = self.state.folder
        return pickle.dumps(self)

    def _planned_spec(self, slot: Slot) -> TrialSpec:
        benchmark = self.benchmarks[Path(slot.root)]
        case = Case(benchmark.tasks[slot.task], benchmark.variants[slot.variant], slot.attempt)
        return replace(self._spec(case, None, Path(slot.folder)), variant=replace(case.variant, name=slot.arm))

    def _spec(self, case: Case, brought: Parts | None, folder: Path) -> TrialSpec:
        task, variant, options = case.task, case.variant, self.options
        parts = brought or (choose_agent(variant), self.sandbox_for(task), self.reviewer_for(task, variant))
        agent, sandboxes, reviewer = parts
        repetitions, asks_scored_checks = options.repetitions(task, variant), options.asks_scored_checks(variant)
        return TrialSpec(
            task=task,
            variant=replace(variant, name=case.arm),
            attempt=case.attempt,
            agent=agent,
            sandboxes=sandboxes,
            run=self.state,
            job=Job(folder.parent),
            folder=folder,
            reviewing=Reviewing(task, reviewer, repetitions, self.state, asks_scored_checks) if reviewer else None,
            keep_failed=options.keep_failed,
            parameters=case.parameters,
        )

    def _plan(self, slots: Sequence[Slot], reruns_failures: bool) -> JobPlan:
        benchmark = self.benchmarks[Path(slots[0].root)]
        arms = {slot.arm: benchmark.variants[slot.variant] for slot in slots if not slot.skip_reason}
        return JobPlan(
            started_at=datetime.now(UTC),
            tasks=[*benchmark.tasks, *benchmark.ignored],
            variants=sorted(arms, key=lambda arm: list(benchmark.variants).index(arms[arm].name)),
            ablated=[arm for arm, variant in arms.items() if variant.omission],
            trials=[slot.planned for slot in slots],
            reruns_failures=reruns_failures,
            baseline=self.baseline.name if self.baseline else None,
            **self.options.model_dump(include={"reuse", "tolerance", "target_drop", "by"}),
        )

    def _named_baseline(self) -> Baseline | None:
        known = (name for root, own in self.benchmarks.items() for name in (*variant_names(root), *own.variants))
        written = self.options.baseline
        return Baseline.named(written, list(dict.fromkeys(known)), self.options.start) if written else None

    def _job_of(self, root: Path, name: str) -> Job:
        if not (home := self.options.path(self.options.jobs_dir)):
            return Job(folders.jobs_folder(root) / name)
        return Job(home.resolve() / (f"{name}__{digest(str(root))[:6]}" if len(self.benchmarks) > 1 else name))


def _allow_open_files(count: int) -> None:
    """Each trial holds some pipes and locks, and the usual limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard) if hard > 0 else count), hard))


def _sweep_quietly(run: RunState) -> None:
    with suppress(InfrastructureError, OSError):
        sweep(run)
