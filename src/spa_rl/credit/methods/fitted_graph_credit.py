"""Credit from an estimator that is fitted to the credit that `graph_value` gives each turn.

The estimator reads a turn at the end of its reply, before the environment answers. So it credits what the agent chose,
and not the good or bad news that followed. It learns from groups of rollouts that meet, and can then give credit to an
episode that meets no other.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.training import PrmConfig
from spa_rl.credit.context import CreditContext
from spa_rl.credit.estimated import EstimatedCredit
from spa_rl.credit.methods.graph_value import graph_value
from spa_rl.credit.methods.value import USUAL_TURNS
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
        errors = [
            (credit - credit.new_tensor(self._targets[id(episode)])).square().sum()
            for episode, credit in zip(episodes, self.credit(model, episodes), strict=True)
        ]
        return torch.stack(errors).sum() / USUAL_TURNS

    def errors(self, episodes: Sequence[Episode], credits: Sequence[Sequence[float]]) -> Metrics:
        targets = [self._targets[id(episode)] for episode in episodes]
        return regression_errors(list(chain(*credits)), list(chain(*targets)))

    def _set_targets(self, episodes: Sequence[Episode], context: CreditContext) -> None:
        """A batch holds only a part of each group, so the graphs are made before the episodes are shuffled."""
        self._targets = dict(zip(map(id, episodes), graph_value(episodes, context), strict=True))
