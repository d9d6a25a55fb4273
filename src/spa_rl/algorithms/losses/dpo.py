"""DPO on whole episodes (Rafailov et al., 2023). With an expert's episode as the better one, it is ETO."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch.nn.functional import logsigmoid

from spa_rl.algorithms.loss import LossInputs, LossResult


@dataclass
class Dpo:
    """The DPO loss. In a group, each episode with a positive advantage is preferred to each with a negative one."""

    beta: PositiveFloat = 0.1

    averages = "groups"
    needs_reference = True
    supervised = True

    def __call__(self, inputs: LossInputs) -> LossResult:
        assert inputs.reference_logprobs is not None
        rewards = self.beta * inputs.episode_sums(inputs.logprobs - inputs.reference_logprobs)
        preferences = inputs.episode_means(inputs.advantages)
        losses = []
        accuracies = []
        for own, signs in zip(rewards.split(inputs.group_sizes), preferences.split(inputs.group_sizes), strict=True):
            margins = own[signs > 0, None] - own[None, signs < 0]
            n_pairs = max(margins.numel(), 1)
            losses.append(-logsigmoid(margins).sum() / n_pairs)
            accuracies.append((margins > 0).sum() / n_pairs)
        return torch.stack(losses), {"preference_accuracy": torch.stack(accuracies)}
