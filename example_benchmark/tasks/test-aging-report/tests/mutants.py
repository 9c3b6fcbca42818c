"""Runs the agent's tests on the real aging report, on a harmless rewrite of it, and on faulty versions."""

import io
import os
import re
import shutil
import signal
import sys
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

SECONDS_PER_RUN = 30

# What goes wrong: (text in aging.py, its replacement).
MUTANTS = {
    "the due date counts as overdue": ("days_overdue <= 0", "days_overdue < 0"),
    "day 30 is in 31-60": ("days_overdue <= 30", "days_overdue < 30"),
    "day 61 is in 31-60": ("days_overdue <= 60", "days_overdue <= 61"),
    "an invoice issued that day is left out": ("invoice.issued_on <= day", "invoice.issued_on < day"),
    "an invoice issued later is listed": ("invoice.issued_on <= day and ", ""),
    "an invoice paid that day is listed": ("invoice.paid_on > day", "invoice.paid_on >= day"),
    "an invoice paid later is left out": (" or invoice.paid_on > day", ""),
    "invoices in one bucket are not added up": ("+= _gross_cents", "= _gross_cents"),
    "tax is left out": ("net + percent_of(net, rate)", "net"),
    "the total is the largest bucket": ("sum(self.cents_by_bucket", "max(self.cents_by_bucket"),
    "the smallest debt comes first": ("-row.total_cents", "row.total_cents"),
    "ties are not sorted by name": ("(-row.total_cents, row.customer)", "-row.total_cents"),
}


def run_tests(project, show_output):
    os.chdir(project)
    sys.path.insert(0, str(project))
    output = sys.stdout if show_output else io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        suite = unittest.defaultTestLoader.loadTestsFromName("tests.test_aging")
        result = unittest.TextTestRunner(output, verbosity=2).run(suite)
    output.flush()
    return result.wasSuccessful() and result.testsRun > 0


def passes(project, source, show_output=False):
    """Run the tests with `source` as aging.py. A fork imports it afresh, faster than a new interpreter would."""
    (project / "invoicer/aging.py").write_text(source, encoding="utf-8")
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        passed = False
        try:
            signal.alarm(SECONDS_PER_RUN)
            passed = run_tests(project, show_output)
        finally:
            os._exit(0 if passed else 1)
    return os.waitpid(child, 0)[1] == 0


def judge(project):
    source = (project / "invoicer/aging.py").read_text(encoding="utf-8")
    if not (project / "tests/test_aging.py").is_file():
        return "tests/test_aging.py is missing"
    if any(source.count(text) != 1 for text, _ in MUTANTS.values()):
        return "invoicer/aging.py is not the original"
    if not passes(project, source, show_output=True):
        return "the tests must run and pass on the real code"
    if not passes(project, re.sub(r"\b(_was_open|_bucket|_gross_cents)\b", r"_renamed\1", source)):
        return "the tests fail when private functions are renamed"
    missed = 0
    for fault, (text, replacement) in MUTANTS.items():
        survived = passes(project, source.replace(text, replacement))
        print(f"{'MISSED' if survived else 'caught'}: {fault}")
        missed += survived
    return f"the tests missed {missed} of {len(MUTANTS)} faults" if missed else None


def main():
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        for package in ("invoicer", "tests"):
            original = Path(os.environ["NASDE_WORKDIR"], package)
            shutil.copytree(original, project / package, ignore=shutil.ignore_patterns("__pycache__"))
        return judge(project)


if __name__ == "__main__":
    # A cached aging.pyc could hide a mutant of the same size written within the same second.
    sys.dont_write_bytecode = True
    sys.exit(main())
