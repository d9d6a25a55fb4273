"""PPO's clipped loss, in which every episode weighs the same, as GRPO's paper has it (Shao et al., 2024).

Where failures run to the turn limit, a mean over tokens has most of its weight on negative advantages. That pushes down
whatever was sampled, and the policy dissolves into noise.
"""

from dataclasses import dataclass

from spa_rl.algorithms.loss import LossInputs, LossResult
from spa_rl.algorithms.losses.token import token


@dataclass
class Episode:
    clip: float | None
    clip_high: float | None

    averages = "episodes"

    def __call__(self, inputs: LossInputs) -> LossResult:
        losses, metrics = token(inputs, self.clip, self.clip_high)
        return inputs.episode_means(losses), metrics
