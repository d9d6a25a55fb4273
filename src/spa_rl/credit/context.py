"""The protocol of `rewards.credit`, and the context that a credit method is given."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode
from spa_rl.runtime import world

Starts = Sequence[tuple[Episode, int]]


class Credit(Protocol):
    """A credit method splits each episode's outcome over its turns, and returns a number for each turn.

    It is given a whole round, or all the explored episodes. A class may also have any of the methods below.
    A method that takes episodes may return metrics to log.

    - `fit(episodes, context)` learns from the explored episodes, once, and writes what it learned to `context.folder`.
    - `setup(context)` comes before a stage's first call, and may read that folder.
    - `update(episodes, context)` learns from each online round, after it was given credit.
    - `save(folder)` and `load(folder)` keep what `update` has changed in a checkpoint.
    """

    def __call__(self, episodes: Sequence[Episode], context: "CreditContext") -> Sequence[Sequence[float]]: ...


class PolicyAccess(Protocol):
    """The policy behind a `CreditContext`: it scores the tokens of episodes, and samples branches of them."""

    def logprobs(self, episodes: Sequence[Episode], reference: bool) -> list[list[list[float]]]: ...

    def continue_from(self, starts: Starts, seed: int) -> list[Episode]: ...


@dataclass
class CreditContext:
    """The second argument of a credit method, which gives it the run's settings and access to the policy.

    Use `logprobs` to score replies, and `continue_from` to sample from the middle of an episode. The policy is the
    one in training during online rounds, and the baseline in any other stage.
    """

    recipe: Recipe
    # Where `fit` writes, and later stages read.
    folder: Path
    # The baseline's folder.
    model: Path
    # Seeded, and the same on every rank.
    rng: random.Random
    _policy: PolicyAccess
    # For `fit`: episodes of other tasks, to measure it on.
    held_out: Sequence[Episode] = ()
    # Whether `update` will be called.
    online: bool = False
    # How many episodes `continue_from` has sampled. A run logs them, since they are a cost.
    n_branches: int = 0

    @property
    def is_main(self) -> bool:
        """Whether this rank should write files. With several devices, every rank makes the same calls."""
        return world.IS_MAIN

    def logprobs(self, episodes: Sequence[Episode], reference: bool = False) -> list[list[list[float]]]:
        """Return each reply token's log-probability, by episode and turn.

        They are the policy's or, with `reference`, the baseline's.
        """
        return self._policy.logprobs(episodes, reference)

    def continue_from(self, starts: Starts) -> list[Episode]:
        """Sample a new episode for each `(episode, turn)`, which first replays the turns before that turn."""
        self.n_branches += len(starts)
        return self._policy.continue_from(starts, self.rng.getrandbits(32))
