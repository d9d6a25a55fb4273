"""The loss of supervised fine-tuning, with each token weighted by its advantage."""

from dataclasses import dataclass

from spa_rl.algorithms.loss import LossInputs, LossResult


@dataclass
class Sft:
    supervised = True

    def __call__(self, inputs: LossInputs) -> LossResult:
        return -inputs.logprobs * inputs.advantages
