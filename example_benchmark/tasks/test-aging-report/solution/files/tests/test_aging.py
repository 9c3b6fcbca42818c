import unittest
from datetime import date, timedelta

from invoicer.aging import aging_report

from .builders import a_line, an_invoice


def report(*invoices):
    return aging_report(invoices, date(2025, 2, 15))


class AgingTest(unittest.TestCase):
    def test_buckets_change_after_0_30_and_60_days_overdue(self):
        invoice = an_invoice()
        expected = {-1: "current", 0: "current", 1: "1-30", 30: "1-30", 31: "31-60", 60: "31-60", 61: "61+"}
        for days, bucket in expected.items():
            with self.subTest(days=days):
                (row,) = aging_report([invoice], invoice.due_on + timedelta(days))
                self.assertEqual(row.cents_by_bucket, {"current": 0, "1-30": 0, "31-60": 0, "61+": 0, bucket: 10_000})

    def test_an_invoice_is_owed_from_the_day_it_is_issued(self):
        self.assertEqual(len(report(an_invoice(issued="2025-02-15", due="2025-03-15"))), 1)
        self.assertEqual(report(an_invoice(issued="2025-02-16", due="2025-03-15")), [])

    def test_an_invoice_is_not_owed_from_the_day_it_is_paid(self):
        self.assertEqual(report(an_invoice(paid="2025-02-14"), an_invoice(paid="2025-02-15")), [])
        self.assertEqual(len(report(an_invoice(paid="2025-02-16"))), 1)

    def test_amounts_include_tax_rounded_once_for_each_rate(self):
        (row,) = report(an_invoice(a_line(1025, tax=5), a_line(1025, tax=5), a_line(500, tax=20, quantity=2)))
        self.assertEqual(row.total_cents, 3353)

    def test_a_customers_invoices_add_up(self):
        (row,) = report(an_invoice(a_line(100)), an_invoice(a_line(200)), an_invoice(a_line(400), due="2025-03-01"))
        self.assertEqual(row.cents_by_bucket, {"current": 400, "1-30": 300, "31-60": 0, "61+": 0})
        self.assertEqual(row.total_cents, 700)

    def test_the_largest_debt_comes_first(self):
        rows = report(an_invoice(a_line(100), customer="Corner Books"), an_invoice(a_line(200), customer="Mill Bakery"))
        self.assertEqual([row.customer for row in rows], ["Mill Bakery", "Corner Books"])

    def test_equal_debts_are_sorted_by_name(self):
        rows = report(an_invoice(customer="Mill Bakery"), an_invoice(customer="Corner Books"))
        self.assertEqual([row.customer for row in rows], ["Corner Books", "Mill Bakery"])
