"""Child processes that never outlive us. One left behind would hold its GPU."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

# Its input closes when we die, even by SIGKILL, which leaves us no chance to clean up.
_WATCHDOG = 'read -r _; kill -s TERM -- "-$0"; sleep 5; kill -s KILL -- "-$0"'


class Child:
    """A command in a process group of its own, so that its own children stop with it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: IO[Any] | None = None) -> None:
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        self.pid = self._process.pid
        self._asked = False
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def ask_to_stop(self) -> None:
        if not self._asked:
            self._signal(signal.SIGTERM)
        self._asked = True

    def stop(self, grace_seconds: float = 15) -> None:
        if self._watchdog.returncode is not None:
            return
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._watchdog.kill()
        self._watchdog.communicate()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # The group is already gone.
            os.killpg(self.pid, number)
