"""The policy, as a credit method may use it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from spa_rl.config.rl import PpoConfig
from spa_rl.credit.context import Starts
from spa_rl.data.episode import Episode
from spa_rl.models.batches import plan_passes
from spa_rl.models.forward import reply_outputs
from spa_rl.models.loading import load_language_model
from spa_rl.models.policy import Policy
from spa_rl.optim.optimizer import Optimizer
from spa_rl.rollout.opening import Samplers
from spa_rl.rollout.sampler import Sampler
from spa_rl.runtime import ranks


@dataclass
class Baseline:
    """It loads the model, or starts an engine, only if the method asks for it."""

    samplers: Callable[[], Samplers]
    out: Path
    stack: ExitStack

    def logprobs(self, episodes: Sequence[Episode], reference: bool) -> list[list[list[float]]]:
        model = self._model
        with torch.no_grad():
            return reply_logprobs(model, episodes, self.samplers().recipe.ppo.micro_batch_tokens, ranks.map_gather)

    def continue_from(self, starts: Starts, seed: int) -> list[Episode]:
        return self._sampler.continue_from(starts, self.samplers().recipe.explore.temperature, seed)

    @cached_property
    def _model(self) -> PreTrainedModel:
        return load_language_model(self.samplers().model, self.samplers().recipe.model)

    @cached_property
    def _sampler(self) -> Sampler:
        return self.stack.enter_context(self.samplers().of_model(self.out))


@dataclass
class Learning:
    """The policy that RL is training."""

    policy: Policy
    optimizer: Optimizer
    sampler: Sampler
    settings: PpoConfig
    version: Callable[[], int]

    def logprobs(self, episodes: Sequence[Episode], reference: bool) -> list[list[list[float]]]:
        with self.policy.reference() if reference else nullcontext(self.policy.language_model) as model:
            return reply_logprobs(model, episodes, self.settings.micro_batch_tokens, self.optimizer.read)

    def continue_from(self, starts: Starts, seed: int) -> list[Episode]:
        return self.sampler.continue_from(starts, self.settings.temperature, seed, self.version())


def reply_logprobs(
    model: PreTrainedModel, episodes: Sequence[Episode], micro_batch_tokens: int, map_gather: Callable[..., list[Any]]
) -> list[list[list[float]]]:
    def read(numbers: list[int]) -> list[float]:
        return reply_outputs(model, [episodes[number] for number in numbers]).logprobs.tolist()

    passes = plan_passes(model, episodes, micro_batch_tokens) if episodes else []
    by_number = {}
    for numbers, logprobs in zip(passes, map(iter, map_gather(read, passes)), strict=True):
        for number in numbers:
            by_number[number] = [list(islice(logprobs, len(turn.reply_ids))) for turn in episodes[number].turns]
    return [by_number[number] for number in range(len(episodes))]
