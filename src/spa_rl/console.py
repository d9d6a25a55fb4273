"""Messages and progress bars. They go to standard error, so that results can be piped."""

import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from rich import progress as bars
from rich.console import Console

Item = TypeVar("Item")

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str, style: str | None = None) -> None:
    _console.print(message, style=style)


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


def format_figures(figures: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {round(value, 4) if isinstance(value, float) else value}" for name, value in figures.items()
    )


def track(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items under a progress bar. A log file gets an occasional line instead."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if _console.is_terminal:
        columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn())
        with bars.Progress(*columns, console=_console, transient=True) as bar:
            yield from bar.track(items, total=total, description=f"  {label}")
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            say(f"  {label}: {done}/{total or '?'}")
            last_line = time.monotonic()
