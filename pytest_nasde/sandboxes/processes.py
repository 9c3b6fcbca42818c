"""Tells the processes that a command started from those that were there before."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

LIST_PROCESSES = "cat /proc/[0-9]*/stat 2>/dev/null"

_STAT = re.compile(rb"^(\d+) \((.{0,64})\) ([A-Za-z]) (\d+)(?: -?\d+){15} (\d+) ", re.MULTILINE | re.DOTALL)


class Process(NamedTuple):
    parent: int
    name: str


def read_processes(stat_lines: bytes) -> dict[int, Process]:
    return {
        int(pid): Process(int(parent), name.decode(errors="replace"))
        for pid, name, state, parent, threads in _STAT.findall(stat_lines)
        # A process whose first thread has ended shows as a zombie while its other threads run.
        if state not in b"ZX" or int(threads) > 1
    }


def started_since(
    now: Mapping[int, Process], before: Collection[int], shells: Collection[int], observer: int | None
) -> dict[int, Process]:
    """Leaves out our own shells, the observer's children, and the workers of services that were already running."""
    spared = {*before} - {1, *shells} | {observer}
    return {
        pid: process for pid, process in now.items() if pid not in (1, *shells) and not descends_from(now, pid, spared)
    }


def descends_from(processes: Mapping[int, Process], pid: int, ancestors: Collection[int | None]) -> bool:
    # Bounded, since a list that was read while ids were reused can hold a cycle.
    for _ in processes:
        if pid in ancestors or pid not in processes:
            break
        pid = processes[pid].parent
    return pid in ancestors
