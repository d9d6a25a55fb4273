"""GSPO (Zheng et al., 2025): one ratio for each turn, the geometric mean of its tokens'."""

from dataclasses import dataclass

from spa_rl.algorithms.loss import LossInputs, LossResult
from spa_rl.algorithms.objectives import Clip, clipped_policy_loss, ratio


@dataclass
class Gspo:
    clip: float | None
    clip_high: float | None

    averages = "turns"
    # Its clip is narrower than the rounding between a sampler and a trainer.
    recomputes_old_logprobs = True

    def __call__(self, inputs: LossInputs) -> LossResult:
        ratios = ratio(inputs.turn_means(inputs.logprobs - inputs.old_logprobs))
        clip = Clip(self.clip or 3e-4, self.clip_high or self.clip or 4e-4)
        return clipped_policy_loss(ratios, inputs.turn_advantages, clip)
