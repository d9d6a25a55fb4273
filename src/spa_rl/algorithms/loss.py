"""The protocol of `ppo.loss`, and its inputs. This module imports no torch, so that a recipe loads quickly."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from spa_rl.data.episode import Episode

LossResult: TypeAlias = "Tensor | tuple[Tensor, dict[str, Tensor]]"
UNITS = ("tokens", "turns", "episodes", "groups")


@dataclass(frozen=True)
class LossInputs:
    """The inputs of a loss for one micro-batch. Trained tokens lie end to end with no padding, so no mask is needed."""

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
    # [tokens] None where all the tokens of a turn have its advantage.
    token_advantages: Tensor | None = None
    # [tokens]
    token_ids: Tensor | None = None
    # [tokens] None if the run has no teacher.
    teacher_logprobs: Tensor | None = None
    # The episodes, in the order of their tokens.
    episodes: list[Episode] = field(default_factory=list)
    # The number of episodes in each group. None unless the loss has `needs_groups = True`.
    group_sizes: list[int] | None = None

    @property
    def advantages(self) -> Tensor:
        """[tokens] The advantage of each token: its own, or else its turn's."""
        if self.token_advantages is not None:
            return self.token_advantages
        turns = [turn for turn, length in enumerate(self.turn_lengths) for _ in range(length)]
        return self.turn_advantages[turns]

    def turn_means(self, of_tokens: Tensor) -> Tensor:
        """[tokens] in, [turns] out."""
        return _means(of_tokens, self.turn_lengths)

    def episode_means(self, of_tokens: Tensor) -> Tensor:
        """[tokens] in, [episodes] out."""
        return _means(of_tokens, self.episode_lengths)

    def episode_sums(self, of_tokens: Tensor) -> Tensor:
        """Sum a value of each token over each episode: [tokens] in, [episodes] out."""
        import torch

        return torch.stack([run.sum() for run in of_tokens.split(self.episode_lengths)])


class Loss(Protocol):
    """A loss returns the policy's loss at each token, perhaps with a dictionary of metrics to log.

    The trainer takes the mean, and adds the KL term.     These attributes are optional:

    - `averages = "turns"`, `"episodes"` or `"groups"`: the loss gives a value for each of those.
    - `needs_groups = True`: each micro-batch holds whole groups. `averages = "groups"` implies this.
    - `needs_reference = True` and `needs_teacher = True`: the inputs have those log-probabilities.
    - `recomputes_old_logprobs = True`: `old_logprobs` are the trainer's own, in place of the sampler's.
    - `supervised = True`: the episodes are plain data. They are read at temperature 1, with no importance weights.
    """

    def __call__(self, inputs: LossInputs) -> LossResult: ...


def _means(of_tokens: Tensor, lengths: list[int]) -> Tensor:
    import torch

    return torch.stack([run.mean() for run in of_tokens.split(lengths)])
