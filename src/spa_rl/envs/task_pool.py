"""Drawing training tasks, in given shares where a run mixes environments."""

import random
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TaskPool:
    # The tasks and the weight of each environment.
    tasks: Sequence[Sequence[int]]
    weights: Sequence[float] = (1.0,)

    def __len__(self) -> int:
        return sum(map(len, self.tasks))

    def draw(self, count: int, rng: random.Random, n_before: int = 0) -> list[int]:
        """Draw tasks, all different if there are enough. `n_before` is the number that earlier calls have drawn."""
        drawn = []
        for own, before, after in zip(self.tasks, self._shares(n_before), self._shares(n_before + count), strict=True):
            wanted = after - before
            drawn += rng.sample(own, wanted) if wanted <= len(own) else rng.choices(own, k=wanted)
        return drawn

    def draw_distinct(self, count: int, rng: random.Random) -> list[int]:
        """Draw different tasks. What a small environment lacks of its share goes to the others."""
        counts = [0] * len(self.tasks)
        for _ in range(count):
            with_more = [number for number, own in enumerate(self.tasks) if counts[number] < len(own)]
            counts[min(with_more, key=lambda number: (counts[number] + 0.5) / self.weights[number])] += 1
        return [task for own, wanted in zip(self.tasks, counts, strict=True) for task in rng.sample(own, wanted)]

    def _shares(self, n_draws: int) -> list[int]:
        """Return how many of the first draws go to each environment. No count falls as `n_draws` grows."""
        counts = []
        for number, weight in enumerate(self.weights):
            counts.append(int(n_draws * (weight / sum(self.weights[number:])) + 0.5))
            n_draws -= counts[-1]
        return counts
