"""What the controller and the workers of one run share, through a folder in the cache."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from filelock import FileLock, Timeout

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import cache_dir, digest, machine_lock, remove_tree, write_atomically

Json = TypeVar("Json")

_held: dict[str, FileLock] = {}


@dataclass(frozen=True)
class RunState:
    folder: Path

    @classmethod
    def begin(cls) -> Self:
        """A new run, which counts as live until `end`, or until this process dies."""
        with machine_lock("runs"):
            run = cls(cache_dir("runs", secrets.token_hex(8)))
            _held[run.id] = FileLock(run.folder / "live", thread_local=False)
            _held[run.id].acquire()
        return run

    @classmethod
    def dead_runs(cls) -> list[Self]:
        with machine_lock("runs"):
            runs = [cls(folder) for folder in cache_dir("runs").iterdir() if folder.is_dir()]
            return [run for run in runs if not run.is_live()]

    @property
    def id(self) -> str:
        return self.folder.name

    def is_live(self) -> bool:
        return _is_held(self.folder)

    def end(self) -> None:
        remove_tree(self.folder)
        if lock := _held.pop(self.id, None):
            lock.release()
        _remove_abandoned_scratch()

    def lock(self, key: str) -> FileLock:
        return FileLock(self.folder / f"{digest(key)}.lock")

    def put(self, key: str, value: object) -> None:
        write_atomically(self._file(key), json.dumps(value))

    def get(self, key: str) -> Any:
        try:
            return json.loads(self._file(key).read_bytes())
        except FileNotFoundError:
            return None

    def all(self, topic: str) -> list[Any]:
        """Every value whose key starts with `topic` and a space."""
        return [json.loads(file.read_bytes()) for file in self.folder.glob(f"{topic}-*.json")]

    def once(self, key: str, compute: Callable[[], Json]) -> Json:
        """Computes once for the whole run. A lasting failure is remembered too, so a broken build is not redone."""
        if (answer := self.get(key)) is None:
            with self.lock(key):
                if (answer := self.get(key)) is None:
                    try:
                        answer = {"value": compute()}
                    except InfrastructureError as error:
                        if error.retryable:
                            raise
                        answer = {"fault": error.kind, "message": str(error)}
                    self.put(key, answer)
        if "fault" in answer:
            raise InfrastructureError(Fault(answer["fault"]), answer["message"])
        return cast(Json, answer["value"])

    def _file(self, key: str) -> Path:
        return self.folder / f"{key.partition(' ')[0]}-{digest(key)}.json"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If this process is killed, the next run to end removes it."""
    with machine_lock("scratch"):
        folder = cache_dir("scratch", secrets.token_hex(8))
        lock = FileLock(folder / "live")
        lock.acquire()
    try:
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        with machine_lock("scratch"):
            remove_tree(folder)
            lock.release()


def _remove_abandoned_scratch() -> None:
    with machine_lock("scratch"):
        for folder in cache_dir("scratch").iterdir():
            if folder.is_dir() and not _is_held(folder):
                remove_tree(folder)


def _is_held(folder: Path) -> bool:
    try:
        with FileLock(folder / "live", timeout=0):
            return False
    except Timeout:
        return True
