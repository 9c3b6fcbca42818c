"""The command-line options."""

import pytest

from pytest_nasde.host import arguments


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("nasde", "benchmarks of coding agents").addoption
    add("--nasde-variant", action="append", default=[], metavar="A[,B]", help="Variants to run. Repeatable.")
    add("--nasde-all-variants", action="store_true", help="Run every variant in variants/.")
    add(
        "--nasde-attempts", type=arguments.count, default=1, metavar="N", help="Independent tries per task and variant."
    )
    add(
        "--nasde-sandbox",
        type=arguments.name,
        metavar="NAME",
        help="auto (default), docker, local, kubernetes or module:Class.",
    )
    add("--nasde-allow-unconfined", action="store_true", help="Let an agent use the local sandbox without bubblewrap.")
    add("--nasde-model", type=arguments.name, metavar="MODEL", help="Use this model instead of each variant's.")
    add(
        "--nasde-effort",
        type=arguments.name,
        metavar="LEVEL",
        help="Use this reasoning effort instead of each variant's.",
    )
    add(
        "--nasde-timeout",
        type=arguments.amount,
        metavar="SECONDS",
        help="Give the agent this long instead of each task's limit.",
    )
    add("--nasde-without-eval", action="store_true", help="Skip the model's reviews.")
    add(
        "--nasde-eval-repetitions",
        type=arguments.count,
        metavar="N",
        help="Reviews per trial; also for oracle and nop.",
    )
    add("--nasde-keep-failed", action="store_true", help="Keep each failed trial's sandbox for `nasde shell`.")
    add("--nasde-opik", action="store_true", help="Upload the trials to Opik when the run ends.")
    add(
        "--nasde-baseline",
        type=arguments.name,
        metavar="VARIANT|PATH",
        help="Compare with this, and gate on the result.",
    )
    add(
        "--nasde-tolerance",
        type=arguments.fraction,
        default=0,
        metavar="X",
        help="The drop that the gate puts up with.",
    )
    add("--nasde-target-drop", type=arguments.fraction, default=0.1, metavar="X", help="Say what catching X takes.")
    add("--nasde-by", action="append", default=[], metavar="KEY", help="Break the comparison down by task metadata.")
    add("--nasde-reuse", action="store_true", help="Take equal trials from earlier jobs, and run only the rest.")
    add("--nasde-max-cost", type=arguments.amount, metavar="USD", help="Start nothing more once this is spent.")
    add("--nasde-ablate", action="store_true", help="Also run each variant without each of its parts.")
    add("--nasde-html", type=arguments.name, metavar="PATH", help="Write a report as one offline page.")
    add(
        "--nasde-markdown",
        type=arguments.name,
        metavar="PATH",
        help="Write a report for a pull request or job summary.",
    )
    add("--nasde-jobs-dir", metavar="DIR", help="Store results here instead of the benchmark's jobs/.")
    parser.addini("nasde_junit_properties", "Add nasde.* properties to reports.", type="bool", default=True)
    parser.addini("nasde_progress_sec", "Seconds between reports on running trials; 0 for none.", "float", default=30)


def asks_for_trials(config: pytest.Config) -> bool:
    return bool(config.option.nasde_variant or config.option.nasde_all_variants or config.option.nasde_baseline)


def named_variants(config: pytest.Config) -> list[str]:
    names = (name.strip() for value in config.option.nasde_variant for name in value.split(","))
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
