"""Advantages and losses, as pure functions. Losses are returned for each token or turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

# exp() of a larger log-ratio can overflow, and then a finite loss has a NaN gradient.
_MAX_LOG_RATIO = 20.0


def turn_advantages(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """GAE where one turn is one time step. Nothing follows the last turn."""
    advantages: list[float] = []
    next_value = advantage = 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.insert(0, advantage)
        next_value = value
    return advantages


def standardise(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-6)


def ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def kl_to_reference(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The estimator `r - 1 - log r`, which is never negative, and is 0 where the policies agree."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    return 0.5 * (values - returns).square()
