"""Outputs that the controller makes from the stored trials when the run ends."""

from collections.abc import Iterable
from pathlib import Path

import pytest

from pytest_nasde.benchmark.loading import Benchmark
from pytest_nasde.errors import Findings
from pytest_nasde.plugin.options import only_looks
from pytest_nasde.plugin.run import Run
from pytest_nasde.reports import opik
from pytest_nasde.reports.opik_server import Server
from pytest_nasde.results.store import RESULT, Job


def check_outputs(config: pytest.Config, benchmarks: Iterable[Benchmark], findings: Findings) -> None:
    if config.option.nasde_opik and not only_looks(config):
        for benchmark in benchmarks:
            with findings.gathering():
                Server.configured(benchmark.project)


class Outputs:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._lines: list[tuple[str, bool]] = []

    # Last, so that the JUnit file is written before anything here can be slow or fail.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        jobs = {root: self.run.job(root) for root in self.run.benchmarks}
        for root, job in jobs.items():
            if self.run.config.option.nasde_opik and any(job.folder.glob(f"*/{RESULT}")):
                self._report(session, *self._upload(session, job, root))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line, succeeded in self._lines:
            terminalreporter.write_line(line, red=not succeeded)

    def _upload(self, session: pytest.Session, job: Job, root: Path) -> tuple[bool, list[str]]:
        # xdist also ends a run under -x as interrupted, though nobody is waiting for it to stop.
        if session.exitstatus != pytest.ExitCode.INTERRUPTED or self._reached_maxfail(session):
            try:
                return opik.upload(job, Server.configured(self.run.benchmarks[root].project), root)
            except KeyboardInterrupt:
                session.exitstatus = pytest.ExitCode.INTERRUPTED
        return False, ["opik: not uploaded, because the run was interrupted", opik.retry_line(job, root)]

    def _reached_maxfail(self, session: pytest.Session) -> bool:
        return 0 < (self.run.config.option.maxfail or 0) <= session.testsfailed

    def _report(self, session: pytest.Session, succeeded: bool, lines: list[str]) -> None:
        self._lines += [(line, succeeded) for line in lines]
        if not succeeded and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
