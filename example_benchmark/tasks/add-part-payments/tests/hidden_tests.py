"""Checks through the command line only, so any model and file layout is accepted."""

import csv
import io
import json
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from invoicer.cli import main


class CommandLineCase(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.book = Path(folder.name, "book.json")

    def invoicer(self, *args, status=0):
        """Run a command and return its standard output, or its standard error if it is meant to fail."""
        stdout, stderr = io.StringIO(), io.StringIO()
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                actual = main(["--book", str(self.book), *args])
            except SystemExit as stop:
                actual = stop.code
        self.assertEqual(actual, status, f"exit status of {args}: {stderr.getvalue()}")
        return (stderr if status else stdout).getvalue()


class PartPaymentTest(CommandLineCase):
    """Every test starts from an existing book with one invoice for 120.00, due on 2025-01-31."""

    def setUp(self):
        super().setUp()
        self.write_old_book(paid_on=None)

    def write_old_book(self, paid_on):
        record = {
            "number": "2025-001",
            "customer": "Harbour Cafe",
            "issued_on": "2025-01-01",
            "due_on": "2025-01-31",
            "lines": [{"description": "Design", "quantity": 2, "unit_cents": 5000, "tax_percent": 20}],
            "paid_on": paid_on,
        }
        self.book.write_text(json.dumps({"invoices": [record]}))

    def pay(self, amount, day="2025-01-10"):
        self.invoicer("pay", "2025-001", "--amount", amount, "--date", day)

    def owed(self, day):
        return [row.split()[-5:] for row in self.invoicer("aging", "--date", day).splitlines()[1:]]

    def assert_shown(self, status, last_label, last_amount):
        rows = self.invoicer("show", "2025-001").splitlines()
        self.assertIn(f"Status: {status}", rows)
        self.assertEqual(rows[-1], f"{last_label:<30} {last_amount:>10}")

    def assert_exported(self, paid_on):
        (row,) = csv.DictReader(self.invoicer("export").splitlines())
        self.assertEqual((row["paid_on"], row["gross"]), (paid_on, "120.00"))

    def assert_refused(self, *args):
        before = self.book.read_bytes()
        self.assertRegex(self.invoicer(*args, status=1), "^error: ")
        self.assertEqual(self.book.read_bytes(), before)

    def test_an_open_invoice_looks_as_before(self):
        self.assert_shown("open", "Total", "120.00")

    def test_payments_add_up_to_the_cent(self):
        for amount in ("19.99", "0.29", "0.29"):
            self.pay(amount)
        self.assert_shown("part paid", "Balance", "99.43")
        self.assert_exported(paid_on="")

    def test_the_paid_date_is_the_latest_payment_date(self):
        self.pay("100", "2025-02-20")
        self.pay("20", "2025-01-10")
        self.assert_shown("paid on 2025-02-20", "Total", "120.00")
        self.assert_exported(paid_on="2025-02-20")

    def test_no_amount_pays_the_rest(self):
        self.pay("40")
        self.invoicer("pay", "2025-001", "--date", "2025-01-20")
        self.assert_shown("paid on 2025-01-20", "Total", "120.00")
        self.assert_refused("pay", "2025-001", "--date", "2025-01-21")

    def test_aging_uses_the_balance_on_that_day(self):
        self.pay("80", "2025-02-20")
        self.pay("40", "2025-01-10")
        self.assertEqual(self.owed("2025-01-09"), [["120.00", "0.00", "0.00", "0.00", "120.00"]])
        self.assertEqual(self.owed("2025-01-10"), [["80.00", "0.00", "0.00", "0.00", "80.00"]])
        self.assertEqual(self.owed("2025-02-19"), [["0.00", "80.00", "0.00", "0.00", "80.00"]])
        self.assertEqual(self.owed("2025-02-20"), [])

    def test_bad_payments_are_refused(self):
        self.pay("40", "2025-01-20")
        for amount in ("0", "80.01", "1.005", "forty"):
            with self.subTest(amount):
                self.assert_refused("pay", "2025-001", "--amount", amount, "--date", "2025-01-10")
        self.assert_refused("pay", "2025-001", "--amount", "10", "--date", "2024-12-31")

    def test_a_part_paid_invoice_cannot_be_discarded(self):
        self.pay("0.01")
        self.assert_refused("discard", "2025-001")

    def test_an_invoice_paid_in_an_old_book_stays_paid(self):
        self.write_old_book(paid_on="2025-01-15")
        self.assert_refused("pay", "2025-001", "--amount", "1", "--date", "2025-01-20")
        self.assert_refused("discard", "2025-001")
        self.invoicer("new", "Mill Bakery", "--line", "Signs:1:250.00:20", "--date", "2025-06-01")
        self.assert_shown("paid on 2025-01-15", "Total", "120.00")
        self.assertEqual(self.owed("2025-01-14"), [["120.00", "0.00", "0.00", "0.00", "120.00"]])
        self.assertEqual(self.owed("2025-01-15"), [])
