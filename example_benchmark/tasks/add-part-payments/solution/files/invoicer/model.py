"""An invoice and the rules that concern it alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import date

from .errors import InvoicerError
from .money import format_money, percent_of


@dataclass(frozen=True)
class Line:
    description: str
    quantity: int
    unit_cents: int
    tax_percent: int

    def __post_init__(self) -> None:
        if self.quantity < 1 or self.unit_cents < 1:
            raise InvoicerError(f"{self.description}: quantity and price must be above zero")
        if not 0 <= self.tax_percent <= 100:
            raise InvoicerError(f"{self.description}: tax must be between 0 and 100 percent")

    @property
    def net_cents(self) -> int:
        return self.quantity * self.unit_cents


@dataclass(frozen=True)
class Payment:
    day: date
    cents: int


@dataclass(frozen=True)
class Invoice:
    number: str
    customer: str
    issued_on: date
    due_on: date
    lines: tuple[Line, ...]
    payments: tuple[Payment, ...] = ()

    @property
    def gross_cents(self) -> int:
        gross = 0
        for rate in {line.tax_percent for line in self.lines}:
            net = sum(line.net_cents for line in self.lines if line.tax_percent == rate)
            gross += net + percent_of(net, rate)
        return gross

    @property
    def paid_on(self) -> date | None:
        return None if self.balance_cents() else max(payment.day for payment in self.payments)

    def balance_cents(self, as_of: date = date.max) -> int:
        return self.gross_cents - sum(payment.cents for payment in self.payments if payment.day <= as_of)

    def pay(self, day: date, cents: int | None = None) -> Invoice:
        """Record a payment, by default of the whole balance."""
        if self.paid_on:
            raise InvoicerError(f"{self.number} is already paid")
        if day < self.issued_on:
            raise InvoicerError(f"{self.number} was not issued until {self.issued_on}")
        balance = self.balance_cents()
        if cents is None:
            cents = balance
        if not 0 < cents <= balance:
            raise InvoicerError(f"the amount must be between 0.01 and the balance of {format_money(balance)}")
        return replace(self, payments=(*self.payments, Payment(day, cents)))
