"""PPO's clipped loss (Schulman et al., 2017), with a ratio for each token."""

from typing import TYPE_CHECKING

from spa_rl.algorithms.loss import LossInputs
from spa_rl.algorithms.objectives import Clip, clipped_policy_loss, ratio

if TYPE_CHECKING:
    from torch import Tensor


def token(inputs: LossInputs, clip: float | None, clip_high: float | None) -> "tuple[Tensor, dict[str, Tensor]]":
    ratios = ratio(inputs.logprobs - inputs.old_logprobs)
    return clipped_policy_loss(ratios, inputs.advantages, Clip(clip or 0.2, clip_high or clip or 0.2))
