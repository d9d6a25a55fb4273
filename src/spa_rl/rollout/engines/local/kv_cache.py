"""Keys and values in one slot for each episode, and the attention that reads them.

transformers' own cache pads a batch to one length and copies itself at every token. On a CPU, paged or ragged
attention is no quicker than slots, and nor is reading a shared start's keys once for all episodes.
"""

import math
import mmap
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from spa_rl.models.attention import attend_to, model_inputs
from spa_rl.models.heads import apply_head
from spa_rl.models.lean_layers import make_lean

GROWTH_TOKENS = 256
# Keys that attention reads in about the time that starting it takes.
_NUMBERS_WORTH_A_CALL = {"cpu": 30_000, "cuda": 10_000_000}
# Room for this many times the tokens, since growing means copying.
_RESERVED = {"cpu": 8, "cuda": 1}
_EMPTY = -1


class Chunk(NamedTuple):
    """Tokens to append to a slot that already holds `start` tokens."""

    slot: int
    start: int
    token_ids: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class _Copy(NamedTuple):
    """Keys and values that a slot takes from another, which holds the same tokens up to there."""

    source: int
    slot: int
    span: slice


class SlotCache:
    """The KV cache of the fast path. Tokens that episodes share are computed once, in prompts and in equal replies."""

    def __init__(self, model: PreTrainedModel, n_slots: int) -> None:
        make_lean(model)
        self._model = model
        self._n_slots = n_slots
        self._longest = 0
        self._layers: dict[int, Tensor] = {}  # [key or value, slot, head, position, feature]
        # What each slot holds, or will hold after the next pass.
        self._tokens = np.full((n_slots, 0), _EMPTY, np.int32)
        self._copies: list[_Copy] = []

    def begin(self, slot: int, prompt: list[int], max_tokens: int, images: Sequence[object] = ()) -> Chunk:
        if (missing := len(prompt) + max_tokens - self._tokens.shape[1]) > 0:
            self._tokens = np.pad(self._tokens, ((0, 0), (0, missing + GROWTH_TOKENS)), constant_values=_EMPTY)
        # The last token is always computed, for its logits.
        wanted = np.array([*prompt[:-1], _EMPTY - 1], np.int32)
        held = int((self._tokens[slot, : len(prompt)] != wanted).argmax())
        others = [slot, *np.flatnonzero(self._tokens[:, held] == wanted[held]).tolist()]
        common = (self._tokens[others, : len(prompt)] != wanted).argmax(1)
        source = others[common.argmax()]
        start = int(common.max())
        if start > held:
            self._copies.append(_Copy(source, slot, slice(held, start)))
        self._tokens[slot, held : len(prompt)] = prompt[held:]
        return Chunk(slot, start, prompt[start:])

    def follow(self, last: Chunk, token: int) -> Chunk:
        self._tokens[last.slot, last.end] = token
        return Chunk(last.slot, last.end, [token])

    def forget(self, slot: int) -> None:
        self._tokens[slot] = _EMPTY

    def next_logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Chunks of one token come first. Copies may be of tokens that are new in this pass."""
        model = self._model
        asked = chunks
        chunks, rows = self._distinct(asked)
        self._chunks = chunks
        self._n_set = self._longest
        self._longest = max(self._longest, *(chunk.end for chunk in chunks))
        slots, starts, token_ids = zip(*chunks, strict=True)
        lengths = np.array([len(own) for own in token_ids])
        ends = lengths.cumsum()
        positions = np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths)
        columns = np.stack([np.fromiter(chain(*token_ids), int), positions, np.repeat(slots, lengths)])
        self.token_ids, self.positions, self._slots = torch.as_tensor(columns, device=model.device)
        self.read = torch.as_tensor(ends - 1, device=model.device)
        # A twin is not computed. Its slot takes the key and value of the chunk that it equals.
        twins = [(chunk.slot, ends[row] - 1) for chunk, row in zip(asked, rows, strict=True) if chunk != chunks[row]]
        self._twins = torch.as_tensor(np.array(twins).T, device=model.device) if twins else None
        self._n_single = sum(len(chunk.token_ids) == 1 for chunk in chunks)
        self._singles: _Singles | None = None
        hidden = model.get_decoder()(**model_inputs(model, self)).last_hidden_state[0, self.read]
        self._copies = []
        logits = apply_head(model.get_output_embeddings(), hidden)
        return logits[rows] if twins else logits

    def _distinct(self, chunks: Sequence[Chunk]) -> tuple[list[Chunk], list[int]]:
        """The chunks to compute, and for each given chunk the place of its result among them.

        Two chunks of one token are twins if their slots hold the same tokens, as a group's replies often do.
        """
        distinct: list[Chunk] = []
        row_of: dict[object, int] = {}
        rows = []
        for chunk in chunks:
            content = self._tokens[chunk.slot, : chunk.end].tobytes() if len(chunk.token_ids) == 1 else chunk.slot
            if content not in row_of:
                row_of[content] = len(distinct)
                distinct.append(chunk)
            rows.append(row_of[content])
        return distinct, rows

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, last: bool) -> Tensor:
        stored = self._storage(layer, key)
        keys, values = stored
        keys[self._slots, :, self.positions] = key.transpose(0, 1).to(keys.dtype)
        values[self._slots, :, self.positions] = value.transpose(0, 1).to(keys.dtype)
        if self._twins is not None:
            slots, tokens = self._twins
            keys[slots, :, self.positions[tokens]] = key.transpose(0, 1)[tokens].to(keys.dtype)
            values[slots, :, self.positions[tokens]] = value.transpose(0, 1)[tokens].to(keys.dtype)
        for source, slot, span in self._copies:
            stored[:, slot, :, span] = stored[:, source, :, span]
        if last:
            return _Singles(self._chunks, stored).attend(query, keys, values, scale)
        outputs = []
        done = self._n_single
        if done:
            self._singles = self._singles or _Singles(self._chunks[:done], stored)
            outputs.append(self._singles.attend(query[:, :done], keys, values, scale))
        for chunk in self._chunks[self._n_single :]:
            own = slice(done, done + len(chunk.token_ids))
            seen = (chunk.slot, slice(None), slice(chunk.end))
            positions = self.positions[own] if chunk.start else None
            outputs.append(attend_to(query[:, own], keys[seen], values[seen], scale, positions))
            done = own.stop
        return torch.cat(outputs)

    def _storage(self, layer: int, key: Tensor) -> Tensor:
        heads, _, features = key.shape
        stored = self._layers.get(layer)
        if stored is None or stored.shape[3] < self._longest:
            room = (self._longest + GROWTH_TOKENS) * _RESERVED[key.device.type]
            before = stored
            stored = _zeros((2, self._n_slots, heads, room, features), like=key)
            if before is not None:
                stored[:, :, :, : self._n_set] = before[:, :, :, : self._n_set]
            self._layers[layer] = stored
        return stored


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Attention reads a little beyond a slot's end. Mapped RAM reads as zeros, and is free until it is written to."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


class _Singles:
    """The last token of each chunk. One call takes a run of slots, idle ones included, which beats copying."""

    def __init__(self, chunks: Sequence[Chunk], stored: Tensor) -> None:
        _, _, heads, _, features = stored.shape
        ends = {chunk.slot: chunk.end for chunk in chunks}
        runs = _runs_of_slots(ends, _NUMBERS_WORTH_A_CALL[stored.device.type] // (heads * features))
        slots = [slot for run, _ in runs for slot in run]
        self._rows = torch.tensor([slots.index(chunk.slot) for chunk in chunks], device=stored.device)
        self._sizes = [len(run) for run, _ in runs]
        self._spans = [(slice(run.start, run.stop), slice(None), slice(longest)) for run, longest in runs]
        # Window number `n` of this row hides the last `n` keys.
        most = max(ends.values())
        edge = stored.new_zeros(2 * most)
        edge[most:] = -torch.inf
        hidden = torch.tensor([most - ends.get(slot, 1) for slot in slots], device=stored.device)
        masks = edge.unfold(0, most, 1).index_select(0, hidden)[:, None, None].split(self._sizes)
        self._masks = [
            mask[..., :longest] if len(run) > 1 else None for mask, (run, longest) in zip(masks, runs, strict=True)
        ]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        # Query heads that share a key head stand in for a sequence, so keys are never repeated.
        grouped = query.transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        queries = grouped.new_zeros(sum(self._sizes), *grouped.shape[1:]).index_copy_(0, self._rows, grouped)
        outputs = [
            scaled_dot_product_attention(own, keys[span], values[span], mask, scale=scale)
            for own, span, mask in zip(queries.split(self._sizes), self._spans, self._masks, strict=True)
        ]
        return torch.cat(outputs).index_select(0, self._rows).flatten(1, 2)


def _runs_of_slots(ends: dict[int, int], most_waste: int) -> list[tuple[range, int]]:
    """Split the slots into ranges, each with its longest length.

    A range ends where one more slot would add more padding than a new call costs.
    """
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
