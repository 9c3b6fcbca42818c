"""Runs commands one after another through a single `sh` inside a sandbox.

Entering a container costs far more than most of our commands do, so a shell is kept and reused. Each command's output
passes through pipes of its own: a server that it leaves behind can go on writing to them, and its shell is then simply
never idle again. Variables travel on the shell's input, never on a command line.
"""

import queue
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from shlex import quote
from typing import IO

from pytest_nasde.benchmark.files import File
from pytest_nasde.host.clock import awake_time
from pytest_nasde.host.threads import heed_interrupt
from pytest_nasde.sandboxes.base import MovingLimit, OwnScript, Sink

STDOUT, STDERR = 1, 2

_PREAMBLE = b"nasde_shell=$(command -v bash || command -v sh)\n"
_SCRIPT = (
    "{{ {{ printf '{mark}begin %s\\n' $$; {feed} | {{ ( {prepare}exec \"$nasde_shell\" -c {command} ) 3>&-; "
    "printf '{mark}end %s\\n' $?; printf '{mark}end\\n' >&2; {drain}; }}; }} 2>&1 1>&3 | cat >&2; }} 3>&1 | cat; "
    "printf '{mark}idle\\n'\n"
)
# Half the processes, for the dozen commands of our own in every trial.
_OWN_SCRIPT = (
    "printf '{mark}begin %s\\n' $$; {feed} | {{ ( {prepare}eval {command} ); "
    "printf '{mark}end %s\\n' $?; printf '{mark}end\\n' >&2; {drain}; }}; printf '{mark}idle\\n'\n"
)

_BASH = re.compile(rb"#!\s*\S*?(?:/env\s+|/)bash\b[ \t]*(.*)")


@dataclass(frozen=True)
class Channel:
    """The input and output of a running `sh`."""

    write: Callable[[bytes], object]
    outputs: Sequence[Iterator[tuple[int, bytes]]]
    """Each yields (STDOUT or STDERR, bytes), blocks while there is nothing, and ends when the shell does."""
    close: Callable[[], object]


def pipe_channel(stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]) -> Channel:
    """For unbuffered pipes."""

    def write(data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[stdin.write(view) :]

    def read(stream: int, pipe: IO[bytes]) -> Iterator[tuple[int, bytes]]:
        with pipe:
            while chunk := pipe.read(65536):
                yield stream, chunk

    return Channel(write, [read(STDOUT, stdout), read(STDERR, stderr)], stdin.close)


class Shell:
    def __init__(self, channel: Channel) -> None:
        self.pid: int | None = None
        self.begun = False
        self.exit_code: int | None = None
        self._channel = channel
        self._nonce = secrets.token_hex(12)
        self._events: queue.Queue[tuple[int, bytes, bool]] = queue.Queue(maxsize=32)
        self._listening: set[int] = set()
        self._open: set[int] = set()
        self._idle = threading.Event()
        self._gone = False
        self._stdin = b""
        self._preamble = _PREAMBLE
        for output in channel.outputs:
            threading.Thread(target=self._read, args=(output,), daemon=True).start()

    def is_idle(self) -> bool:
        """Waits a moment the first time: the pipes close just after the command's end is reported."""
        return not self._open and self._idle.wait(0.25) and not self._gone

    def start(self, command: str, cwd: str, env: Mapping[str, str], stdin: bytes) -> None:
        exports = "".join(f"export {quote(f'{name}={value}')}; " for name, value in env.items())
        script = (_OWN_SCRIPT if isinstance(command, OwnScript) else _SCRIPT).format(
            mark=f"\\036{self._nonce}",
            feed=f"head -c {len(stdin)}" if stdin else ":",
            prepare=f"cd {quote(cwd)} || exit 126; {exports}",
            command=quote(command),
            drain="cat >/dev/null" if stdin else ":",
        )
        self.begun, self.exit_code, self._stdin = False, None, stdin
        self._open, self._listening = {STDOUT, STDERR}, {STDOUT, STDERR}
        self._idle.clear()
        self._send(self._preamble + script.encode(errors="surrogateescape"))
        self._preamble = b""

    def follow(self, sinks: Mapping[int, Sink], timeout: float, *, until_begun: bool = False) -> bool:
        """Feeds the sinks until the command ends (True) or the time is up (False)."""
        deadline = awake_time() + timeout
        while self._open and not (until_begun and self.begun):
            left = timeout.left() if isinstance(timeout, MovingLimit) else deadline - awake_time()
            if left <= 0:
                return False
            heed_interrupt()
            # Asked before the wait: afterwards, the last of the output may just have arrived.
            was_over = self._gone or self._idle.is_set()
            try:
                stream, data, is_mark = self._events.get(timeout=min(left, 0.2))
            except queue.Empty:
                if was_over:
                    self._abandon()
                continue
            if not is_mark:
                sinks[stream](data)
            elif data.startswith(b"begin"):
                self.begun, self.pid = True, int(data[6:])
                # Only now has the shell stopped reading its own script from the same input.
                if self._stdin:
                    threading.Thread(target=self._send, args=(self._stdin,), daemon=True).start()
            else:
                self._open.discard(stream)
                self.exit_code = int(data[4:]) if stream == STDOUT else self.exit_code
        return True

    def close(self) -> None:
        self._abandon()
        with suppress(OSError):
            self._channel.close()

    def _abandon(self) -> None:
        self._gone, self._open, self._listening = True, set(), set()

    def _send(self, data: bytes) -> None:
        try:
            self._channel.write(data)
        except (OSError, ValueError):
            self._gone = True

    def _read(self, output: Iterator[tuple[int, bytes]]) -> None:
        mark = b"\x1e" + self._nonce.encode()
        held = {STDOUT: b"", STDERR: b""}
        with suppress(Exception):
            for stream, chunk in output:
                pieces, held[stream] = split_marks(held[stream] + chunk, mark)
                for data, is_mark in pieces:
                    if is_mark and data == b"idle":
                        self._idle.set()
                    else:
                        self._deliver(stream, data, is_mark)
        self._gone = True
        self._idle.set()

    def _deliver(self, stream: int, data: bytes, is_mark: bool) -> None:
        while stream in self._listening:
            is_end = is_mark and data.startswith(b"end")
            listening = self._listening
            with suppress(queue.Full):
                self._events.put((stream, data, is_mark), timeout=0.2)
                if is_end:
                    listening.discard(stream)
                return


def split_marks(data: bytes, mark: bytes) -> tuple[list[tuple[bytes, bool]], bytes]:
    """Output and marked lines in their order, and the rest, which may be the start of a marked line."""
    pieces = []
    while (start := data.find(mark)) >= 0 and (end := data.find(b"\n", start)) >= 0:
        pieces += [(data[:start], False), (data[start + len(mark) : end], True)]
        data = data[end + 1 :]
    if start < 0:
        start = data.rfind(mark[:1], -len(mark))
        start = start if start >= 0 and mark.startswith(data[start:]) else len(data)
    pieces.append((data[:start], False))
    return [piece for piece in pieces if piece[0]], data[start:]


def exports(variables: Mapping[str, str]) -> str:
    """For a script, which keeps the values off command lines."""
    return "".join(f"export {name}={quote(value)}\n" for name, value in variables.items())


def script_command(folder: str, name: str, files: Sequence[File]) -> str:
    """Without a `#!` line, or with bash's, the script gets bash wherever that is, or else sh."""
    content = next((file.content for file in files if file.path == name), b"")
    path = quote(f"{folder}/{name}")
    bash = _BASH.match(content)
    if content.startswith(b"#!") and not bash:
        return path
    options = " ".join(map(quote, bash[1].decode(errors="replace").split())) if bash else ""
    return f'exec "$(command -v bash || command -v sh)" {options} {path}'
