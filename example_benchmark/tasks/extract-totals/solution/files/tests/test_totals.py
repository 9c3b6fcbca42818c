import unittest

from invoicer.totals import compute_totals

from .builders import a_line, an_invoice


class TotalsTest(unittest.TestCase):
    def test_adds_up_several_rates(self):
        totals = compute_totals(an_invoice(a_line(500, tax=20, quantity=2), a_line(2000, tax=5)))
        self.assertEqual(totals.tax_by_rate, {5: 100, 20: 200})
        self.assertEqual((totals.net_cents, totals.tax_cents, totals.gross_cents), (3000, 300, 3300))

    def test_rounds_once_for_each_rate(self):
        self.assertEqual(compute_totals(an_invoice(a_line(1025, tax=5), a_line(1025, tax=5))).tax_cents, 103)
