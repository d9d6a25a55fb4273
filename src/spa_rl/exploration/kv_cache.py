"""Keys and values in one slot for each episode, and the attention that reads them.

transformers' own cache pads a batch to one length and copies itself at every token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel

from spa_rl.training.attention import attend_to, model_inputs

GROWTH_TOKENS = 256
# Keys that attention reads in about the time that starting it takes.
_NUMBERS_WORTH_A_CALL = {"cpu": 30_000, "cuda": 10_000_000}


class Chunk(NamedTuple):
    """Tokens to append to a slot that already holds `start` tokens."""

    slot: int
    start: int
    token_ids: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Copy(NamedTuple):
    """Keys and values that a slot takes from another, which holds the same tokens up to there."""

    source: int
    slot: int
    span: slice


class SlotCache:
    def __init__(self, n_slots: int) -> None:
        self._n_slots = n_slots
        self._layers: dict[int, Tensor] = {}  # [key or value, slot, head, position, feature]

    def append(self, model: PreTrainedModel, chunks: Sequence[Chunk], copies: Sequence[Copy] = ()) -> Tensor:
        """Returns each chunk's last hidden state. Chunks of one token come first. Copies may be of new tokens."""
        self._chunks, self._copies = chunks, copies
        self._longest = max(chunk.end for chunk in chunks)
        columns = [
            [token for chunk in chunks for token in chunk.token_ids],
            [at for chunk in chunks for at in range(chunk.start, chunk.end)],
            [chunk.slot for chunk in chunks for _ in chunk.token_ids],
        ]
        self.token_ids, self.positions, self._slots = torch.tensor(columns, device=model.device)
        self.read = torch.tensor([len(chunk.token_ids) for chunk in chunks], device=model.device).cumsum(0) - 1
        self._n_single = sum(len(chunk.token_ids) == 1 for chunk in chunks)
        self._singles: _Singles | None = None
        return model.get_decoder()(**model_inputs(model, self)).last_hidden_state[0, self.read]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, last: bool) -> Tensor:
        stored = self._storage(layer, key)
        keys, values = stored
        keys[self._slots, :, self.positions] = key.transpose(0, 1).to(keys.dtype)
        values[self._slots, :, self.positions] = value.transpose(0, 1).to(keys.dtype)
        for source, slot, span in self._copies:
            stored[:, slot, :, span] = stored[:, source, :, span]
        if last:
            return _Singles(self._chunks, stored).attend(query, keys, values, scale)
        outputs, done = [], self._n_single
        if done:
            self._singles = self._singles or _Singles(self._chunks[:done], stored)
            outputs.append(self._singles.attend(query[:, :done], keys, values, scale))
        for chunk in self._chunks[self._n_single :]:
            own, seen = slice(done, done + len(chunk.token_ids)), (chunk.slot, slice(None), slice(chunk.end))
            positions = self.positions[own] if chunk.start else None
            outputs.append(attend_to(query[:, own], keys[seen], values[seen], scale, positions))
            done = own.stop
        return torch.cat(outputs)

    def _storage(self, layer: int, key: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, self._n_slots, key.shape[0], 0, key.shape[2])
        missing = self._longest - self._layers[layer].shape[3]
        if missing > 0:
            self._layers[layer] = pad(self._layers[layer], (0, 0, 0, missing + GROWTH_TOKENS))
        return self._layers[layer]


class _Singles:
    """The last token of each chunk. One call takes a run of slots, idle ones included, which beats copying."""

    def __init__(self, chunks: Sequence[Chunk], stored: Tensor) -> None:
        device, ends = stored.device, {chunk.slot: chunk.end for chunk in chunks}
        self._rows = torch.tensor([chunk.slot for chunk in chunks], device=device)
        lengths = torch.tensor([ends.get(slot, 1) for slot in range(stored.shape[1])], device=device)
        self._runs = [
            (
                run,
                longest,
                None
                if len(run) == 1
                else torch.arange(longest, device=device) < lengths[run.start : run.stop, None, None, None],
            )
            for run, longest in _runs_of_slots(
                ends, _NUMBERS_WORTH_A_CALL[device.type] // (stored.shape[2] * stored.shape[4])
            )
        ]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        # Query heads that share a key head stand in for a sequence, so keys are never repeated.
        grouped = query.transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        queries = grouped.new_zeros(len(keys), *grouped.shape[1:]).index_copy_(0, self._rows, grouped)
        outputs = torch.empty_like(queries, dtype=values.dtype)
        for run, longest, visible in self._runs:
            slots = slice(run.start, run.stop)
            seen = keys[slots, :, :longest], values[slots, :, :longest]
            outputs[slots] = scaled_dot_product_attention(queries[slots], *seen, visible, scale=scale)
        return outputs[self._rows].flatten(1, 2)


def _runs_of_slots(ends: dict[int, int], most_waste: int) -> list[tuple[range, int]]:
    """Each with its longest slot. A run ends where one more slot would add more padding than a new call costs."""
    runs: list[tuple[range, int]] = []
    for slot, end in sorted(ends.items()):
        if runs:
            run, longest = runs[-1]
            joined = range(run.start, slot + 1), max(longest, end)
            if len(joined[0]) * joined[1] - len(run) * longest - end <= most_waste:
                runs[-1] = joined
                continue
        runs.append((range(slot, slot + 1), end))
    return runs
