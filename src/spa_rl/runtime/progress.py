"""How far a piece of work is, and how long the rest will take."""

import time
from bisect import bisect_right
from dataclasses import dataclass, field


@dataclass(eq=False)
class Progress:
    label: str
    total: int | None
    done: int = 0
    # The clock and `done` at the start, and at most once a second after that.
    _history: list[tuple[float, int]] = field(default_factory=list)
    _latest: float = 0.0

    def __post_init__(self) -> None:
        self.reach(self.done)

    def reach(self, done: int) -> None:
        self.done = done
        self._latest = time.monotonic()
        if not self._history or self._latest - self._history[-1][0] >= 1:
            self._history.append((self._latest, done))

    @property
    def seconds_left(self) -> float | None:
        """Estimate the time from the later half of the work so far, since the first steps are seldom typical."""
        halfway = (self._history[0][1] + self.done) // 2
        since, done_then = self._history[bisect_right(self._history, halfway, key=lambda entry: entry[1]) - 1]
        if not self.total or self.done == done_then:
            return None
        needed = (self.total - self.done) * (self._latest - since) / (self.done - done_then)
        return max(needed - (time.monotonic() - self._latest), 0.0)

    @property
    def time_left(self) -> str:
        seconds = self.seconds_left
        return "time left not known yet" if seconds is None else f"{duration(seconds)} left"


# The work that this process is doing, outermost first.
under_way: list[Progress] = []


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
