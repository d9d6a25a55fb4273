"""Calling a user's code, which may never return."""

import signal
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import STOP_ASKED

Result = TypeVar("Result")

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_WARN = 60
# A trainer that is asked to stop first ends its round and saves. It does not wait longer than this for one call.
_SECONDS_OF_GRACE = 10
# Ignored by default, so one that comes late does no harm. Users' code may need SIGALRM for itself.
_NUDGE = signal.SIGURG


class _Interrupted(BaseException):
    """No `Exception`, so that a user's loop of retries does not swallow it."""


class TimeLimit:
    """Makes calls that may take `seconds` each. Past that, a call raises `TimeoutError`, which is a harness error.

    Outside the main thread, all the calls run in one helper thread, since objects such as a SQLite connection may be
    used only in the thread that made them.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: SimpleQueue[Any] | None = None

    def call(self, what: str, work: Callable[[], Result]) -> Result:
        if self._calls is None:
            if threading.current_thread() is threading.main_thread():
                return _interrupting(self._seconds, what, work)
            self._calls = SimpleQueue()
            threading.Thread(target=_serve, args=[self._calls], daemon=True).start()
            weakref.finalize(self, self._calls.put, None)
        ended: Future[Result] = Future()
        self._calls.put((work, ended))
        if reason := _wait_for(ended, self._seconds, what):
            self.close()  # Python cannot stop a thread. One that is a daemon at least lets the run go on, and end.
            raise reason
        return ended.result()

    def close(self) -> None:
        """Let the helper thread end. A later call starts another."""
        if self._calls:
            self._calls.put(None)
            self._calls = None


def _serve(calls: SimpleQueue[Any]) -> None:
    for work, ended in iter(calls.get, None):
        try:
            ended.set_result(work())
        except BaseException as error:
            ended.set_exception(error)
        del work, ended  # They would keep the environment, and so this thread, alive.


def _interrupting(seconds: float, what: str, work: Callable[[], Result]) -> Result:
    """The work stays in the main thread, which libraries that use signals need."""
    ended: Future[None] = Future()
    reasons: list[BaseException] = []
    working = True

    def watch() -> None:
        if reason := _wait_for(ended, seconds, what):
            reasons.append(reason)
            while not ended.done():
                signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)
                wait([ended], _SECONDS_BETWEEN_LOOKS)

    def interrupt(*_: object) -> None:
        if reasons and working:
            raise _Interrupted

    usual = signal.signal(_NUDGE, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    try:
        with suppress(_Interrupted):
            try:
                return work()
            finally:
                working = False
        raise reasons[0]
    finally:
        ended.set_result(None)
        signal.signal(_NUDGE, usual)


def _wait_for(ended: Future[Any], seconds: float, what: str) -> BaseException | None:
    """Wait for a call to end. Return None if it does, and otherwise the reason for giving up."""
    started = time.monotonic()
    warned = False
    while not wait([ended], _SECONDS_BETWEEN_LOOKS).done:
        waited = time.monotonic() - started
        if waited > seconds:
            return TimeoutError(f"{what} took longer than tasks.step_seconds ({seconds:g})")
        if waited > _SECONDS_OF_GRACE and STOP_ASKED.is_set():
            return KeyboardInterrupt()
        if waited > _SECONDS_TO_WARN and not warned:
            warn(f"{what} has taken {_SECONDS_TO_WARN} seconds so far. tasks.step_seconds allows it {seconds:g}.")
            warned = True
    return None
