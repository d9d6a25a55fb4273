"""The terms of the loss, as pure functions. Each has a value for every token or turn; the trainer takes the mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, dict[str, Tensor]]:
    losses = -(ratios * advantages).minimum(clip(ratios) * advantages)
    return losses, {"ratio_error": (ratios - 1).abs(), "clipped_share": clip(ratios) != ratios}


def importance_weights(log_ratios: Tensor, cap: float) -> Tensor:
    """Return weights for tokens that another policy sampled. The cap trades a little bias for much less variance."""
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
