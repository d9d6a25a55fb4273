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
from spa_rl.rollout.factory import RolloutFactory
from spa_rl.rollout.pool import WorkerPool
from spa_rl.rollout.producer import ProducerLink
from spa_rl.rollout.worker import Job, branches_of
from spa_rl.runtime import ranks


@dataclass
class Baseline:
    """Access to the baseline model. The model or an engine is started only if the credit method asks for it."""

    rollouts: Callable[[], RolloutFactory]
    out: Path
    stack: ExitStack

    def logprobs(self, episodes: Sequence[Episode], reference: bool) -> list[list[list[float]]]:
        model = self._model
        with torch.no_grad():
            return reply_logprobs(model, episodes, self.rollouts().recipe.ppo.micro_batch_tokens, ranks.map_gather)

    def continue_from(self, starts: Starts, seed: int) -> list[Episode]:
        branches = branches_of(starts, self.rollouts().recipe.explore.temperature)
        return _by_number(self._workers.play(branches, seed))

    @cached_property
    def _model(self) -> PreTrainedModel:
        return load_language_model(self.rollouts().model, self.rollouts().recipe.model)

    @cached_property
    def _workers(self) -> WorkerPool:
        return self.stack.enter_context(self.rollouts().workers(self.out))


@dataclass
class Learning:
    """The policy that RL is training."""

    policy: Policy
    optimizer: Optimizer
    link: ProducerLink
    settings: PpoConfig

    def logprobs(self, episodes: Sequence[Episode], reference: bool) -> list[list[list[float]]]:
        with self.policy.reference() if reference else nullcontext(self.policy.language_model) as model:
            return reply_logprobs(model, episodes, self.settings.micro_batch_tokens, self.optimizer.read)

    def continue_from(self, starts: Starts, seed: int) -> list[Episode]:
        job = Job(branches_of(starts, self.settings.temperature), seed)
        self.link.start(job)
        return _by_number(self.link.episodes_of(job))


def _by_number(branches: list[Episode]) -> list[Episode]:
    return sorted(branches, key=lambda branch: branch.rollout)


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
