"""Tells when Claude Code waits for background commands that will never end, and then ends it without them.

After the model's last word the CLI waits for every background task, to wake the model with its result. Nothing that it
prints says whether the model wants that result, so the processes themselves are looked at.
"""

import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from pytest_nasde.agents import background
from pytest_nasde.agents.background import Survey
from pytest_nasde.agents.base import AgentSession
from pytest_nasde.agents.events import Event
from pytest_nasde.errors import InfrastructureError
from pytest_nasde.host.clock import awake_time

REST_SEC = 5
TASK_LIMIT_SEC = 600
"""The CLI stops a background command after this long, unless the model has set another limit."""

_LOOK_INTERVAL_SEC = 0.5
_MARGIN_SEC = 3
_RESTING_TICKS_PER_SEC = 5
_TIMERS = {"sleep", "timeout"}
_ENDLESS = re.compile(r"\bwhile\s+(true|:|sleep [\d.]+)\s*[;\n]|\btail\s+-[fF]\b|\bsleep\s+inf")
_WAY_OUT = re.compile(r"\b(break|exit|return|p?kill|timeout|if|case|set -\w*e\w*)\b|--pid|<<|\|")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
_DETACHING = re.compile(r"(?<![&>])&(?![&>])")


@dataclass(frozen=True)
class BackgroundTask:
    id: str
    command: str = ""
    """Empty unless the shell tool started it: a subagent or a monitor exists to report back."""
    timeout_sec: float | None = None
    started: float = field(default_factory=awake_time)

    @property
    def limit_sec(self) -> float:
        return max(self.timeout_sec or 0, TASK_LIMIT_SEC)

    @property
    def is_endless(self) -> bool:
        """Whether the command's own words rule out that it ends in time. In doubt they do not."""
        awaited = _DETACHING.split(_QUOTED.sub("''", self.command))[-1]
        sleeps = (int(seconds) for seconds in re.findall(r"\bsleep\s+(\d{1,12})\b", awaited))
        goes_on = _ENDLESS.search(awaited) or any(seconds >= self.limit_sec for seconds in sleeps)
        return bool(goes_on) and not _WAY_OUT.search(self.command)


class Tasks:
    """The background tasks, as the CLI's events show them."""

    def __init__(self) -> None:
        self.running: list[BackgroundTask] = []
        self.waiting_since: float | None = None
        """When the model's turn ended, unless another has begun."""
        self.expects_waking = False
        self._calls: dict[str, Event] = {}
        self._known: dict[str, BackgroundTask] = {}
        self._stopped: dict[str, BackgroundTask] = {}
        self._given_up: set[str] = set()

    @property
    def stopped_by_cli(self) -> list[str]:
        return [task.command for task in self._stopped.values() if task.command and task.id not in self._given_up]

    def handle(self, event: Event) -> None:
        match event["type"], event.get("subtype"):
            case "result", _:
                self.waiting_since = awake_time()
            case "system", "init":
                self.waiting_since, self.expects_waking = None, False
            case "assistant", _:
                if not event.get("parent_tool_use_id"):
                    self.waiting_since = None
                for block in event["message"]["content"]:
                    if block["type"] == "tool_use":
                        self._note_call(block)
            case "system", "background_tasks_changed":
                names = [str(task["task_id"]) for task in event["tasks"]]
                self.running = [self._known.get(name) or BackgroundTask(name) for name in names]
            case "system", "task_started":
                given = self._calls[event["tool_use_id"]]
                limit = (
                    float(given["timeout"]) / 1000 if given.get("run_in_background") and "timeout" in given else None
                )
                task = self._known[event["task_id"]] = BackgroundTask(event["task_id"], str(given["command"]), limit)
                self.running = [task if other.id == task.id else other for other in self.running]
                self._stopped.pop(task.command, None)
            case "system", "task_notification" if event["status"] == "stopped":
                task = self._known[event["task_id"]]
                if task.timeout_sec is None or event.get("duration_ms", 0) < task.timeout_sec * 1000:
                    self._stopped[task.command] = task

    def _note_call(self, call: Event) -> None:
        given = call["input"]
        match call["name"]:
            case "Bash":
                self._calls[call["id"]] = given
            case "TaskStop" | "KillShell":
                self._given_up.add(str(given.get("task_id") or given.get("shell_id")))
            case "ScheduleWakeup" | "CronCreate":
                self.expects_waking = not given.get("stop")


class Watch:
    """Looks at the sandbox from a thread, and only while the CLI waits, since it then prints nothing."""

    def __init__(self, session: AgentSession) -> None:
        self.tasks = Tasks()
        self.idle_sec: float | None = None
        """How long the CLI had waited, if we ended it."""
        self._session = session
        self._looks: deque[tuple[float, Survey]] = deque()
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._thread.join()

    def handle(self, event: Event) -> None:
        with self._lock:
            self._looks.clear()
            self.tasks.handle(event)

    def _watch(self) -> None:
        # If the sandbox fails, the CLI's own command says so.
        with suppress(InfrastructureError):
            while self.idle_sec is None and not self._over.wait(_LOOK_INTERVAL_SEC):
                with self._lock:
                    since, in_time = self.tasks.waiting_since, self._session.time_left() > 0
                    if since is not None and self.tasks.running and in_time and self._end_if_waiting_in_vain():
                        self.idle_sec = awake_time() - since

    def _end_if_waiting_in_vain(self) -> bool:
        seen, now, tasks = background.survey(self._session), awake_time(), self.tasks.running
        self._looks.append((now, seen))
        while len(self._looks) > 1 and now - self._looks[1][0] >= REST_SEC:
            self._looks.popleft()
        last_chance = now + _MARGIN_SEC >= min(
            now + self._session.time_left(), *(t.started + t.limit_sec for t in tasks)
        )
        if not last_chance and (self.tasks.expects_waking or now - self._looks[0][0] < REST_SEC):
            return False
        commands = _commands_of(tasks, seen)
        if not all(self._is_left_behind(task, commands[task.id], last_chance=last_chance) for task in tasks):
            return False
        return background.end_cli(self._session, seen, set().union(*commands.values()))

    def _is_left_behind(self, task: BackgroundTask, commands: set[int], *, last_chance: bool) -> bool:
        """A test suite can listen too, but it works or sleeps meanwhile. A worker at rest may yet be about to end."""
        (then, before), (now, seen) = self._looks[0], self._looks[-1]
        members = seen.members(commands)
        if not task.command or not members:
            return False
        used = _cpu_ticks(seen, commands) - _cpu_ticks(before, commands)
        rests = now > then and used <= _RESTING_TICKS_PER_SEC * (now - then)
        has_timer = any(seen.processes[pid].name in _TIMERS for pid in members)
        if last_chance:
            return task.is_endless or seen.listens(members) or (rests and not has_timer)
        return rests and (task.is_endless or (seen.listens(members) and not has_timer))


def _commands_of(tasks: list[BackgroundTask], seen: Survey) -> dict[str, set[int]]:
    """A task is known by the file that takes its output. One that has redirected it may be any command that is left."""
    files = {pid: seen.files([pid]) for pid in seen.commands()}
    own = {
        task.id: {pid for pid in files if any(path.endswith(f"/{task.id}.output") for path in files[pid])}
        for task in tasks
    }
    others = set(files).difference(*own.values())
    return {name: commands or others for name, commands in own.items()}


def _cpu_ticks(seen: Survey, commands: set[int]) -> int:
    return sum(seen.processes[pid].cpu_ticks for pid in seen.members(commands))
