"""Checks that the output is unchanged, and that it now comes from compute_totals."""

import sys
import unittest
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from unittest import mock

from invoicer.aging import aging_report
from invoicer.export import export_csv
from invoicer.model import Invoice, Line
from invoicer.render import render_invoice
from invoicer.totals import compute_totals

# Tax comes out differently for these lines if it is rounded per line, once overall, or half to even.
LINES = (
    Line("Design", 3, 3331, 20),
    Line("Flyers", 1, 1025, 5),
    Line("Postage", 2, 150, 0),
    Line("Posters", 1, 1025, 5),
)
INVOICE = Invoice("2025-001", "Harbour Cafe", date(2025, 1, 1), date(2025, 1, 31), LINES)
SHOWN = """\
Invoice 2025-001 for Harbour Cafe
Issued 2025-01-01, due 2025-01-31
Status: open

3 x Design                          99.93
1 x Flyers                          10.25
2 x Postage                          3.00
1 x Posters                         10.25

Net                                123.43
Tax 0%                               0.00
Tax 5%                               1.03
Tax 20%                             19.99
Total                              144.45"""


def package_modules():
    return [module for name, module in sys.modules.items() if name.partition(".")[0] == "invoicer"]


class BehaviourTest(unittest.TestCase):
    def test_compute_totals(self):
        totals = compute_totals(INVOICE)
        self.assertEqual((totals.net_cents, totals.tax_cents, totals.gross_cents), (12343, 2102, 14445))
        self.assertEqual(dict(totals.tax_by_rate), {0: 0, 5: 103, 20: 1999})

    def test_show(self):
        self.assertEqual(render_invoice(INVOICE), SHOWN)

    def test_export(self):
        self.assertEqual(
            export_csv([INVOICE]),
            "number,customer,issued_on,paid_on,net,tax,gross\n2025-001,Harbour Cafe,2025-01-01,,123.43,21.02,144.45\n",
        )

    def test_aging(self):
        (row,) = aging_report([INVOICE], date(2025, 2, 1))
        self.assertEqual(row.cents_by_bucket, {"current": 0, "1-30": 14445, "31-60": 0, "61+": 0})


class StructureTest(unittest.TestCase):
    """Makes compute_totals answer for a different invoice, however it was imported. Every total must follow."""

    def setUp(self):
        other = compute_totals(replace(INVOICE, lines=(Line("Other", 1, 70000, 10),)))
        patches = ExitStack()
        self.addCleanup(patches.close)
        for module in package_modules():
            for name, value in list(vars(module).items()):
                if value is compute_totals:
                    patches.enter_context(mock.patch.object(module, name, lambda invoice: other))
        self.invoice = replace(INVOICE, number="2025-002")

    def test_show_uses_compute_totals(self):
        self.assertRegex(render_invoice(self.invoice), r"\nNet +700\.00\nTax 10% +70\.00\nTotal +770\.00$")

    def test_export_uses_compute_totals(self):
        self.assertIn(",700.00,70.00,770.00\n", export_csv([self.invoice]))

    def test_aging_uses_compute_totals(self):
        self.assertEqual(aging_report([self.invoice], date(2025, 2, 1))[0].total_cents, 77000)
