"""A file in which a running stage says that it is alive, and how far it is. `spa-rl status` reads it."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from spa_rl.runtime import progress, world
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_text

_FILE = ".heartbeat.json"
_SECONDS_BETWEEN_BEATS = 3
# A network disk may show a file a minute late.
_SECONDS_OF_SILENCE = 120


class Heartbeat(BaseModel):
    host: str
    pid: int
    time: float
    later_stages: list[str]
    work: str | None = None
    done: int | None = None
    total: int | None = None
    seconds_left: float | None = None

    @property
    def is_alive(self) -> bool:
        if self.host == socket.gethostname() and not _is_running(self.pid):
            return False
        return time.time() - self.time < _SECONDS_OF_SILENCE


def read_heartbeat(folder: Path) -> Heartbeat | None:
    """Return None unless the stage is running or was killed. Any other end removes the file."""
    try:
        return Heartbeat.model_validate_json((folder / _FILE).read_bytes())
    except (OSError, ValidationError):
        return None


@contextmanager
def beating(folder: Path, later_stages: list[str]) -> Iterator[None]:
    def beat() -> float:
        heartbeat = Heartbeat(host=socket.gethostname(), pid=os.getpid(), time=time.time(), later_stages=later_stages)
        for work in progress.under_way[:1]:
            heartbeat.work, heartbeat.done, heartbeat.total = work.label, work.done, work.total
            heartbeat.seconds_left = work.seconds_left
        with suppress(UserError):  # The stage itself will report a full disk.
            write_text(folder / _FILE, heartbeat.model_dump_json())
        return _SECONDS_BETWEEN_BEATS

    if not world.IS_MAIN:
        yield
        return
    try:
        with repeating(beat, after=beat()):
            yield
    finally:
        (folder / _FILE).unlink(missing_ok=True)


@contextmanager
def repeating(work: Callable[[], float], after: float) -> Iterator[None]:
    """Call `work` in a thread until the block ends. It returns the seconds to wait before its next call."""
    ended = threading.Event()

    def loop() -> None:
        seconds = after
        while not ended.wait(seconds):
            seconds = work()

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
