import io
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from invoicer.cli import main


class CliTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.book = Path(folder.name, "book.json")
        self.invoicer("new", "Harbour Cafe", "--line", "Design:2:50.00:20", "--date", "2025-01-01")

    def invoicer(self, *args, status=0):
        output = io.StringIO()
        with redirect_stdout(output), redirect_stderr(output):
            actual = main(["--book", str(self.book), *args])
        self.assertEqual(actual, status, output.getvalue())
        return output.getvalue()

    def test_show_adds_tax(self):
        self.assertRegex(self.invoicer("show", "2025-001"), r"Net +100\.00\nTax 20% +20\.00\nTotal +120\.00\n")

    def test_export_includes_the_payment_date(self):
        self.invoicer("pay", "2025-001", "--date", "2025-01-20")
        self.assertIn("2025-001,Harbour Cafe,2025-01-01,2025-01-20,100.00,20.00,120.00\n", self.invoicer("export"))

    def test_a_discarded_invoice_is_gone(self):
        self.invoicer("discard", "2025-001")
        self.assertEqual(self.invoicer("show", "2025-001", status=1), "error: there is no invoice 2025-001\n")
