"""Losses, as pure functions. Each is returned for every token or turn, and the trainer takes the mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# exp() of a larger log-ratio can overflow, and then a finite loss has a NaN gradient.
_MAX_LOG_RATIO = 20.0
_KL_FACTOR = 1.5


@dataclass(frozen=True)
class Clip:
    """How far a ratio may go below 1, and above it."""

    low: float
    high: float

    def __call__(self, ratios: Tensor) -> Tensor:
        return ratios.clamp(1 - self.low, 1 + self.high)


def ratio(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def turn_means(of_tokens: Tensor, reply_lengths: Sequence[int]) -> Tensor:
    return torch.stack([reply.mean() for reply in of_tokens.split(list(reply_lengths))])


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: Clip) -> Tensor:
    return -torch.minimum(ratios * advantages, clip(ratios) * advantages)


def policy_loss(
    log_ratios: Tensor, advantages: Tensor, reply_lengths: Sequence[int], clip: Clip, by_turn: bool
) -> tuple[Tensor, Tensor]:
    """The loss and the ratio of each token or, `by_turn` as in GSPO, of each turn. Advantages are the turns'."""
    if by_turn:
        ratios = ratio(turn_means(log_ratios, reply_lengths))
    else:
        ratios = ratio(log_ratios)
        advantages = advantages.repeat_interleave(torch.tensor(reply_lengths, device=advantages.device))
    return clipped_policy_loss(ratios, advantages, clip), ratios


def importance_weights(log_ratios: Tensor, cap: float) -> Tensor:
    """For tokens that another policy sampled. The cap trades a little bias for much less variance."""
    return ratio(log_ratios).clamp(max=cap)


def kl_to_reference(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The estimator `r - 1 - log r`, which is never negative, and is 0 where the policies agree."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def adapted_kl_weight(weight: float, kl: float, target: float) -> float:
    if kl > target * _KL_FACTOR:
        return weight * _KL_FACTOR
    return weight / _KL_FACTOR if kl < target / _KL_FACTOR else weight


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    return 0.5 * (values - returns).square()
