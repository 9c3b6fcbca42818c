"""Finds the benchmarks that a run is pointed at and opens its session, before any worker starts."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_nasde.benchmark import folders
from pytest_nasde.benchmark.documents import shown
from pytest_nasde.errors import Findings
from pytest_nasde.host.threads import interrupted_by_sigterm
from pytest_nasde.plugin import trials
from pytest_nasde.plugin.collection import Collection
from pytest_nasde.plugin.options import (
    SESSION,
    asks_for_trials,
    ini_problems,
    is_left_out,
    named_variants,
    only_looks,
    path_of,
    usage_error,
)
from pytest_nasde.plugin.other_plugins import Timeouts
from pytest_nasde.plugin.own_modules import OwnModules
from pytest_nasde.session.inputs import load_each, runnable
from pytest_nasde.session.options import Options
from pytest_nasde.session.preflight import check_outputs
from pytest_nasde.session.session import Session


def activate(config: pytest.Config) -> None:
    register, cleanup = config.pluginmanager.register, ExitStack()
    config.add_cleanup(cleanup.close)
    cleanup.enter_context(interrupted_by_sigterm())
    if not asks_for_trials(config) and (shortcut := config.pluginmanager.get_plugin("lfplugin-collwrapper")):
        # --lf would pass over the files of ordinary tests, and a project's usual run would look like a benchmark's.
        config.pluginmanager.unregister(shortcut)
    if handed := getattr(config, "workerinput", {}).get("nasde"):
        from pytest_nasde.plugin.scheduler import Worker

        session, config.args = pickle.loads(handed["session"]), handed["args"]
        register(Worker(session))
    else:
        from pytest_nasde.plugin.controller import Controller

        session = cleanup.enter_context(_open(config))
        # On Linux the first two lead to the file that the terminal's output is sent to.
        outputs = ("/dev/stdout", "/dev/stderr", config.getoption("xmlpath", None))
        session.will_write(Path(os.path.expandvars(own)).expanduser() for own in outputs if own)
        register(Controller(config, session))
    config.stash[SESSION] = session
    register(collection := Collection(config, session))
    register(trials)
    register(Timeouts(lambda: collection.stands_down))
    if len(session.benchmarks) > 1:
        register(OwnModules(session.benchmarks))


def _open(config: pytest.Config) -> Session:
    parsed = vars(config.option)
    given = {name: parsed[f"nasde_{name}"] for name in Options.model_fields if f"nasde_{name}" in parsed}
    given |= {"variants": named_variants(config), "start": config.invocation_params.dir}
    options, findings = Options.of(**given), Findings()
    if config.option.nasde_variant and not (options.variants or options.all_variants):
        # An unset shell variable must not pass for "the default one".
        findings.problems.append("--nasde-variant: is empty, so no variant was chosen")
    around, under = _find_roots(config)
    roots = list(dict.fromkeys([*around, *under]))
    loaded = load_each(roots, options, around, lambda folder: is_left_out(folder, config))
    benchmarks = runnable(loaded, options, findings)
    if not benchmarks:
        where = ", ".join(shown(Path(argument)) for argument in config.args)
        findings.problems.append(
            f"no benchmark was found under {where}; a benchmark is a folder with tasks/*/task.toml"
        )
    findings.problems += ini_problems(config)
    check_outputs(options, (own.project for own in benchmarks), findings, uploads=not only_looks(config))
    with findings.gathering():
        session = Session(benchmarks, **given)
    if findings.problems and asks_for_trials(config):
        raise usage_error(findings.problems)
    # Otherwise they count only if collection finds no ordinary test.
    session.findings = findings
    return session


def _find_roots(config: pytest.Config) -> tuple[list[Path], list[Path]]:
    """The benchmarks around the given paths, and those under them."""

    def roots_under(top: Path) -> list[Path]:
        return folders.benchmarks_under(
            top, lambda path: config.hook.pytest_ignore_collect(collection_path=path, config=config)
        )

    paths = [path_of(argument, config) for argument in config.args]
    if asks_for_trials(config) and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        # `testpaths` lists the ordinary tests, and seldom the benchmark.
        outside = [
            root for root in roots_under(config.invocation_params.dir) if not any(map(root.is_relative_to, paths))
        ]
        config.args += [str(root) for root in outside]
        paths += outside
    roots = [root for path in paths if (root := folders.enclosing_benchmark(path))]
    if not asks_for_trials(config):
        return roots, []
    under = [root for path in paths if path.is_dir() for root in roots_under(path)]
    return roots, under if roots or under else roots_under(config.rootpath)
