"""Calling the recipe's credit method, with whichever of its optional methods it has."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from spa_rl.algorithms.advantage import for_each_turn
from spa_rl.algorithms.shaping import with_step_rewards
from spa_rl.credit.context import CreditContext
from spa_rl.data.episode import Episode
from spa_rl.runtime.log import Metrics


class CreditAssigner:
    def __init__(self, context: CreditContext) -> None:
        self.context = context
        self._part = context.recipe.rewards.part("credit")
        self._method = self._part.build()
        self._is_set_up = False

    def fit(self, episodes: Sequence[Episode]) -> Metrics:
        return self._metrics_of("fit", episodes)

    def set_up(self) -> None:
        if self._part.can("setup") and not self._is_set_up:
            self._method.setup(self.context)
        self._is_set_up = True

    def with_credit(self, episodes: Sequence[Episode]) -> list[Episode]:
        self.set_up()
        credits = for_each_turn(self._part, self._method(list(episodes), self.context), episodes, may_repeat=False)
        return [episode.with_turn_values(progress=own) for episode, own in zip(episodes, credits, strict=True)]

    def with_rewards(self, episodes: Sequence[Episode]) -> tuple[list[Episode], Metrics]:
        """Give the episodes their credit and step rewards. One that met a harness error comes back unchanged.

        Online, the method gives credit before it learns from the round, so its errors are on unseen episodes.
        """
        self.context.n_branches = 0
        usable = [episode for episode in episodes if episode.trainable]
        credited = self.with_credit(usable) if usable else []
        rewarded = [with_step_rewards(episode, self.context.recipe.rewards) for episode in credited]
        metrics = self._metrics_of("update", rewarded) if self.context.online else {}
        if self.context.n_branches:
            metrics["branch_episodes"] = self.context.n_branches
        in_order = iter(rewarded)
        return [next(in_order) if episode.trainable else episode for episode in episodes], metrics

    def save(self, folder: Path) -> None:
        if self._part.can("save"):
            folder.mkdir(exist_ok=True)
            self._method.save(folder)

    def load(self, folder: Path) -> None:
        if self._part.can("load"):
            self._method.load(folder)

    def _metrics_of(self, method: str, episodes: Sequence[Episode]) -> Metrics:
        result = getattr(self._method, method)(list(episodes), self.context) if self._part.can(method) else None
        if result is not None and not isinstance(result, Mapping):
            raise self._part.mistake(f"returned {result!r:.80} from {method}. Return a dict of metrics, or nothing")
        return {
            str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in (result or {}).items()
        }
