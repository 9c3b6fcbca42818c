"""CSV for accounting software."""

import csv
import io
from collections.abc import Iterable

from .model import Invoice
from .money import format_money
from .totals import compute_totals


def export_csv(invoices: Iterable[Invoice]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["number", "customer", "issued_on", "paid_on", "net", "tax", "gross"])
    for invoice in invoices:
        totals = compute_totals(invoice)
        amounts = map(format_money, (totals.net_cents, totals.tax_cents, totals.gross_cents))
        writer.writerow([invoice.number, invoice.customer, invoice.issued_on, invoice.paid_on, *amounts])
    return output.getvalue()
