"""Test data with defaults, so that a test states only what matters to it."""

from datetime import date

from invoicer.model import Invoice, Line


def a_line(cents=10_000, tax=0, quantity=1):
    return Line("Design", quantity, cents, tax)


def an_invoice(*lines, customer="Harbour Cafe", issued="2025-01-01", due="2025-01-31", paid=None):
    invoice = Invoice("2025-001", customer, date.fromisoformat(issued), date.fromisoformat(due), lines or (a_line(),))
    return invoice.pay(date.fromisoformat(paid)) if paid else invoice
