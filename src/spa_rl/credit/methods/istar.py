"""iStar (arXiv 2509.19199): a second model learns by DPO which episodes win. A turn's credit is how much likelier
that model finds its reply than the policy that sampled it did.

The second model is the baseline under a LoRA of its own. It learns only online, so it needs no explored episodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from spa_rl.credit.context import CreditContext
from spa_rl.credit.policies import reply_logprobs
from spa_rl.data.episode import Episode, by_task
from spa_rl.models.batches import shuffled_batches
from spa_rl.models.forward import reply_outputs
from spa_rl.models.loading import add_lora, load_language_model, prepare_for_training
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime.log import Metrics


@dataclass(frozen=True)
class _Pair:
    better: Episode
    worse: Episode
    # The first's log-probability less the second's, under the policy that sampled them.
    old_margin: float


@dataclass
class Istar:
    beta: PositiveFloat = 0.05

    holds_a_model = True
    needs_groups = True

    def setup(self, context: CreditContext) -> None:
        recipe = context.recipe
        self._model = load_language_model(context.model, recipe.model)
        prepare_for_training(self._model, recipe.model)
        add_lora(self._model, recipe.ppo.lora)
        rate = recipe.ppo.estimator_learning_rate or recipe.ppo.learning_rate
        steady = {"schedule": "constant_with_warmup", "warmup_steps": 1, "zero_stage": 0, "learning_rate": rate}
        self._optimizer = Optimizer(self._model, recipe.ppo.model_copy(update=steady), total_steps=1)

    def __call__(self, episodes: Sequence[Episode], context: CreditContext) -> list[list[float]]:
        new = reply_logprobs(self._model, episodes, context.recipe.ppo.micro_batch_tokens, self._optimizer.read)
        return [
            [self.beta * (sum(ours) - theirs) for ours, theirs in zip(turns, old, strict=True)]
            for turns, old in zip(new, _old_logprobs(episodes, context), strict=True)
        ]

    def update(self, episodes: Sequence[Episode], context: CreditContext) -> Metrics:
        old = dict(zip(map(id, episodes), map(sum, _old_logprobs(episodes, context)), strict=True))
        pairs = [
            _Pair(better, worse, old[id(better)] - old[id(worse)])
            for group in by_task(episodes).values()
            for better, worse in _paired(group)
        ]
        batches = shuffled_batches(pairs, max(context.recipe.ppo.batch_size // 2, 1), 1, context.rng)
        losses = [self._optimizer.step(batch, partial(self._loss, len(batch)))["loss"] for batch in batches]
        return {"preference_pairs": len(pairs)} | ({"preference_loss": fmean(losses)} if losses else {})

    def save(self, folder: Path) -> None:
        self._optimizer.save(folder)

    def load(self, folder: Path) -> None:
        self._optimizer.load(folder)

    def _loss(self, n_pairs: int, pair: _Pair) -> dict[str, Tensor]:
        logprobs = reply_outputs(self._model, [pair.better, pair.worse]).logprobs
        better, worse = map(torch.sum, logprobs.split([pair.better.n_reply_tokens, pair.worse.n_reply_tokens]))
        return {"loss": -logsigmoid(self.beta * (better - worse - pair.old_margin)) / n_pairs}


def _paired(group: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Pair episodes above the group's mean with episodes below it, so that each is in at least one pair."""
    outcomes = [episode.outcome or 0.0 for episode in group]
    if min(outcomes) == max(outcomes):
        return []
    above = [episode for episode, own in zip(group, outcomes, strict=True) if own > fmean(outcomes)]
    below = [episode for episode, own in zip(group, outcomes, strict=True) if own <= fmean(outcomes)]
    return list(zip(above, cycle(below)) if len(above) > len(below) else zip(cycle(above), below))


def _old_logprobs(episodes: Sequence[Episode], context: CreditContext) -> list[list[float]]:
    """Return the log-probability of each whole reply."""
    if all(turn.logprobs for episode in episodes for turn in episode.turns):
        return [[sum(turn.logprobs) for turn in episode.turns] for episode in episodes]
    return [list(map(sum, turns)) for turns in context.logprobs(episodes)]
