"""PPO's clipped loss, in which every episode weighs the same, as GRPO's paper has it (Shao et al., 2024).

Where failures run to the turn limit, a mean over tokens has most of its weight on negative advantages. That pushes down
whatever was sampled, and the policy dissolves into noise.
"""

from dataclasses import dataclass

from spa_rl.algorithms.loss import LossInputs, LossResult
from spa_rl.algorithms.objectives import Clip, clipped_policy_loss, ratio


@dataclass
class Episode:
    clip: float | None
    clip_high: float | None

    averages = "episodes"

    def __call__(self, inputs: LossInputs) -> LossResult:
        ratios = ratio(inputs.logprobs - inputs.old_logprobs)
        clip = Clip(self.clip or 0.2, self.clip_high or self.clip or 0.2)
        losses, metrics = clipped_policy_loss(ratios, inputs.advantages, clip)
        return inputs.episode_means(losses), metrics
