"""Credit from an estimator that is fitted to `graph_value`'s state values, which are less noisy than outcomes.

It learns from groups of rollouts that meet. It can then give credit to an episode that meets no other.
"""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.training import PrmConfig
from spa_rl.credit.context import CreditContext
from spa_rl.credit.methods.graph_value import state_values
from spa_rl.credit.methods.value import Value, loss_over_turns
from spa_rl.data.episode import Episode
from spa_rl.models.estimator import prefix_values
from spa_rl.runtime.log import Metrics


class FittedGraphValue(Value):
    learns_from_groups = True

    def fit(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        self._set_targets(episodes)
        return super().fit(episodes, context)

    def update(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        self._set_targets(episodes)
        return super().update(episodes, context)

    def loss(self, model: PreTrainedModel, episodes: Sequence[Episode], settings: PrmConfig) -> Tensor:
        return loss_over_turns(prefix_values(model, episodes), [self._targets[id(episode)] for episode in episodes])

    def _set_targets(self, episodes: Sequence[Episode]) -> None:
        """A batch holds only a part of each group, so the graphs are made before the episodes are shuffled."""
        self._targets = dict(zip(map(id, episodes), state_values(episodes), strict=True))
