"""Credit from an estimator that is fitted to the credit that `graph_value` gives each turn.

The estimator reads a turn at the end of its reply, before the environment answers. So it credits what the agent chose,
and not the good or bad news that followed. It learns from groups of rollouts that meet, and can then give credit to an
episode that meets no other.
"""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.training import PrmConfig
from spa_rl.credit.context import CreditContext
from spa_rl.credit.estimated import EstimatedCredit
from spa_rl.credit.methods.graph_value import graph_value
from spa_rl.credit.methods.value import loss_over_turns
from spa_rl.credit.validation import regression_errors
from spa_rl.data.episode import Episode
from spa_rl.models.estimator import turn_progress
from spa_rl.runtime.log import Metrics


class FittedGraphCredit(EstimatedCredit):
    predicts_outcome = False
    learns_from_groups = True

    def fit(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        self._set_targets([*episodes, *context.held_out], context)
        return super().fit(episodes, context)

    def update(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        self._set_targets(episodes, context)
        return super().update(episodes, context)

    def credit(self, model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
        return turn_progress(model, episodes)

    def loss(self, model: PreTrainedModel, episodes: Sequence[Episode], settings: PrmConfig) -> Tensor:
        return loss_over_turns(self.credit(model, episodes), [self._targets[id(episode)] for episode in episodes])

    def errors(self, episodes: Sequence[Episode], credits: Sequence[Sequence[float]]) -> Metrics:
        targets = [self._targets[id(episode)] for episode in episodes]
        return regression_errors(list(chain(*credits)), list(chain(*targets)))

    def _set_targets(self, episodes: Sequence[Episode], context: CreditContext) -> None:
        """A batch holds only a part of each group, so the graphs are made before the episodes are shuffled."""
        self._targets = dict(zip(map(id, episodes), graph_value(episodes, context), strict=True))
