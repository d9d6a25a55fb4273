"""Messages and progress bars. They go to standard error, so that results can be piped. Only rank 0 speaks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import progress as bars
from rich.console import Console

from spa_rl.runtime import world
from spa_rl.runtime.secrets import hide

Item = TypeVar("Item")

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str, style: str | None = None) -> None:
    if world.IS_MAIN:
        _console.print(hide(message), style=style)


def complain(message: str) -> None:
    """Once on each machine, since a file may be missing on just one."""
    if world.LOCAL_RANK == 0:
        _console.print(hide(message), style="red")


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


def format_metrics(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {round(value, 4) if isinstance(value, float) else value}" for name, value in metrics.items()
    )


@contextmanager
def progress(label: str | None, total: int | None) -> Iterator[Callable[[int], None]]:
    """A progress bar, and the function that says how far the work is. A log file gets an occasional line instead."""
    if label is None or not world.IS_MAIN:
        yield lambda done: None
    elif _console.is_terminal:
        columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn())
        with bars.Progress(*columns, console=_console, transient=True) as bar:
            task = bar.add_task(f"  {label}", total=total)
            yield lambda done: bar.update(task, completed=done)
    else:
        last_line = time.monotonic()

        def log(done: int) -> None:
            nonlocal last_line
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
                say(f"  {label}: {done}/{total or '?'}")
                last_line = time.monotonic()

        yield log


def track(items: Iterable[Item], label: str | None, total: int | None = None) -> Iterator[Item]:
    """Yield the items under a progress bar."""
    with progress(label, len(items) if total is None and isinstance(items, Sized) else total) as reach:
        for done, item in enumerate(items, 1):
            yield item
            reach(done)
