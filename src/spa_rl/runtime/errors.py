"""The one exception for a user's mistake, and how a command ends."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from spa_rl.runtime.console import complain
from spa_rl.runtime.secrets import hide

if TYPE_CHECKING:
    from pydantic import ValidationError

# Set by SIGTERM or Ctrl-C, for threads that wait on something.
STOP_ASKED = threading.Event()
_MOST_FINDINGS = 4


class UserError(Exception):
    """A mistake in the user's input. The message says what is wrong, where, and what to do.

    A command prints the message, and exits with status 2.
    """

    def __str__(self) -> str:
        return hide(super().__str__())


class NotHereError(UserError):
    """The machine lacks a file, a model or a program. The same recipe may run on another machine."""


class StopAsked(UserError):
    """A signal came while the trainer was waiting for episodes. As a `UserError`, it reaches every rank."""


class NewerFormatError(Exception):
    """No bad record, and so never skipped."""


def run_command(command: Callable[[], object]) -> None:
    """SIGTERM unwinds as Ctrl-C does, so that servers and ranks are stopped."""
    stopping = [signal.SIGTERM] + [signal.SIGINT] * (signal.getsignal(signal.SIGINT) != signal.SIG_IGN)
    usual = {number: signal.signal(number, _stop) for number in stopping}
    try:
        command()
    except UserError as error:
        complain(f"Error: {error}")
        sys.exit(2)
    except Exception as error:
        if not _is_full_disk(error):
            raise
        complain(f"Error: The disk is full ({error!s:.300}). Free some space, and run the same command again.")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        STOP_ASKED.clear()
        for number, handler in usual.items():
            signal.signal(number, handler)


def _is_full_disk(error: BaseException | None) -> bool:
    """safetensors, shutil and matplotlib each wrap the system's error in one of their own."""
    signs = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]
    while error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(sign in str(error) for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    return False


def _stop(*_: object) -> None:
    STOP_ASKED.set()
    raise KeyboardInterrupt


def describe_invalid(error: "ValidationError") -> str:
    """Pydantic's first findings as one line, each led by the field's path."""
    findings = []
    for finding in error.errors()[:_MOST_FINDINGS]:
        place = ".".join(str(part) for part in finding["loc"])
        message = finding["msg"].removeprefix("Value error, ")
        findings.append(f"{place}: {message}" if place else message)
    if (n_more := error.error_count() - len(findings)) > 0:
        findings.append(f"and {n_more} more")
    return "; ".join(findings)
