"""Checks through the command line only, so any way of storing the numbers is accepted."""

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


class NumberingTest(CommandLineCase):
    def new(self, customer="Harbour Cafe", year=2025):
        return self.invoicer("new", customer, "--line", "Design:1:100.00:20", "--date", f"{year}-03-01").strip()

    def write_old_book(self, *numbers):
        records = [
            {
                "number": number,
                "customer": "Mill Bakery",
                "issued_on": f"{number[:4]}-01-01",
                "due_on": f"{number[:4]}-01-31",
                "lines": [{"description": "Signs", "quantity": 1, "unit_cents": 25000, "tax_percent": 20}],
                "paid_on": None,
            }
            for number in numbers
        ]
        self.book.write_text(json.dumps({"invoices": records}))

    def test_a_new_invoice_does_not_replace_another(self):
        self.new()
        self.new("Mill Bakery")
        self.invoicer("discard", "2025-001")
        self.assertEqual(self.new(), "2025-003")
        self.assertIn("Mill Bakery", self.invoicer("show", "2025-002"))

    def test_the_latest_number_is_not_reused(self):
        self.invoicer("discard", self.new())
        self.invoicer("discard", self.new())
        self.assertEqual(self.new(), "2025-003")

    def test_each_year_has_its_own_sequence(self):
        self.invoicer("discard", self.new(year=2024))
        self.assertEqual([self.new(year=year) for year in (2025, 2024, 2025)], ["2025-001", "2024-002", "2025-002"])

    def test_a_discarded_invoice_stays_out_of_sight(self):
        self.invoicer("discard", self.new())
        self.invoicer("show", "2025-001", status=1)
        self.invoicer("pay", "2025-001", "--date", "2025-04-01", status=1)
        self.assertNotIn("Harbour Cafe", self.invoicer("export"))
        self.assertNotIn("Harbour Cafe", self.invoicer("aging", "--date", "2025-04-01"))

    def test_an_old_book_continues_after_its_highest_number(self):
        self.write_old_book("2024-009", "2025-005", "2025-002")
        self.assertEqual([self.new(), self.new(year=2024)], ["2025-006", "2024-010"])

    def test_the_latest_number_of_an_old_book_is_not_reused(self):
        self.write_old_book("2025-001", "2025-002")
        self.invoicer("discard", "2025-002")
        self.assertEqual(self.new(), "2025-003")

    def test_numbers_continue_past_three_digits(self):
        self.write_old_book("2025-999", "2025-1000")
        self.assertEqual([self.new(), self.new()], ["2025-1001", "2025-1002"])
