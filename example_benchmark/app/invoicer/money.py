"""Amounts are whole cents. All parsing, formatting and rounding happens here."""

import re

from .errors import InvoicerError


def parse_money(text: str) -> int:
    match = re.fullmatch(r"([0-9]+)(?:\.([0-9]{1,2}))?", text)
    if not match:
        raise InvoicerError(f"{text!r} is not an amount such as 12.50")
    units, fraction = match.groups(default="")
    return int(units) * 100 + int(fraction.ljust(2, "0"))


def format_money(cents: int) -> str:
    return f"{cents // 100}.{cents % 100:02d}"


def percent_of(cents: int, percent: int) -> int:
    """Take a percentage, rounding half a cent up."""
    return (cents * percent + 50) // 100
