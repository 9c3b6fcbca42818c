"""Small pieces of formatting that messages and reports share."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without colour codes, and with whatever else could steer a terminal or break XML spelt out."""
    plain = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), plain)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def shortened(text: str, limit: int) -> str:
    """With its middle cut out, if it is longer."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[cut]\n{text[-limit // 2 :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or amount == 0 else f"${amount:.4f}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 59.95 else "{} min {} s".format(*divmod(round(seconds), 60))


def age(moment: datetime) -> str:
    minutes = max(1, round((datetime.now(UTC) - moment).total_seconds() / 60))
    if minutes < 120:
        return counted(minutes, "minute")
    return counted(round(minutes / 60), "hour") if minutes < 2880 else counted(round(minutes / 1440), "day")


def compact(count: float) -> str:
    return f"{count / 1e6:.1f}M" if count >= 999_950 else f"{count / 1e3:.1f}k" if count >= 1000 else f"{count:.0f}"


def percent(fraction: float) -> str:
    """Never rounds to all or nothing."""
    return f"{min(max(fraction, 0.01), 0.99) if 0 < fraction < 1 else fraction:.0%}"


def some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:5]) + (f" and {len(distinct) - 5:,} more" if distinct[5:] else "")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
