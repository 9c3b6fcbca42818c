"""Runs every check of a benchmark, and words the result."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from pytest_nasde.agents.base import Plan
from pytest_nasde.authoring.check import answers, files, tables, verdicts
from pytest_nasde.authoring.check.search import Sightings, search
from pytest_nasde.authoring.check.subject import Subject
from pytest_nasde.authoring.keyless import plan_without_keys
from pytest_nasde.authoring.visiting import visited
from pytest_nasde.benchmark.files import files_digest
from pytest_nasde.benchmark.folders import jobs_folder
from pytest_nasde.benchmark.loading import Benchmark
from pytest_nasde.benchmark.sources.starting_tree import pin_source
from pytest_nasde.benchmark.variables import unset_variable
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Findings, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.host.run_state import Key
from pytest_nasde.host.text import counted, some, table
from pytest_nasde.host.threads import in_parallel
from pytest_nasde.results.store import EVIDENCE_MARKER, Job, Trial
from pytest_nasde.reviewers.cli import CliReviewer
from pytest_nasde.reviewers.registry import choose_reviewer
from pytest_nasde.sandboxes.base import SandboxFactory
from pytest_nasde.session.session import Session
from pytest_nasde.trial.preflight import check_task, sandbox_problems

_SEARCHING = Key[None]("searching")

_COLUMNS = ("sandbox", "oracle", "nop", "image")


class Audit:
    def __init__(self, benchmark: Benchmark, session: Session, findings: Findings) -> None:
        self.benchmark, self.session, self.findings = benchmark, session, findings
        self.run, self._preflight = session.state, session.preflight()
        self.subjects = [Subject(task) for task in benchmark.tasks.values()]
        self._unchecked: list[str] = []
        self._is_static = True

    @property
    def has_faults(self) -> bool:
        return any(findings.problems for findings in self._all_findings())

    def read_files(self) -> None:
        for subject in self.subjects:
            self._check_task(subject)
            files.check_rubric(subject)
            files.check_refs(subject)
            for variant in self.benchmark.variants.values():
                if variant.covers(subject.task):
                    self._plan(subject, variant)
            self._check_staged(subject)
        self.findings.warnings += self._preflight.alike_variants()
        for variant in self.benchmark.variants.values():
            self.findings.warnings += files.moving_refs(variant)
        with self.findings.gathering():
            if isinstance(reviewer := choose_reviewer(self.benchmark.project), CliReviewer):
                self.findings.problems += [f"{reviewer.where}.{problem}" for problem in reviewer.problems()]

    def run_trials(self, repeats: int, workers: int) -> None:
        self._is_static = False
        if repeats == 1:
            self._unchecked.append("whether the verdicts repeat, because of --repeats 1")
        ready = {subject: chosen for subject in self.subjects if (chosen := self._sandboxes(subject))}
        arms = [(subject, variant) for subject in ready for variant in verdicts.variants_to_try(subject)]
        kept = Job(jobs_folder(self.benchmark.project.root) / Job.new_name())

        def attempt(planned: tuple[Subject, str, int]) -> Trial:
            subject, variant, number = planned
            return self.session.control_trial(verdicts.unpaid(subject.task), variant, number)

        # Every task's first trial comes early, so that the workers build different images.
        planned = [(*arm, number) for number in range(1, repeats + 1) for arm in arms]
        planned.sort(key=lambda own: (own[2], own[1] == "nop"))
        trials = dict(zip(planned, in_parallel(attempt, planned, workers), strict=True))
        for subject, variant in arms:
            own = [trials[subject, variant, number] for number in range(1, repeats + 1)]
            verdicts.judge(subject, variant, own, kept.folder)
        for trial in (trial for subject in ready for trial in subject.evidence):
            _keep(trial, kept)
        self._search_images(ready, workers)

    def read_instructions(self) -> None:
        """After any trials, which show what the solution really adds."""
        for subject in self.subjects:
            with _reporting(subject):
                files.check_instruction(subject)

    def lines(self) -> list[str]:
        sections = []
        if self.subjects and not self._is_static:
            rows = [[s.task.name, *(s.results.get(column, "unchecked") for column in _COLUMNS)] for s in self.subjects]
            sections.append(table(["task", *_COLUMNS], rows))
        if self.subjects:
            sections.append(tables.coverage_lines(self.subjects))
        if any(subject.plans for subject in self.subjects):
            sections.append(tables.context_lines(self.subjects))
        static = ["the verdicts and the images, because of --static"] if self._is_static else []
        found = {
            "unchecked": [*static, *self._unchecked, *(text for s in self.subjects for text in s.unchecked)],
            "warning": [text for findings in self._all_findings() for text in findings.warnings],
            "fault": [text for findings in self._all_findings() for text in findings.problems],
        }
        found = {word: list(dict.fromkeys(texts)) for word, texts in found.items()}
        sections += [[f"{word}: {text}".replace("\n", "\n    ") for text in texts] for word, texts in found.items()]
        faults, warnings = (counted(len(found[word]), word) for word in ("fault", "warning"))
        sections.append([f"{faults}, {warnings}, {len(found['unchecked'])} unchecked"])
        return [line for section in sections if section for line in ("", *section)]

    def _all_findings(self) -> list[Findings]:
        return [self.findings, *(subject.findings for subject in self.subjects)]

    def _check_task(self, subject: Subject) -> None:
        own = Findings()
        check_task(subject.task, self.run, own)
        with suppress(ConfigError):
            subject.source = pin_source(subject.task, self.run)
        with own.gathering():
            subject.task.variables("solution")
            _ = subject.task.solution
        subject.can_run = not own.problems
        subject.findings.problems += [problem for problem in own.problems if not unset_variable(problem)]
        if unset := [f"${{{name}}}" for problem in own.problems if (name := unset_variable(problem))]:
            subject.skip(f"its trials and image, which need {some(unset)}")

    def _plan(self, subject: Subject, variant: Variant) -> None:
        keyless = partial(plan_without_keys, findings=self.findings)
        if plan := self._preflight.agent(subject.task, variant, self.findings, keyless):
            subject.plans[variant.name] = plan

    def _check_staged(self, subject: Subject) -> None:
        with _reporting(subject):
            hidden = answers.answers_of(subject) if subject.plans else []
            for name, plan in subject.plans.items():
                if staged := answers.staged_answers(hidden, plan):
                    subject.fault("", f"the variant {name} gives the agent {some(staged)}; take that out of its files")

    def _sandboxes(self, subject: Subject) -> SandboxFactory | None:
        if not subject.can_run:
            return None
        with _reporting(subject):
            sandboxes = self.session.sandbox_for(subject.task)
            subject.results["sandbox"] = sandboxes.name
            if problems := sandbox_problems(subject.task, Plan(trusted=True), sandboxes):
                raise ConfigError(*problems)
            for plan in subject.plans.values():
                subject.findings.warnings += sandbox_problems(subject.task, plan, sandboxes)
            return sandboxes
        return None

    def _search_images(self, ready: dict[Subject, SandboxFactory], workers: int) -> None:
        hidden = {subject: answers.answers_of(subject) for subject in ready}
        sizes = {answer.blob: answer.size for own in hidden.values() for answer in own}
        searched: dict[str, Sightings] = {}

        def look(subject: Subject) -> None:
            task = subject.task
            if any(trial.record.starting_tree is None for trial in subject.evidence):
                return subject.skip("its image, which did not start")
            with _reporting(subject), visited(task, None, ready[subject], self.run, lambda news: None) as sandbox:
                # Tasks often share an image.
                key = digest(sandbox.start_key, files_digest(task.seed_files))
                with self.run.lock(_SEARCHING.of(key)):
                    if key not in searched:
                        searched[key] = search(sandbox, sizes)
                answers.check_image(subject, hidden[subject], searched[key])
            return None

        in_parallel(look, list(ready), workers)


@contextmanager
def _reporting(subject: Subject) -> Iterator[None]:
    """One task's trouble does not end the check of the others."""
    try:
        with subject.findings.gathering():
            yield
    except (InfrastructureError, OSError) as error:
        subject.fault("", str(error))


def _keep(trial: Trial, kept: Job) -> None:
    kept.create()
    (kept.folder / EVIDENCE_MARKER).touch()
    shutil.copytree(trial.folder, kept.folder / trial.folder.name, symlinks=True)
    if tree := trial.record.starting_tree:
        kept.keep_tree(tree, Job(trial.folder.parent).tree_file(tree))
