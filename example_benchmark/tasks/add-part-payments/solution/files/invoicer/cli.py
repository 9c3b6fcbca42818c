"""The command line: the only module that prints or reads the clock."""

from __future__ import annotations

import argparse
import sys
from datetime import date
from pathlib import Path

from . import storage
from .aging import aging_report
from .errors import InvoicerError
from .export import export_csv
from .model import Line
from .money import parse_money
from .render import render_aging, render_invoice


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _run(args)
    except InvoicerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _run(args: argparse.Namespace) -> None:
    book = storage.load(args.book)
    if args.command == "new":
        invoice = book.issue(args.customer, map(_parse_line, args.line), args.date, args.terms)
        storage.save(book, args.book)
        print(invoice.number)
    elif args.command == "pay":
        book.pay(args.number, args.date, None if args.amount is None else parse_money(args.amount))
        storage.save(book, args.book)
    elif args.command == "discard":
        book.discard(args.number)
        storage.save(book, args.book)
    elif args.command == "show":
        print(render_invoice(book.get(args.number)))
    elif args.command == "export":
        print(export_csv(book), end="")
    elif args.command == "aging":
        print(render_aging(aging_report(book, args.date)))


def _parse_line(text: str) -> Line:
    try:
        description, quantity, price, tax = text.rsplit(":", 3)
        return Line(description, int(quantity), parse_money(price), int(tax))
    except ValueError as error:
        raise InvoicerError(f"{text!r} is not DESCRIPTION:QUANTITY:PRICE:TAX%") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="invoicer")
    parser.add_argument("--book", type=Path, default=Path("book.json"))
    commands = parser.add_subparsers(dest="command", required=True)

    new = commands.add_parser("new", help="issue an invoice")
    new.add_argument("customer")
    new.add_argument("--line", action="append", required=True, help="DESCRIPTION:QUANTITY:PRICE:TAX%%")
    new.add_argument("--terms", type=int, default=30, help="days until it is due")

    pay = commands.add_parser("pay", help="record a payment")
    pay.add_argument("number")
    pay.add_argument("--amount", help="default: the whole balance")

    commands.add_parser("discard", help="remove an unpaid invoice").add_argument("number")
    commands.add_parser("show", help="print an invoice").add_argument("number")
    commands.add_parser("export", help="print every invoice as CSV")
    aging = commands.add_parser("aging", help="print what each customer owes")

    for command in (new, pay, aging):
        command.add_argument("--date", type=date.fromisoformat, default=date.today())
    return parser
