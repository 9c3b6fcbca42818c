"""Has each trial of a run reused, run or skipped, once, whichever test or worker asks for it first."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pytest_nasde.benchmark.loading import Benchmark
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.results.history import Earlier
from pytest_nasde.results.plan import JobPlan, Skip
from pytest_nasde.results.records import Failure, Fingerprints
from pytest_nasde.results.store import RESULT, UNJUDGED, Job, Trial
from pytest_nasde.results.summary import grouped
from pytest_nasde.session import reuse
from pytest_nasde.session.budget import Budget, NoRoom
from pytest_nasde.session.costs import Costs, Needs
from pytest_nasde.session.options import Options
from pytest_nasde.session.plan import Slot
from pytest_nasde.trial.identity import fingerprints_of
from pytest_nasde.trial.judging.outcome import conclude
from pytest_nasde.trial.recording import add_up_usage, new_record
from pytest_nasde.trial.runner import Runner, reviewed
from pytest_nasde.trial.spec import TrialSpec
from pytest_nasde.trial.status import LIMIT, Status

_RUNNING = Key[None]("running")
_REFUSED = Key[str]("refused trial")
_SKIPPED = Key[tuple[str, Skip, str]]("skipped")
_SLOTS = Key[list[Slot]]("slots")


class Skipped(Exception):
    """The trial was not started, for the reason that the message gives."""


@dataclass
class Dispatcher:
    options: Options
    state: RunState
    benchmarks: dict[Path, Benchmark]
    planned_spec: Callable[[Slot], TrialSpec]
    """As the files and options have it, whatever a fixture may replace."""
    _offers: dict[Job, reuse.Offers] = field(default_factory=dict)
    _unstored: dict[Path, Trial] = field(default_factory=dict)

    def begin(self, slots: Sequence[Slot]) -> None:
        if self.options.max_cost is not None:
            self.state.put(LIMIT, self.options.max_cost)
            self.state.put(_SLOTS, list(slots))

    def trial_in(self, folder: Path, make_spec: Callable[[], TrialSpec]) -> Trial:
        with self.state.lock(_RUNNING.of(folder)):
            if folder in self._unstored:
                return self._unstored[folder]
            if (folder / RESULT).exists():
                return Trial.load(folder)
            if reason := self.state.get(_REFUSED.of(folder)):
                raise Skipped(reason)
            trial = self._reuse_or_run(make_spec())
            if not (folder / RESULT).exists():
                # The disk had no room for it, and its other tests must not pay for it again.
                self._unstored[folder] = trial
            return trial

    def skip(self, folder: str | Path, kind: Skip, reason: str) -> None:
        """The plan keeps the first reason. That one of a trial's tests was skipped does not stop the others."""
        if kind != "by_test":
            self.state.put(_REFUSED.of(folder), reason)
        if not self.state.get(_SKIPPED.of(folder)):
            self.state.put(_SKIPPED.of(folder), (str(folder), kind, reason))

    def note_skips(self, plan: JobPlan, job: Job) -> None:
        if not (skipped := {folder: (kind, reason) for folder, kind, reason in self.state.all(_SKIPPED)}):
            return
        for trial in plan.trials:
            folder = job.trial_folder(trial.task, trial.variant, trial.attempt)
            if str(folder) in skipped and not folder.exists():
                trial.skipped, trial.reason = skipped[str(folder)]

    def store_crash(self, slot: Slot, message: str) -> Trial:
        """For a trial whose process died, so that it is neither lost nor paid for again."""
        benchmark, folder = self.benchmarks[Path(slot.root)], Path(slot.folder)
        task, status = benchmark.tasks[slot.task], Status(self.state, folder)
        if (folder / UNJUDGED).exists():
            record = Trial.load(folder, name=UNJUDGED).record
        else:
            record = new_record(task, replace(benchmark.variants[slot.variant], name=slot.arm), slot.attempt)
            add_up_usage(record, status.calls())
        record.error = Failure(kind=Fault.CRASH, message=message)
        conclude(record, task)
        trial = Trial(folder, record)
        trial.save()
        status.update(None, status.calls())
        return trial

    def _reuse_or_run(self, spec: TrialSpec) -> Trial:
        prints, earlier = self._claim(spec) if self.options.reuse else (None, None)

        def work() -> Trial:
            if not earlier:
                return Runner(spec, prints=prints).run()
            copy = reuse.copy_into_job(earlier, spec)
            return reviewed(copy, spec) if earlier.state == "judged" else Runner(spec, copy.record, prints).run()

        if self.options.max_cost is None or not (needs := self._costs.needs(spec, earlier)):
            return work()
        budget = Budget(self.state, self.options.max_cost, self._costs, self._is_to_come)
        try:
            return budget.spend_on(spec, needs, self._needs_of_other_arms(spec, needs), work)
        except NoRoom as error:
            if not (reason := self.state.get(_REFUSED.of(spec.folder))):
                self.skip(spec.folder, "budget", reason := str(error))
            raise Skipped(reason) from None

    @cached_property
    def _costs(self) -> Costs:
        return Costs(self.state)

    @cached_property
    def _heats(self) -> dict[tuple[str, str, int], list[Slot]]:
        slots = map(Slot._make, self.state.get(_SLOTS) or [])
        return grouped(slots, lambda slot: (slot.root, slot.task, slot.attempt))

    def _is_to_come(self, folder: str) -> bool:
        return not Path(folder, RESULT).exists() and self.state.get(_REFUSED.of(folder)) is None

    def _needs_of_other_arms(self, spec: TrialSpec, own: Needs) -> dict[str, Needs]:
        found = {}
        for slot in self._heats.get((str(spec.task.project.root), spec.task.name, spec.attempt), []):
            if slot.folder != str(spec.folder) and self._is_to_come(slot.folder):
                # If only a fixture can supply its parts, it is taken to be like this one.
                found[slot.folder] = own
                with suppress(ConfigError, InfrastructureError):
                    other = self.planned_spec(slot)
                    earlier = self._claim(other)[1] if self.options.reuse and slot.arm == slot.variant else None
                    found[slot.folder] = self._costs.needs(other, earlier)
        return {folder: needs for folder, needs in found.items() if needs}

    def _claim(self, spec: TrialSpec) -> tuple[Fingerprints | None, Earlier | None]:
        # What keeps a trial from being fingerprinted will be its error when it runs.
        with suppress(ConfigError, InfrastructureError):
            if spec.job not in self._offers:
                self._offers[spec.job] = reuse.Offers(self.state, spec.job)
            prints = fingerprints_of(spec, spec.agent.plan(spec.task, spec.variant))
            return prints, self._offers[spec.job].claim(spec, prints)
        return None, None
