"""CSV for accounting software."""

import csv
import io
from collections import Counter
from collections.abc import Iterable

from .model import Invoice
from .money import format_money, percent_of


def export_csv(invoices: Iterable[Invoice]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["number", "customer", "issued_on", "paid_on", "net", "tax", "gross"])
    for invoice in invoices:
        taxable: Counter[int] = Counter()
        for line in invoice.lines:
            taxable[line.tax_percent] += line.quantity * line.unit_cents
        net = sum(taxable.values())
        tax = sum(percent_of(cents, rate) for rate, cents in taxable.items())
        amounts = map(format_money, (net, tax, net + tax))
        writer.writerow([invoice.number, invoice.customer, invoice.issued_on, invoice.paid_on, *amounts])
    return output.getvalue()
