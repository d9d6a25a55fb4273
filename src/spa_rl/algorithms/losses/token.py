"""PPO's clipped loss (Schulman et al., 2017), with a ratio for each token."""

from spa_rl.algorithms.loss import LossInputs, LossResult
from spa_rl.algorithms.objectives import Clip, clipped_policy_loss, ratio


def token(inputs: LossInputs, clip: float | None, clip_high: float | None) -> LossResult:
    ratios = ratio(inputs.logprobs - inputs.old_logprobs)
    return clipped_policy_loss(ratios, inputs.advantages, Clip(clip or 0.2, clip_high or clip or 0.2))
