"""The command-line options, and what else is kept on pytest's `config`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_nasde.host.arguments import amount, count, fraction, name

if TYPE_CHECKING:
    from pytest_nasde.session.session import Session

SESSION: "pytest.StashKey[Session]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("nasde", "benchmarks of coding agents").addoption
    add("--nasde-variant", action="append", default=[], metavar="A[,B]", help="Variants to run. Repeatable.")
    add("--nasde-all-variants", action="store_true", help="Run every variant in variants/.")
    add("--nasde-attempts", type=count, default=1, metavar="N", help="Independent tries per task and variant.")
    add("--nasde-sandbox", type=name, metavar="NAME", help="auto (default), docker, local, kubernetes or your own.")
    add("--nasde-allow-unconfined", action="store_true", help="Let an agent use the local sandbox without bubblewrap.")
    add("--nasde-model", type=name, metavar="MODEL", help="Use this model instead of each variant's.")
    add("--nasde-effort", type=name, metavar="LEVEL", help="Use this reasoning effort instead of each variant's.")
    add("--nasde-timeout", type=amount, metavar="SECONDS", help="Give the agent this long, not each task's limit.")
    add("--nasde-without-eval", action="store_true", help="Skip the model's reviews.")
    add("--nasde-eval-repetitions", type=count, metavar="N", help="Reviews per trial; also for oracle and nop.")
    add("--nasde-keep-failed", action="store_true", help="Keep each failed trial's sandbox for `nasde shell`.")
    add("--nasde-opik", action="store_true", help="Upload the trials to Opik when the run ends.")
    add("--nasde-baseline", type=name, metavar="VARIANT|PATH", help="Compare with this, and gate on the result.")
    add("--nasde-tolerance", type=fraction, default=0, metavar="X", help="The drop that the gate puts up with.")
    add("--nasde-target-drop", type=fraction, default=0.1, metavar="X", help="Say what catching X takes.")
    add("--nasde-by", action="append", default=[], metavar="KEY", help="Break the comparison down by task metadata.")
    add("--nasde-reuse", action="store_true", help="Take equal trials from earlier jobs, and run only the rest.")
    add("--nasde-max-cost", type=amount, metavar="USD", help="The most that the run should spend.")
    add("--nasde-ablate", action="store_true", help="Also run each variant without each of its parts.")
    add("--nasde-html", type=name, metavar="PATH", help="Write a report as one offline page.")
    add("--nasde-markdown", type=name, metavar="PATH", help="Write a report for a pull request or job summary.")
    add("--nasde-jobs-dir", type=name, metavar="DIR", help="Store results here instead of the benchmark's jobs/.")
    parser.addini("nasde_junit_properties", "Add nasde.* properties to reports.", type="bool", default=True)
    parser.addini("nasde_progress_sec", "Seconds between reports on running trials; 0 for none.", "float", default=30)


def asks_for_trials(config: pytest.Config) -> bool:
    return bool(config.option.nasde_variant or config.option.nasde_all_variants or config.option.nasde_baseline)


def path_of(argument: str, config: pytest.Config) -> Path:
    return Path(os.path.normpath(config.invocation_params.dir / str(argument).partition("::")[0]))


def is_left_out(folder: Path, config: pytest.Config) -> bool:
    """By --ignore or --ignore-glob, or lying in a folder that is."""
    ignored = {path_of(path, config) for path in config.getoption("ignore") or []}
    globs = config.getoption("ignore_glob") or []
    return bool(ignored or globs) and any(
        own in ignored or any(map(own.match, globs))
        for own in (folder, *folder.parents[:-1])
        if own not in config.rootpath.parents
    )


def named_variants(config: pytest.Config) -> list[str]:
    names = (word.strip() for value in config.option.nasde_variant for word in value.split(","))
    return list(dict.fromkeys(filter(None, names)))


def only_looks(config: pytest.Config) -> bool:
    """The run lists tests or fixtures, and sets none up."""
    modes = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")
    return any(config.getoption(mode, False) for mode in modes)


def ini_problems(config: pytest.Config) -> list[str]:
    """pytest parses a setting when it is first read, which could be after a trial has been paid for."""
    problems = []
    try:
        config.getini("nasde_junit_properties")
    except (ValueError, TypeError, pytest.UsageError):
        problems.append("nasde_junit_properties: should be true or false")
    try:
        progress_interval(config)
    except (ValueError, TypeError, pytest.UsageError):
        problems.append("nasde_progress_sec: should be a number of seconds up to 86,400, or 0 for no reports")
    return [f"{config.inipath.name if config.inipath else '-o'}: {problem}" for problem in problems]


def progress_interval(config: pytest.Config) -> float:
    seconds = float(config.getini("nasde_progress_sec"))
    if not 0 <= seconds <= 86_400:
        raise ValueError(seconds)
    return seconds


def usage_error(problems: list[str]) -> pytest.UsageError:
    from pytest_nasde.host.text import printable

    lines = [f"  - {printable(problem)}".replace("\n", "\n    ") for problem in dict.fromkeys(problems)]
    return pytest.UsageError("\n".join(["nasde: no trial was started, because:", *lines]))
