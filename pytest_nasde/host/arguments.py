"""Types of command-line values, shared by the pytest options and the `nasde` command."""

import argparse
import math


def name(text: str) -> str:
    """An unset shell variable must not pass for "as the files say"."""
    if not text.strip():
        raise argparse.ArgumentTypeError("should not be empty")
    return text.strip()


def count(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 to 10,000, not {text!r}")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"should be a number above 0, not {text!r}")


def fraction(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"should be a fraction of the full scale, such as 0.05 for 5%, not {text!r}")
