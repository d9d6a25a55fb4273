"""Keys and values in one slot for each episode, and the attention that reads them.

transformers' own cache pads a batch to one length and copies itself at every token. Here the new
tokens of all episodes go through the model as one unpadded row, and only attention tells them apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

_ATTENTION_NAME = "spa_rl_slots"
GROWTH_TOKENS = 256


@dataclass(frozen=True)
class Chunk:
    """Tokens to append to a slot that already holds `start` tokens."""

    slot: int
    start: int
    token_ids: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class SlotCache:
    def __init__(self, n_slots: int) -> None:
        self._n_slots = n_slots
        self._layers: dict[int, Tensor] = {}  # [key or value, slot, head, position, feature]

    def append(self, model: PreTrainedModel, chunks: list[Chunk]) -> Tensor:
        """Run the chunks through a model under `slot_attention`. Returns each one's last hidden state."""
        device = model.device
        self._chunks = chunks
        self._longest = max(chunk.end for chunk in chunks)
        self._slots = torch.tensor([chunk.slot for chunk in chunks for _ in chunk.token_ids], device=device)
        self._positions = torch.tensor([at for chunk in chunks for at in range(chunk.start, chunk.end)], device=device)
        hidden = model.get_decoder()(
            input_ids=torch.tensor([[token for chunk in chunks for token in chunk.token_ids]], device=device),
            position_ids=self._positions[None],
            use_cache=False,
            slot_cache=self,
        ).last_hidden_state[0]
        return hidden[torch.tensor([len(chunk.token_ids) for chunk in chunks]).cumsum(0) - 1]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """`[heads, tokens, features]` in, `[tokens, heads, features]` out."""
        keys, values = self._storage(layer, key)
        keys[self._slots, :, self._positions] = key.transpose(0, 1)
        values[self._slots, :, self._positions] = value.transpose(0, 1)
        if len(self._slots) == len(self._chunks):
            return self._attend_one_token_each(query.transpose(0, 1), keys, values, scale)
        queries = query.split([len(chunk.token_ids) for chunk in self._chunks], dim=1)
        outputs = []
        for chunk, chunk_query in zip(self._chunks, queries, strict=True):
            seen = (slice(chunk.slot, chunk.slot + 1), slice(None), slice(chunk.end))
            visible = torch.ones(len(chunk.token_ids), chunk.end, dtype=torch.bool, device=query.device)
            output = scaled_dot_product_attention(
                chunk_query[None], keys[seen], values[seen], visible.tril(chunk.start), scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _attend_one_token_each(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """One call over a run of slots. Idle ones between are computed and ignored, which beats copying."""
        slots = [chunk.slot for chunk in self._chunks]
        seen = (slice(min(slots), max(slots) + 1), slice(None), slice(self._longest))
        keys, values, rows = keys[seen], values[seen], self._slots - min(slots)
        # Query heads that share a key head stand in for a sequence, so keys are never repeated.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        queries = grouped.new_zeros(len(keys), *grouped.shape[1:]).index_copy_(0, rows, grouped)
        last = rows.new_zeros(len(keys)).index_copy_(0, rows, self._positions)
        visible = torch.arange(self._longest, device=query.device) <= last[:, None, None, None]
        return scaled_dot_product_attention(queries, keys, values, visible, scale=scale)[rows].flatten(1, 2)

    def _storage(self, layer: int, key: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, self._n_slots, key.shape[0], 0, key.shape[2])
        missing = self._longest - self._layers[layer].shape[3]
        if missing > 0:
            self._layers[layer] = pad(self._layers[layer], (0, 0, 0, missing + GROWTH_TOKENS))
        return self._layers[layer]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, scaling: float, slot_cache: SlotCache, **_: Any
) -> tuple[Tensor, None]:
    return slot_cache.attend(module.layer_idx, query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register(_ATTENTION_NAME, _attention)


@contextmanager
def slot_attention(model: PreTrainedModel) -> Iterator[None]:
    """Lend a model to the sampler. A trainer gets it back as it was."""
    usual, was_training = model.config._attn_implementation, model.training
    model.config._attn_implementation = _ATTENTION_NAME
    model.eval()
    try:
        with torch.inference_mode():
            yield
    finally:
        model.config._attn_implementation = usual
        model.train(was_training)
