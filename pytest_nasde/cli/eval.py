"""Review a job's stored trials by today's rubric. No agent runs, and only missing reviews are added."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_nasde.benchmark.folders import named_tasks
from pytest_nasde.cli.locating import JOB_HELP, add_project_option, benchmark_root, job_named, task_of
from pytest_nasde.errors import Findings
from pytest_nasde.host.arguments import count
from pytest_nasde.host.text import counted, one_line

if TYPE_CHECKING:
    from pytest_nasde.benchmark.project import Project
    from pytest_nasde.benchmark.task import Task
    from pytest_nasde.host.run_state import RunState
    from pytest_nasde.results.store import Trial
    from pytest_nasde.trial.review import Reviewing


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help=JOB_HELP)
    add_project_option(parser)
    parser.add_argument("--eval-model", metavar="MODEL", help="Use this model instead of nasde.toml's.")
    parser.add_argument("--eval-backend", metavar="NAME", help="anthropic, claude, codex or module:Class.")
    parser.add_argument(
        "--eval-repetitions", type=count, metavar="N", help="Reviews per trial. Also covers oracle and nop."
    )
    parser.add_argument("--max-concurrent-eval", type=count, default=4, metavar="N", help="Trials reviewed at once.")
    parser.add_argument("--with-opik", action="store_true", help="Upload the job to Opik afterwards.")


def run(arguments: argparse.Namespace) -> int:
    from pytest_nasde.host.threads import in_parallel
    from pytest_nasde.reports.opik.server import Server
    from pytest_nasde.reports.opik.upload import upload
    from pytest_nasde.reports.scores import score_lines
    from pytest_nasde.session.session import Session

    job = job_named(arguments.job, arguments.project_dir)
    trials = job.trials()
    project, tasks = _load(benchmark_root(arguments.project_dir, job.folder), trials, arguments)
    # Before any review is paid for.
    server = Server.configured(project) if arguments.with_opik else None
    with Session([]) as session:
        work = _plan(project, tasks, trials, arguments.eval_repetitions, session.state)
        missing = sum(reviewing.missing(trial) for reviewing, trial in work)
        reviewer = f" by {work[0][0].reviewer.name} ({work[0][0].reviewer.model})" if work else ""
        print(one_line(f"adding {counted(missing, 'review')}{reviewer}, for {counted(len(work), 'trial')}"), flush=True)
        if work and (note := work[0][0].setup.note):
            print(f"the reviewer: {note}")
        done = in_parallel(lambda pair: pair[0].complete(pair[1]), work, arguments.max_concurrent_eval)
    print("\n".join(score_lines(job.trials())))
    arrived, lines = upload(job, server, project.root) if server else (True, [])
    for line in lines:
        print(line)
    return int(
        not arrived
        or any(
            trial.assessment.failed_reviews or reviewing.missing(trial)
            for (reviewing, _), trial in zip(work, done, strict=True)
        )
    )


def _load(root: Path, trials: "list[Trial]", arguments: argparse.Namespace) -> "tuple[Project, dict[str, Task]]":
    """With the reviewer that the options ask for. The tasks are keyed by the names that the trials know them by."""
    from dataclasses import replace

    from pytest_nasde.benchmark.project import load_project
    from pytest_nasde.benchmark.task_loading import load_task

    findings = Findings()
    project = load_project(root, findings)
    given = {"model": arguments.eval_model, "backend": arguments.eval_backend}
    evaluation = project.config.evaluation.model_copy(update={key: value for key, value in given.items() if value})
    project = replace(project, config=project.config.model_copy(update={"evaluation": evaluation}))
    folders, tasks = named_tasks(project.root), {}
    for stored, trial in sorted({trial.record.task: trial for trial in trials}.items()):
        name = task_of(trial, project.root, folders)
        if name is None:
            print(one_line(f"{stored}: is no longer a task of the benchmark, so its trials are left as they are"))
            continue
        with findings.gathering():
            tasks[stored] = load_task(folders[name], project, findings, name)
    findings.raise_problems()
    return project, tasks


def _plan(
    project: "Project", tasks: "dict[str, Task]", trials: "list[Trial]", wanted: int | None, state: "RunState"
) -> "list[tuple[Reviewing, Trial]]":
    from pytest_nasde.agents.registry import traits_named
    from pytest_nasde.reviewers.registry import choose_reviewer
    from pytest_nasde.trial.review import Reviewing, has_work_for_a_reviewer, repetitions_for

    reviewer, work = choose_reviewer(project), []
    for trial in (trial for trial in trials if trial.record.task in tasks and trial.outcome != "error"):
        task, agent = tasks[trial.record.task], trial.record.agent.name
        # An oracle trial that was reviewed on request stays up to date.
        asked = wanted or (project.config.evaluation.eval_repetitions if trial.reviews else None)
        repetitions = repetitions_for(task, agent, asked)
        is_asked = bool(asked or trial.record.check_calls or not traits_named(agent).is_control)
        if has_work_for_a_reviewer(task, repetitions, is_asked):
            work.append((Reviewing(task, reviewer, repetitions, state, is_asked), trial))
    return work
