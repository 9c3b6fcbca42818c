import unittest
from datetime import date

from invoicer.book import Book
from invoicer.errors import InvoicerError

from .builders import a_line, an_invoice


class BookTest(unittest.TestCase):
    def test_numbers_start_again_each_year(self):
        book = Book()
        numbers = [book.issue("Harbour Cafe", [a_line()], date(year, 1, 1), 30).number for year in (2024, 2024, 2025)]
        self.assertEqual(numbers, ["2024-001", "2024-002", "2025-001"])

    def test_an_invoice_is_paid_only_once(self):
        with self.assertRaisesRegex(InvoicerError, "already paid"):
            Book([an_invoice(paid="2025-01-10")]).pay("2025-001", date(2025, 1, 11))

    def test_a_paid_invoice_cannot_be_discarded(self):
        with self.assertRaisesRegex(InvoicerError, "cannot be discarded"):
            Book([an_invoice(paid="2025-01-10")]).discard("2025-001")
