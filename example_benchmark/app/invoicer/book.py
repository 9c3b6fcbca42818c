"""All the invoices of one business."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import date, timedelta

from .errors import InvoicerError
from .model import Invoice, Line


class Book:
    def __init__(self, invoices: Iterable[Invoice] = ()) -> None:
        self._invoices = {invoice.number: invoice for invoice in invoices}

    def __iter__(self) -> Iterator[Invoice]:
        return iter(self._invoices.values())

    def get(self, number: str) -> Invoice:
        if number not in self._invoices:
            raise InvoicerError(f"there is no invoice {number}")
        return self._invoices[number]

    def issue(self, customer: str, lines: Iterable[Line], day: date, terms_days: int) -> Invoice:
        if terms_days < 0:
            raise InvoicerError("terms cannot be negative")
        invoice = Invoice(self._next_number(day.year), customer, day, day + timedelta(terms_days), tuple(lines))
        self._invoices[invoice.number] = invoice
        return invoice

    def pay(self, number: str, day: date) -> None:
        self._invoices[number] = self.get(number).pay(day)

    def discard(self, number: str) -> None:
        if self.get(number).paid_on:
            raise InvoicerError(f"{number} is paid and cannot be discarded")
        del self._invoices[number]

    def _next_number(self, year: int) -> str:
        issued = sum(invoice.issued_on.year == year for invoice in self)
        return f"{year}-{issued + 1:03d}"
