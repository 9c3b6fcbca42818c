"""Plain text for people."""

from collections.abc import Iterable

from .aging import BUCKETS, AgingRow
from .model import Invoice
from .money import format_money
from .totals import compute_totals


def render_invoice(invoice: Invoice) -> str:
    status = f"paid on {invoice.paid_on}" if invoice.paid_on else "open"
    rows = [
        f"Invoice {invoice.number} for {invoice.customer}",
        f"Issued {invoice.issued_on}, due {invoice.due_on}",
        f"Status: {status}",
        "",
    ]
    totals = compute_totals(invoice)
    rows += [_amount_row(f"{line.quantity} x {line.description}", line.net_cents) for line in invoice.lines]
    rows += ["", _amount_row("Net", totals.net_cents)]
    rows += [_amount_row(f"Tax {rate}%", tax) for rate, tax in sorted(totals.tax_by_rate.items())]
    rows.append(_amount_row("Total", totals.gross_cents))
    return "\n".join(rows)


def render_aging(report: Iterable[AgingRow]) -> str:
    rows = [_table_row("Customer", [*BUCKETS, "total"])]
    for row in report:
        amounts = [*(row.cents_by_bucket[bucket] for bucket in BUCKETS), row.total_cents]
        rows.append(_table_row(row.customer, map(format_money, amounts)))
    return "\n".join(rows)


def _amount_row(label: str, cents: int) -> str:
    return f"{label:<30} {format_money(cents):>10}"


def _table_row(label: str, cells: Iterable[str]) -> str:
    return f"{label:<20}" + "".join(f" {cell:>10}" for cell in cells)
