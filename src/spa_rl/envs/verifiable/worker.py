"""An object in a process of its own. There it has a main thread, which signals need, and it can be stopped.

pebble cannot do this job: at a time limit it kills only the worker, and not the processes that the worker started.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from spa_rl.envs.time_limit import TimeLimit
from spa_rl.runtime.errors import UserError

_SECONDS_TO_START = 600
_SECONDS_TO_END = 5
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class Worker:
    """A process that takes one call at a time, from any thread. After a failure, the next call starts a new process."""

    def __init__(self, who: str, make: Callable[[], object], seconds: float) -> None:
        self._who = who
        self._make = make
        self._seconds = seconds
        self._lock = threading.Lock()
        self._running = False

    def call(self, method: str, *arguments: Any) -> Any:
        """`TimeoutError` if it takes too long, and another `OSError` if the process dies."""
        with self._lock:
            try:
                if not self._running:
                    self._start()
                return self._exchange((method, arguments), self._seconds)
            except BaseException:
                if self._running:
                    self._running = False
                    _kill(self._process)
                    self._end()
                raise

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            # What it prints must not mix with a command's results. Ctrl-C is for us, who may want it a little longer.
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._running = True
        self._end = weakref.finalize(self, _end, self._process, self._connection)
        self._exchange(self._make, max(self._seconds, _SECONDS_TO_START))

    def _exchange(self, request: object, seconds: float) -> Any:
        try:
            self._connection.send((request, seconds))
            result = TimeLimit(seconds).call(self._who, self._connection.recv)
        except (EOFError, ConnectionError) as error:
            self._end()
            raise ChildProcessError(f"{self._who} ended with status {self._process.returncode}") from error
        if isinstance(result, UserError):
            raise result
        return result


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    """Close the process's input, so that it ends by itself and can close its files."""
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_END)
    _kill(process)
    process.wait()


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def serve() -> None:
    connection = Connection(int(sys.argv[1]))
    served = None
    del sys.argv[1:]
    with suppress(EOFError, ConnectionError):
        while True:
            request, seconds = connection.recv()
            # If the caller is killed while we hang, nobody else will stop us.
            faulthandler.dump_traceback_later(seconds + _SECONDS_TO_END, exit=True)
            try:
                if served is None:
                    served = request()
                    result = None
                else:
                    result = getattr(served, request[0])(*request[1])
            except UserError as error:
                result = error
            faulthandler.cancel_dump_traceback_later()
            connection.send(result)
