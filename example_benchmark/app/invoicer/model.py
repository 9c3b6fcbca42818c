"""An invoice and the rules that concern it alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import date

from .errors import InvoicerError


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
class Invoice:
    number: str
    customer: str
    issued_on: date
    due_on: date
    lines: tuple[Line, ...]
    paid_on: date | None = None

    def pay(self, day: date) -> Invoice:
        if self.paid_on:
            raise InvoicerError(f"{self.number} is already paid")
        if day < self.issued_on:
            raise InvoicerError(f"{self.number} was not issued until {self.issued_on}")
        return replace(self, paid_on=day)
