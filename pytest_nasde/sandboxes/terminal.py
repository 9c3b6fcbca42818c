"""Hands our input and output to a program on this machine."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from shlex import quote


def exports(variables: Mapping[str, str]) -> str:
    """For a script, which keeps the values off command lines."""
    return "".join(f"export {name}={quote(value)}\n" for name, value in variables.items())


def hand_over(argv: Sequence[str], *, terminal: bool) -> int:
    """It starts with no variables. It gets a terminal of its own, so that nothing in it can type into the user's."""
    bare = ["env", "-i", *argv]
    if not terminal:
        return subprocess.call(bare)
    import pty

    columns, rows = shutil.get_terminal_size()
    sized = ["/bin/sh", "-c", f'stty rows {rows} cols {columns}; exec "$@"', "sh", *bare]
    return os.waitstatus_to_exitcode(pty.spawn(sized))
