"""The numbers of an episode that stay fixed during a round, and the forward passes that find them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spa_rl.data.episode import Episode, rows_of
from spa_rl.models.batches import plan_passes
from spa_rl.models.policy import Policy
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime.ranks import DEVICE


@dataclass
class Experience:
    """An episode, and the numbers that stay fixed while a round trains on it.

    A turn that is not `trained` is a time step like any other, with a value and a reward. Its tokens are in no loss.
    """

    episode: Episode
    # Under the policy that sampled it, and the one that the clip holds the update near.
    sampler_logprobs: Tensor  # [trained tokens]
    old_logprobs: Tensor  # [trained tokens]
    # None without a KL term.
    reference_logprobs: Tensor | None
    advantages: Tensor  # [trained turns]
    returns: Tensor  # [turns]
    # Whether another policy than the one that began the round may have sampled it.
    off_policy: bool
    # Its group's place in the round.
    group: int = 0

    def split_into_rows(self) -> list["Experience"]:
        """Return a piece for each row, so that a long episode can be spread over several micro-batches."""
        rows = self.episode.rows
        lengths = [trained_lengths(row) for row in rows]
        if len(rows) == 1 or not all(lengths):
            return [self]
        n_tokens = [sum(own) for own in lengths]
        references = [None] * len(rows) if self.reference_logprobs is None else self.reference_logprobs.split(n_tokens)
        pieces = zip(
            rows,
            self.sampler_logprobs.split(n_tokens),
            self.old_logprobs.split(n_tokens),
            references,
            self.advantages.split([len(own) for own in lengths]),
            self.returns.split([len(row.turns) for row in rows]),
            [self.off_policy] * len(rows),
            strict=True,
        )
        return [Experience(*piece) for piece in pieces]


class Reading:
    """Forward passes with no gradient over some episodes. The results come for each episode, in order."""

    def __init__(self, policy: Policy, optimizer: Optimizer, episodes: Sequence[Episode], budget: int) -> None:
        self._policy = policy
        self._optimizer = optimizer
        self._episodes = episodes
        self._rows = rows_of(episodes)
        self._passes = plan_passes(policy.language_model, self._rows, budget)
        self._micro_batches = [[self._rows[number] for number in numbers] for numbers in self._passes]

    def logprobs_and_values(self) -> tuple[Sequence[Tensor], list[list[float]]]:
        outputs = self._optimizer.read(lambda rows: [own.cpu() for own in self._policy(rows)], self._micro_batches)
        logprobs = self._by_episode([logprobs for logprobs, _ in outputs], _n_trained_tokens)
        values = self._by_episode([values for _, values in outputs], lambda episode: len(episode.turns))
        return logprobs, [own.tolist() for own in values]

    def reference_logprobs(self) -> Sequence[Tensor]:
        outputs = self._optimizer.read(lambda rows: self._policy.reference_logprobs(rows).cpu(), self._micro_batches)
        return self._by_episode(outputs, _n_trained_tokens)

    def _by_episode(self, outputs: list[Tensor], size: Callable[[Episode], int]) -> Sequence[Tensor]:
        order = [number for numbers in self._passes for number in numbers]
        by_row = dict(zip(order, torch.cat(outputs).split([size(self._rows[number]) for number in order]), strict=True))
        joined = torch.cat([by_row[number] for number in range(len(self._rows))])
        return joined.to(DEVICE).split([size(episode) for episode in self._episodes])


def count_units(experiences: Sequence[Experience], unit: str) -> int:
    """Count the trained tokens, turns, episodes or groups."""
    if unit == "groups":
        return len({experience.group for experience in experiences})
    if unit == "episodes":
        return len(experiences)
    return sum(len(one.old_logprobs if unit == "tokens" else one.advantages) for one in experiences)


def trained_lengths(episode: Episode) -> list[int]:
    return [len(span) for span in episode.trained_spans]


def _n_trained_tokens(episode: Episode) -> int:
    return sum(trained_lengths(episode))


def recorded_logprobs(episode: Episode) -> Tensor | None:
    """The sampler's, if it gave one for every trained token."""
    turns = [turn for turn in episode.turns if turn.trained]
    if any(len(turn.logprobs) != len(turn.reply_ids) for turn in turns):
        return None
    return torch.tensor([logprob for turn in turns for logprob in turn.logprobs], device=DEVICE)
