import unittest

from invoicer.errors import InvoicerError
from invoicer.money import format_money, parse_money, percent_of


class MoneyTest(unittest.TestCase):
    def test_parses_up_to_two_decimals(self):
        self.assertEqual([parse_money(text) for text in ("12", "12.5", "12.05")], [1200, 1250, 1205])

    def test_refuses_anything_else(self):
        for text in ("", "-1", "1.005", "1,50"):
            with self.subTest(text), self.assertRaises(InvoicerError):
                parse_money(text)

    def test_formats_with_two_decimals(self):
        self.assertEqual(format_money(1205), "12.05")

    def test_rounds_half_a_cent_up(self):
        self.assertEqual([percent_of(cents, 5) for cents in (49, 50)], [2, 3])
