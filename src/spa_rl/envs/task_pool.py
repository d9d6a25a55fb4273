"""Drawing training tasks, in given shares where a run mixes environments."""

import random
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# Its multiples fall evenly between 0 and 1, so even a short run of draws keeps close to the shares.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class TaskPool:
    # The tasks and the weight of each environment.
    tasks: Sequence[Sequence[int]]
    weights: Sequence[float] = (1.0,)

    def __len__(self) -> int:
        return sum(map(len, self.tasks))

    def draw(self, count: int, rng: random.Random, n_before: int = 0) -> list[int]:
        """Draw tasks, all different if there are enough. `n_before` is the number that earlier calls have drawn."""
        ends = list(accumulate(self.weights))
        numbers = range(n_before, n_before + count)
        counts = Counter(bisect(ends, number * _GOLDEN_RATIO % 1 * ends[-1]) for number in numbers)
        drawn = []
        for environment, wanted in counts.items():
            own = self.tasks[environment]
            drawn += rng.sample(own, wanted) if wanted <= len(own) else rng.choices(own, k=wanted)
        return drawn
