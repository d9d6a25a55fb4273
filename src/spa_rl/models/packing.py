"""Episodes packed for one pass: no padding, and a start that several of them share appears once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from spa_rl.data.episode import Episode, rows_of
from spa_rl.models.attention import attend_to, forward_replaced, model_inputs, spread
from spa_rl.models.heads import token_logprobs
from spa_rl.models.lean_layers import make_lean
from spa_rl.models.ragged import Ragged, has_kernel
from spa_rl.runtime.ranks import DEVICE


def shared_lengths(sorted_rows: Sequence[Sequence[int]]) -> list[int]:
    """How many tokens each row has in common with the one before. Sorted, no earlier row has more."""
    lengths = [0] if sorted_rows else []
    for before, row in pairwise(map(np.asarray, sorted_rows)):
        shorter = min(len(before), len(row))
        differing = np.flatnonzero(before[:shorter] != row[:shorter])
        lengths.append(int(differing[0]) if len(differing) else shorter)
    return lengths


def before_tokens(rows: Sequence[list[int]], spans: Sequence[Sequence[range]]) -> tuple[list[list[int]], Tensor]:
    """Return each row's positions that predict a token of its spans, and all those tokens."""
    wanted = [[position - 1 for span in own for position in span] for own in spans]
    targets = [row[position + 1] for row, positions in zip(rows, wanted, strict=True) for position in positions]
    return wanted, torch.tensor(targets, device=DEVICE)


class Pack:
    """A tree of tokens, laid out as one row. Results come for the `wanted` positions, episode by episode."""

    def __init__(self, rows: Sequence[list[int]], wanted: Sequence[Sequence[int]]) -> None:
        order = sorted(range(len(rows)), key=rows.__getitem__)
        # Where each token of each episode lies in the row.
        paths: dict[int, np.ndarray] = {}
        tokens: list[int] = []
        positions: list[int] = []
        path = np.arange(0)
        branches = []
        ends = [0]
        for number, shared in zip(order, shared_lengths([rows[number] for number in order]), strict=True):
            own = rows[number][shared:]
            paths[number] = path = np.concatenate([path[:shared], len(tokens) + np.arange(len(own))])
            if own:
                tokens += own
                positions += range(shared, len(path))
                branches.append(path)
                ends.append(len(tokens))
        places = np.concatenate([paths[number][list(at)] for number, at in enumerate(wanted)])
        read = np.unique(places)

        self.token_ids, self.positions, self.read, self._wanted, self._seen = (
            torch.as_tensor(indices, device=DEVICE)
            for indices in (tokens, positions, read, places, np.concatenate(branches))
        )
        # Of each branch: the tokens that it sees, those that are its own, and those of them that are read.
        self._n_seen = [len(branch) for branch in branches]
        self._n_own = np.diff(ends).tolist()
        self._n_read = np.diff(np.searchsorted(read, ends)).tolist()
        self._ragged = Ragged(self._n_own, self._n_seen)

    @classmethod
    def predicting_replies(cls, episodes: Sequence[Episode]) -> tuple[Pack, Tensor]:
        """Pack episodes to read the position before each trained token, and return those tokens too."""
        episodes = rows_of(episodes)
        rows = [episode.token_ids for episode in episodes]
        wanted, targets = before_tokens(rows, [episode.trained_spans for episode in episodes])
        return cls(rows, wanted), targets

    def hidden_states(self, model: PreTrainedModel) -> Tensor:
        make_lean(model)
        return model.get_decoder()(**model_inputs(model, self)).last_hidden_state[0].index_select(0, self._wanted)

    def logprobs(self, wrapped: Any, model: PreTrainedModel, targets: Tensor) -> Tensor:
        """Return log-probabilities through a wrapper of `model`, such as DDP, which needs its own `forward` to be
        called.
        """
        make_lean(model)
        head = model.get_output_embeddings()
        with forward_replaced(head, lambda hidden: token_logprobs(head.weight, hidden[0], targets)):
            return wrapped(**model_inputs(model, self), logits_to_keep=self._wanted).logits

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, last: bool) -> Tensor:
        if len(self._seen) > len(self.token_ids):
            key, value = (states.transpose(0, 1).index_select(0, self._seen).transpose(0, 1) for states in (key, value))
        if not has_kernel(query, key):
            return self._attend_by_branch(query, key, value, scale, last)
        if not last:
            return self._ragged.attend(query, key, value, scale)
        # The kernel takes no queries from the middle of a branch, so blank ones fill the gaps.
        every = spread(query.transpose(0, 1), self.read, len(self.token_ids)).transpose(0, 1)
        return self._ragged.attend(every, key, value, scale).index_select(0, self.read)

    def _attend_by_branch(self, query: Tensor, key: Tensor, value: Tensor, scale: float, last: bool) -> Tensor:
        counts, positions = (self._n_read, self.positions[self.read]) if last else (self._n_own, self.positions)
        keys = key.split(self._n_seen, 1)
        values = value.split(self._n_seen, 1)
        outputs = []
        for queries, at, *seen in zip(query.split(counts, 1), positions.split(counts), keys, values, strict=True):
            skipped = seen[0].shape[1] - len(at)
            if not last and skipped < len(at):
                # A causal kernel does half the work of a masked one, which pays for a few blank queries.
                outputs.append(attend_to(pad(queries, (0, 0, skipped, 0)), seen[0], seen[1], scale)[skipped:])
            elif len(at):
                outputs.append(attend_to(queries, seen[0], seen[1], scale, at))
        return torch.cat(outputs)
