import unittest
from datetime import date

from invoicer.errors import InvoicerError

from .builders import a_line, an_invoice


class PaymentTest(unittest.TestCase):
    def setUp(self):
        self.invoice = an_invoice(a_line(10_000, tax=20)).pay(date(2025, 1, 20), 4000)

    def test_a_payment_lowers_the_balance_from_its_day(self):
        self.assertEqual([self.invoice.balance_cents(date(2025, 1, day)) for day in (19, 20)], [12_000, 8000])
        self.assertIsNone(self.invoice.paid_on)

    def test_the_paid_date_is_the_latest_payment_date(self):
        self.assertEqual(self.invoice.pay(date(2025, 1, 10)).paid_on, date(2025, 1, 20))

    def test_refuses_zero_and_more_than_the_balance(self):
        for cents in (0, 8001):
            with self.subTest(cents), self.assertRaises(InvoicerError):
                self.invoice.pay(date(2025, 1, 21), cents)
