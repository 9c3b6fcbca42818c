"""A trial's properties, and the text of its failure."""

from shlex import quote

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.host.text import counted, one_line, printable, some
from pytest_nasde.reports.scores import points
from pytest_nasde.results.records import FAILING_MARKS, TrialRecord
from pytest_nasde.results.store import Trial

_FILES_SHOWN = 20


def properties(trial: Trial, *, with_figures: bool) -> list[tuple[str, object]]:
    """Only one test of a trial carries the figures, so that adding them up over a file counts each trial once."""
    record, tokens = trial.record, trial.record.tokens
    values: dict[str, object] = {"task": record.task, "variant": record.variant, "attempt": record.attempt}
    values |= {"agent": record.agent.name, "model": record.agent.model}
    values["answered_by"] = ",".join(record.agent.answered_by) or None
    if with_figures:
        values |= {
            "reward": record.reward,
            "score": None if trial.score is None else round(trial.score, 6),
            **{f"score.{name}": round(mean, 6) for name, mean in trial.scores.items()},
            "tokens.input": tokens and tokens.input,
            "tokens.cached": tokens and tokens.cached,
            "tokens.output": tokens and tokens.output,
            "cost_usd": record.cost_usd,
            "review_cost_usd": trial.assessment.cost_usd,
            "failed_reviews": len(trial.assessment.failed_reviews) or None,
            "duration_sec": record.duration_sec,
            "reused_from": record.reused_from,
            "marks": ",".join(record.marks) or None,
        }
    values["trial_dir"] = str(trial.folder)
    return [
        (f"nasde.{name}", one_line(value) if isinstance(value, str) else value)
        for name, value in values.items()
        if value is not None
    ]


def _shortfall(record: TrialRecord) -> str:
    return f"reward {record.reward:g}, and {record.pass_threshold:g} is needed"


def explanation(trial: Trial) -> str:
    """Why a trial did not pass. The first line stands alone in short summaries."""
    record, marks = trial.record, trial.record.mark_texts()
    failed = [check for check in record.checks if check.required and not check.passed and check.fraction is not None]
    if record.error:
        lines = [f"{record.error.kind} error: {record.error.message}"]
    elif failed:
        lines = [f"{counted(len(failed), 'required check')} failed: {one_line(some([c.name for c in failed]))}"]
        if record.rewards and record.reward is not None and record.reward < record.pass_threshold:
            lines.append(_shortfall(record))
    elif record.reward is None or record.marks.keys() & FAILING_MARKS:
        lines = ["; ".join(marks)]
        marks = []
    else:
        lines = [_shortfall(record)]
    lines += [f"Note: {text}" for text in marks]
    lines += [f"Control ({control.name}): {control.result}" for control in record.controls]
    for step in record.steps:
        rewards = ", ".join(f"{key} {value:g}" for key, value in step.rewards.items())
        lines.append(one_line(f"Step {step.name}: {rewards or 'no reward'}"))
    if record.agent.exit_code:
        where = f"steps/{record.steps[-1].name}/agent/" if record.steps else "agent/"
        lines.append(f"Note: the agent exited {record.agent.exit_code}; its output is under {where}")
    if record.discarded_tries:
        lines.append(f"Note: this was try {len(record.discarded_tries) + 1}")
    if scores := trial.assessment.dimensions:
        lines.append("Scores: " + ", ".join(f"{name} {points(score)}" for name, score in scores.items()))
    for check in failed:
        lines += ["", f"Failed check: {one_line(check.name)}", *(f"    {line}" for line in check.detail.splitlines())]
    if record.verifier.exit_code is not None or record.verifier.output_end:
        ending = "was stopped" if record.verifier.exit_code is None else f"exited {record.verifier.exit_code}"
        output = [f"    {line}" for line in record.verifier.output_end.splitlines()]
        lines += ["", f"test.sh {ending}" + (", ending with:" if output else " and printed nothing"), *output]
    if "changes" in record.phases_sec:
        lines += ["", "Files changed:" if record.changes else "No files changed"]
        lines += [f"    {change.status:9}{one_line(change.path)}" for change in record.changes[:_FILES_SHOWN]]
        lines += [f"    and {len(record.changes) - _FILES_SHOWN:,} more"] if record.changes[_FILES_SHOWN:] else []
    if record.kept_sandbox:
        lines += ["", f"The sandbox was kept. Open it with: nasde shell {quote(shown(trial.folder))}"]
    elif record.not_kept_because:
        lines += ["", f"The sandbox could not be kept: {record.not_kept_because}"]
    return printable("\n".join([*lines, "", f"Trial folder: {shown(trial.folder)}"]))
