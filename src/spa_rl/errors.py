"""The one exception for a user's mistake, and how a command ends."""

import errno
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from spa_rl.console import complain

if TYPE_CHECKING:
    from pydantic import ValidationError


class UserError(Exception):
    """Says what is wrong, where, and what to do. The command prints it and exits with status 2."""


class NewerFormatError(Exception):
    """No bad record, and so never skipped."""


def run_command(command: Callable[[], object]) -> None:
    """SIGTERM unwinds as Ctrl-C does, so that servers and ranks are stopped."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command()
    except UserError as error:
        complain(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        complain(f"Error: The disk is full ({error}). Free some space, and run the same command again.")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, usual)


def describe_invalid(error: "ValidationError") -> str:
    """Pydantic's findings as one line, each led by the field's path."""
    findings = []
    for finding in error.errors():
        place = ".".join(str(part) for part in finding["loc"])
        message = finding["msg"].removeprefix("Value error, ")
        findings.append(f"{place}: {message}" if place else message)
    return "; ".join(findings)
