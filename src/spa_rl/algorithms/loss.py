"""What the RL trainer asks of `ppo.loss`. It imports no torch, so that a recipe loads at once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

LossResult: TypeAlias = "Tensor | tuple[Tensor, dict[str, Tensor]]"
UNITS = ("tokens", "turns", "episodes")


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Its trained reply tokens lie end to end, with no padding, so no mask is needed."""

    # [tokens] Under the policy as it is now. Only these have a gradient.
    logprobs: Tensor
    # [tokens] Under the policy that the update must stay near.
    old_logprobs: Tensor
    # [tokens] Under the model that training began with. None if neither the KL term nor the loss asks for them.
    reference_logprobs: Tensor | None
    # [turns]
    turn_advantages: Tensor
    # The tokens in each turn, and in each episode.
    turn_lengths: list[int]
    episode_lengths: list[int]

    @property
    def advantages(self) -> Tensor:
        """[tokens] Each token has its turn's."""
        turns = [turn for turn, length in enumerate(self.turn_lengths) for _ in range(length)]
        return self.turn_advantages[turns]

    def turn_means(self, of_tokens: Tensor) -> Tensor:
        """[tokens] in, [turns] out."""
        return _means(of_tokens, self.turn_lengths)

    def episode_means(self, of_tokens: Tensor) -> Tensor:
        """[tokens] in, [episodes] out."""
        return _means(of_tokens, self.episode_lengths)


class Loss(Protocol):
    """The policy's loss at each token, perhaps with metrics to log. The trainer takes the mean and adds the KL term.

    With `averages = "turns"` or `"episodes"`, it gives a value for each of those. It may also have
    `needs_reference = True`, and `recomputes_old_logprobs = True` to get the trainer's own in place of the sampler's.
    """

    def __call__(self, inputs: LossInputs) -> LossResult: ...


def _means(of_tokens: Tensor, lengths: list[int]) -> Tensor:
    import torch

    return torch.stack([run.mean() for run in of_tokens.split(lengths)])
