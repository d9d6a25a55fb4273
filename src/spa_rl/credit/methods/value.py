"""A turn's credit is the change in the expected outcome, by an estimator that is trained on every prefix.

It reads each prefix just before a reply, so it has seen what the last turn led to. The progress estimator has not.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.training import PrmConfig
from spa_rl.credit.estimated import EstimatedCredit
from spa_rl.credit.validation import regression_errors
from spa_rl.data.episode import Episode
from spa_rl.models.estimator import prefix_values
from spa_rl.runtime.log import Metrics

_USUAL_TURNS = 10


def loss_over_turns(estimates: Sequence[Tensor], targets: Sequence[Sequence[float]]) -> Tensor:
    """Sum the squared errors of every episode's turns, and divide by a fixed number of turns.

    A mean over the episode's own turns would give a short episode, often a win, more weight.
    """
    errors = [(own - own.new_tensor(target)).square().sum() for own, target in zip(estimates, targets, strict=True)]
    return torch.stack(errors).sum() / _USUAL_TURNS


class Value(EstimatedCredit):
    # Its credit sums to the outcome less the task's value at the start, which no turn earned.
    predicts_outcome = False

    def credit(self, model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
        return [
            values.diff(append=values.new_tensor([episode.outcome or 0.0]))
            for episode, values in zip(episodes, prefix_values(model, episodes), strict=True)
        ]

    def loss(self, model: PreTrainedModel, episodes: Sequence[Episode], settings: PrmConfig) -> Tensor:
        outcomes = [[episode.outcome or 0.0] * len(episode.turns) for episode in episodes]
        return loss_over_turns(prefix_values(model, episodes), outcomes)

    def errors(self, episodes: Sequence[Episode], credits: Sequence[Sequence[float]]) -> Metrics:
        values, outcomes = [], []
        for episode, own in zip(episodes, credits, strict=True):
            outcome = episode.outcome or 0.0
            values += [outcome - later for later in accumulate(reversed(own))]
            outcomes += [outcome] * len(own)
        return regression_errors(values, outcomes)
