"""Where a round's seconds go, as rank 0 sees them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from transformers import PreTrainedModel

from spa_rl.data.episode import Episode
from spa_rl.models.utilization import utilization
from spa_rl.rollout.sampler import Sampler


class RoundClock:
    def __init__(self, sampler: Sampler | None) -> None:
        self._sampler = sampler
        self._started = time.monotonic()
        self._seconds = dict.fromkeys(("sampling", "environment", "training", "waiting"), 0.0)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        stepped = self._environment_seconds
        yield
        spent = time.monotonic() - started
        in_environment = min(self._environment_seconds - stepped, spent) if activity == "sampling" else 0.0
        self._seconds["environment"] += in_environment
        self._seconds[activity] += spent - in_environment

    def metrics(self, model: PreTrainedModel, trained: Sequence[Episode], passes: int) -> dict[str, float]:
        """Whatever was not timed, such as credit, counts as waiting. So the parts add up to the whole."""
        whole = time.monotonic() - self._started
        self._seconds["waiting"] += whole - sum(self._seconds.values())
        parts = {f"seconds_{activity}": round(seconds, 3) for activity, seconds in self._seconds.items()}
        a_pass = self._seconds["training"] / passes
        speed = {"tokens_per_second": round(sum(episode.n_tokens for episode in trained) / a_pass)} if trained else {}
        return {"seconds": round(whole, 3), **parts, **speed, **utilization(model, trained, a_pass)}

    @property
    def _environment_seconds(self) -> float:
        return self._sampler.environment_seconds if self._sampler else 0.0
