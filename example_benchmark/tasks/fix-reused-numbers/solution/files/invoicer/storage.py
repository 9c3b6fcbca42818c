"""The book's JSON file. Files written by any earlier release must still load."""

import json
from dataclasses import asdict
from datetime import date
from pathlib import Path

from .book import Book
from .errors import InvoicerError
from .model import Invoice, Line


def load(path: Path) -> Book:
    if not path.exists():
        return Book()
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        return Book(map(_invoice, data["invoices"]), data.get("discarded_numbers", ()))
    except (KeyError, TypeError, ValueError) as error:
        raise InvoicerError(f"{path} is not a valid book: {error}") from error


def save(book: Book, path: Path) -> None:
    data = {"invoices": [asdict(invoice) for invoice in book], "discarded_numbers": book.discarded_numbers}
    # Write beside the book and rename, so that a crash cannot leave half a file.
    scratch = path.with_name(path.name + ".tmp")
    scratch.write_text(json.dumps(data, indent=2, default=date.isoformat) + "\n", encoding="utf-8")
    scratch.replace(path)


def _invoice(record: dict) -> Invoice:
    return Invoice(
        number=record["number"],
        customer=record["customer"],
        issued_on=date.fromisoformat(record["issued_on"]),
        due_on=date.fromisoformat(record["due_on"]),
        lines=tuple(Line(**line) for line in record["lines"]),
        paid_on=date.fromisoformat(record["paid_on"]) if record["paid_on"] else None,
    )
