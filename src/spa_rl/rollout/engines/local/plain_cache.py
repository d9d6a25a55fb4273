"""transformers' own cache, one for each episode, for models that the fast path does not cover.

Episodes take turns at the model. Padding between turns would count in a sliding window or a recurrent state.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.data.images import Image
from spa_rl.models.heads import head_reading
from spa_rl.models.image_features import reusing_features
from spa_rl.models.vision import vision_of
from spa_rl.rollout.engines.local.kv_cache import Chunk

# It depends on the family, and on transformers' version.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class PlainCache:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next(name for name in _CACHE_ARGUMENTS if name in self._arguments)
        self._caches: dict[int, Any] = {}
        self._tokens: dict[int, list[int]] = {}
        self._vision = vision_of(model)
        # Of each slot: the images in its prompt, those of them that the model has yet to see, and its positions.
        self._n_images: dict[int, int] = {}
        self._unseen_images: dict[int, Sequence[Image]] = {}
        self._positions: dict[int, Tensor] = {}

    def begin(self, slot: int, prompt: list[int], max_tokens: int, images: Sequence[Image] = ()) -> Chunk:
        held = self._tokens.get(slot, [])
        if held != prompt[:-1][: len(held)]:
            # A recurrent state cannot be wound back.
            self.forget(slot)
            held = []
        self._tokens[slot] = list(prompt)
        if self._vision:
            self._unseen_images[slot] = images[self._n_images.get(slot, 0) :]
            self._n_images[slot] = len(images)
            # With room for the reply, which is text.
            row = torch.tensor([prompt + prompt[-1:] * max_tokens], device=self._model.device)
            self._positions[slot] = self._vision.positions(self._model, row, images)
        return Chunk(slot, len(held), prompt[len(held) :])

    def follow(self, last: Chunk, token: int) -> Chunk:
        self._tokens[last.slot].append(token)
        return Chunk(last.slot, last.end, [token])

    def forget(self, slot: int) -> None:
        for of_slots in (self._caches, self._tokens, self._n_images, self._unseen_images, self._positions):
            of_slots.pop(slot, None)

    def next_logits(self, chunks: Sequence[Chunk]) -> Tensor:
        with head_reading(self._model, ([0], [-1])):
            return torch.cat([self._append(chunk) for chunk in chunks]).float()

    def _append(self, chunk: Chunk) -> Tensor:
        device = self._model.device
        inputs = {self._cache_argument: self._caches.get(chunk.slot), "use_cache": True}
        images = self._unseen_images.pop(chunk.slot, ())
        if self._vision:
            inputs["position_ids"] = self._positions[chunk.slot][..., chunk.start : chunk.end]
            inputs["attention_mask"] = torch.ones(1, chunk.end, dtype=torch.long, device=device)
            inputs |= self._vision.pixels(images, device)
        elif "position_ids" in self._arguments:
            inputs["position_ids"] = torch.arange(chunk.start, chunk.end, device=device)[None]
        with reusing_features(self._model, images):
            output = self._model(input_ids=torch.tensor([chunk.token_ids], device=device), **inputs)
        self._caches[chunk.slot] = output[self._cache_argument]
        return output.logits[0]
