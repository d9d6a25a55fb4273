"""Episodes as tensors. An episode is one row, and heads read only the positions that matter."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.training.ranks import DEVICE

if TYPE_CHECKING:
    from spa_rl.episode import Episode

Item = TypeVar("Item")


@dataclass(frozen=True)
class Batch:
    """Index tensors point into the flattened `[episodes * length]` grid, episode by episode."""

    token_ids: Tensor  # [episodes, length], padded on the right
    reply_tokens: Tensor  # [tokens]
    before_replies: Tensor  # [turns]
    reply_ends: Tensor  # [turns]
    turns_per_episode: list[int]

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Batch:
        rows = [episode.token_ids for episode in episodes]
        length = max(map(len, rows))
        spans = [
            range(row * length + span.start, row * length + span.stop)
            for row, episode in enumerate(episodes)
            for span in episode.reply_spans
        ]
        return cls(
            token_ids=torch.tensor([row + [0] * (length - len(row)) for row in rows], device=DEVICE),
            reply_tokens=torch.tensor([position for span in spans for position in span], device=DEVICE),
            before_replies=torch.tensor([span.start - 1 for span in spans], device=DEVICE),
            reply_ends=torch.tensor([span.stop - 1 for span in spans], device=DEVICE),
            turns_per_episode=[len(episode.turns) for episode in episodes],
        )

    def hidden_states(self, model: PreTrainedModel) -> Tensor:
        """`[episodes * length, hidden]`. No mask is needed: causal attention never sees the padding."""
        return model.get_decoder()(input_ids=self.token_ids, use_cache=False).last_hidden_state.flatten(0, 1)

    def logprobs(
        self, model: PreTrainedModel, hidden: Tensor, positions: Tensor, temperature: Tensor | None = None
    ) -> Tensor:
        """The log-probability of the token at each position, given all before it."""
        logits = apply_head(model.get_output_embeddings(), hidden[positions - 1])
        if temperature is not None:
            logits = logits / temperature
        return -torch.nn.functional.cross_entropy(logits, self.token_ids.flatten()[positions], reduction="none")


def apply_head(head: torch.nn.Module, hidden: Tensor) -> Tensor:
    return head(hidden.to(next(head.parameters()).dtype)).float()


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """The last chunk may be short. Nothing is dropped."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def micro_batches(episodes: Sequence[Episode], size: int) -> list[Sequence[Episode]]:
    """Episodes of like length go together, to save padding."""
    return chunks(sorted(episodes, key=lambda episode: episode.n_tokens), size)


def shuffled_batches(items: Sequence[Item], size: int, epochs: int, rng: random.Random) -> Iterator[Sequence[Item]]:
    for _ in range(epochs):
        yield from chunks(rng.sample(items, len(items)), size)


def count_batches(n_items: int, size: int, epochs: int) -> int:
    return epochs * math.ceil(n_items / size)
