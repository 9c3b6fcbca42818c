"""Plain text for people."""

from collections.abc import Iterable

from .aging import BUCKETS, AgingRow
from .model import Invoice
from .money import format_money, percent_of


def render_invoice(invoice: Invoice) -> str:
    part_paid = bool(invoice.payments) and not invoice.paid_on
    unpaid_status = "part paid" if part_paid else "open"
    status = f"paid on {invoice.paid_on}" if invoice.paid_on else unpaid_status
    rows = [
        f"Invoice {invoice.number} for {invoice.customer}",
        f"Issued {invoice.issued_on}, due {invoice.due_on}",
        f"Status: {status}",
        "",
    ]
    net_by_rate: dict[int, int] = {}
    for line in invoice.lines:
        rows.append(_amount_row(f"{line.quantity} x {line.description}", line.net_cents))
        net_by_rate[line.tax_percent] = net_by_rate.get(line.tax_percent, 0) + line.net_cents
    total = sum(net_by_rate.values())
    rows += ["", _amount_row("Net", total)]
    for rate, net in sorted(net_by_rate.items()):
        tax = percent_of(net, rate)
        rows.append(_amount_row(f"Tax {rate}%", tax))
        total += tax
    rows.append(_amount_row("Total", total))
    if part_paid:
        rows.append(_amount_row("Balance", invoice.balance_cents()))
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
