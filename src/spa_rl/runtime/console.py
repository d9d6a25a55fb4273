"""Messages and progress bars. They go to standard error, so that results can be piped. Only rank 0 speaks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from rich import progress as bars
from rich.console import Console

from spa_rl.runtime import world
from spa_rl.runtime.progress import Progress, under_way
from spa_rl.runtime.secrets import hide

Item = TypeVar("Item")

_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str, style: str | None = None) -> None:
    if world.IS_MAIN:
        _console.print(hide(message), style=style)


def complain(message: str) -> None:
    """Print an error once on each machine, since a file may be missing on just one of them."""
    if world.LOCAL_RANK == 0:
        _console.print(hide(message), style="red")


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


def format_metrics(metrics: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {round(value, 4) if isinstance(value, float) else value}" for name, value in metrics.items()
    )


@contextmanager
def progress(label: str | None, total: int | None, done: int = 0, logs: bool = True) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield the function that says how far the work is.

    A log file gets an occasional line in place of the bar, unless the caller writes its own and turns off `logs`.
    """
    if label is None or not world.IS_MAIN:
        yield lambda done: None
        return
    work = Progress(label, total, done)
    columns = (bars.TextColumn("  {task.description}"), bars.BarColumn(), bars.MofNCompleteColumn(), _TimeLeft(work))
    bar = bars.Progress(*columns, console=_console, transient=True)
    task = bar.add_task(label, total=total, completed=done)
    last_line = time.monotonic()

    def reach(done: int) -> None:
        nonlocal last_line
        work.reach(done)
        if _console.is_terminal:
            bar.update(task, completed=done)
        elif logs and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            say(f"  {label}: {done}/{total or '?'}, {work.time_left}")
            last_line = time.monotonic()

    under_way.append(work)
    try:
        with bar if _console.is_terminal else nullcontext():
            yield reach
    finally:
        under_way.remove(work)


class _TimeLeft(bars.ProgressColumn):
    """rich's own estimate looks back only 30 seconds, so it shows nothing when a step takes longer."""

    def __init__(self, work: Progress) -> None:
        super().__init__()
        self._work = work

    def render(self, task: bars.Task) -> str:
        return self._work.time_left


def track(items: Iterable[Item], label: str | None, total: int | None = None) -> Iterator[Item]:
    """Yield the items under a progress bar."""
    with progress(label, len(items) if total is None and isinstance(items, Sized) else total) as reach:
        for done, item in enumerate(items, 1):
            yield item
            reach(done)
