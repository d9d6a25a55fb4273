"""SPA-RL's progress estimator: a model whose values for an episode's turns are trained to sum to its outcome."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.config.training import PrmConfig
from spa_rl.credit.estimated import EstimatedCredit
from spa_rl.credit.validation import regression_errors
from spa_rl.data.episode import Episode
from spa_rl.models.estimator import squared_error, turn_progress
from spa_rl.runtime.log import Metrics


class Progress(EstimatedCredit):
    def credit(self, model: PreTrainedModel, episodes: Sequence[Episode]) -> Sequence[Tensor]:
        return turn_progress(model, episodes)

    def loss(self, model: PreTrainedModel, episodes: Sequence[Episode], settings: PrmConfig) -> Tensor:
        return squared_error(model, episodes, settings.prefix_weight)

    def errors(self, episodes: Sequence[Episode], credits: Sequence[Sequence[float]]) -> Metrics:
        return regression_errors([sum(own) for own in credits], [episode.outcome or 0.0 for episode in episodes])
