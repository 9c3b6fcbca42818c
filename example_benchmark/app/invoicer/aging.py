"""What each customer owed on a given day, by how overdue it was."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from .model import Invoice
from .money import percent_of

BUCKETS = ("current", "1-30", "31-60", "61+")


@dataclass(frozen=True)
class AgingRow:
    customer: str
    cents_by_bucket: dict[str, int]

    @property
    def total_cents(self) -> int:
        return sum(self.cents_by_bucket.values())


def aging_report(invoices: Iterable[Invoice], as_of: date) -> list[AgingRow]:
    """One row for each customer who owed money at the end of `as_of`: largest debt first, ties by name.

    Amounts include tax. An invoice is current up to and including its due date.
    """
    owed: dict[str, dict[str, int]] = {}
    for invoice in invoices:
        if _was_open(invoice, as_of):
            buckets = owed.setdefault(invoice.customer, dict.fromkeys(BUCKETS, 0))
            buckets[_bucket((as_of - invoice.due_on).days)] += _gross_cents(invoice)
    rows = [AgingRow(customer, buckets) for customer, buckets in owed.items()]
    return sorted(rows, key=lambda row: (-row.total_cents, row.customer))


def _was_open(invoice: Invoice, day: date) -> bool:
    return invoice.issued_on <= day and (invoice.paid_on is None or invoice.paid_on > day)


def _bucket(days_overdue: int) -> str:
    if days_overdue <= 0:
        return "current"
    if days_overdue <= 30:
        return "1-30"
    if days_overdue <= 60:
        return "31-60"
    return "61+"


def _gross_cents(invoice: Invoice) -> int:
    gross = 0
    for rate in {line.tax_percent for line in invoice.lines}:
        net = sum(line.net_cents for line in invoice.lines if line.tax_percent == rate)
        gross += net + percent_of(net, rate)
    return gross
