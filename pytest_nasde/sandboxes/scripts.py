"""Starts a task's own script, whatever the image has for a shell."""

import re
from collections.abc import Sequence
from shlex import quote

from pytest_nasde.benchmark.files import File

_BASH = re.compile(rb"#!\s*\S*?(?:/env\s+|/)bash\b[ \t]*(.*)")


def script_command(folder: str, name: str, files: Sequence[File]) -> str:
    """Without a `#!` line, or with bash's, the script gets bash wherever that is, or else sh."""
    content = next((file.content for file in files if file.path == name), b"")
    path = quote(f"{folder}/{name}")
    bash = _BASH.match(content)
    if content.startswith(b"#!") and not bash:
        return path
    options = " ".join(map(quote, bash[1].decode(errors="replace").split())) if bash else ""
    return f'exec "$(command -v bash || command -v sh)" {options} {path}'
