"""An invoice's totals: the only place that calculates tax."""

from collections import Counter
from dataclasses import dataclass

from .model import Invoice
from .money import percent_of


@dataclass(frozen=True)
class Totals:
    net_cents: int
    tax_by_rate: dict[int, int]

    @property
    def tax_cents(self) -> int:
        return sum(self.tax_by_rate.values())

    @property
    def gross_cents(self) -> int:
        return self.net_cents + self.tax_cents


def compute_totals(invoice: Invoice) -> Totals:
    """Tax is rounded once for each rate, not for each line."""
    net_by_rate: Counter[int] = Counter()
    for line in invoice.lines:
        net_by_rate[line.tax_percent] += line.net_cents
    return Totals(sum(net_by_rate.values()), {rate: percent_of(net, rate) for rate, net in net_by_rate.items()})
