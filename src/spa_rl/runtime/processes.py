"""Child processes that never outlive us, since one left behind would hold its GPU, and our limit on open files."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from spa_rl.runtime.errors import UserError

# Its input closes when we die, even by SIGKILL, which leaves us no chance to clean up.
_WATCHDOG = 'read -r _; kill -s TERM -- "-$0"; sleep 5; kill -s KILL -- "-$0"'
# For libraries, logs and the model's files.
_OTHER_OPEN_FILES = 512


def allow_open_files(n_connections: int) -> None:
    """Raise this process's limit on open files to fit the connections. The usual limit is only 1,024."""
    # A connection that has just been closed may overlap with the one that replaces it.
    needed = 2 * n_connections + _OTHER_OPEN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"{n_connections} episodes in flight need {needed} open files, and this system allows {hard}. "
            "Raise `ulimit -Hn`, or lower vllm.episodes_per_server (for an API endpoint, rollout.batch_size)."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


@contextmanager
def scratch_folder(beside: Path | None) -> Iterator[Path]:
    """A hidden folder that is removed even if we are killed. It may hold a whole model."""
    with tempfile.TemporaryDirectory(prefix=".spa-rl-", dir=beside) as folder:
        remover = ["sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(remover, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as it:
            try:
                yield Path(folder)
            finally:
                it.kill()


class Child:
    """A command in a process group of its own, so that its own children stop with it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: IO[Any] | None = None) -> None:
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        self.pid = self._process.pid
        self._asked_at: float | None = None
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

    def wait(self) -> int:
        return self._process.wait()

    def ask_to_stop(self) -> None:
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            self._signal(signal.SIGTERM)

    def stop_soon(self, grace_seconds: float = 60) -> None:
        """Ask it to stop, without waiting. A call that comes after the grace has run out kills it."""
        self.ask_to_stop()
        if self._asked_at is not None and time.monotonic() - self._asked_at > grace_seconds:
            self._signal(signal.SIGKILL)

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
