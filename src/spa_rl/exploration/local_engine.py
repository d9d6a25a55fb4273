"""Batched sampling in this process. Each episode's cache is kept from one turn to the next."""

import random
from collections.abc import Hashable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.exploration.engine import Request, Sample
from spa_rl.exploration.kv_cache import Chunk, SlotCache, slot_attention
from spa_rl.training.batches import apply_head


class LocalEngine:
    """Caches live no longer than their episodes, so the weights may change between episodes."""

    def __init__(self, model: PreTrainedModel, n_slots: int) -> None:
        self._model = model
        self.capacity = n_slots
        self._cache = SlotCache(n_slots)
        # For each live episode, its slot and how many of its tokens the slot holds.
        self._held: dict[Hashable, tuple[int, int]] = {}
        self._submitted: list[Request] = []

    def submit(self, request: Request) -> None:
        self._submitted.append(request)

    def collect(self) -> dict[Hashable, Sample]:
        requests, self._submitted = self._submitted, []
        samples = [Sample([], []) for _ in requests]
        # A stream for each request, so that a reply does not depend on what shares its batch.
        streams = [random.Random(request.seed) for request in requests]
        pending = {row: self._unseen_part(request) for row, request in enumerate(requests)}
        with slot_attention(self._model):
            while pending:
                hidden = self._cache.append(self._model, list(pending.values()))
                tokens, logprobs = _draw(
                    apply_head(self._model.get_output_embeddings(), hidden),
                    [requests[row].temperature for row in pending],
                    [streams[row].random() for row in pending],
                )
                for (row, chunk), token, logprob in zip(list(pending.items()), tokens, logprobs, strict=True):
                    request, sample = requests[row], samples[row]
                    sample.token_ids.append(token)
                    sample.logprobs.append(logprob)
                    self._held[request.key] = chunk.slot, chunk.end
                    if token in request.stop_ids or len(sample.token_ids) == request.max_tokens:
                        del pending[row]
                    else:
                        pending[row] = Chunk(chunk.slot, chunk.end, [token])
        return {request.key: sample for request, sample in zip(requests, samples, strict=True)}

    def release(self, key: Hashable) -> None:
        self._held.pop(key, None)
        if not self._held:
            self._cache = SlotCache(self.capacity)  # A trainer needs the memory back.

    def _unseen_part(self, request: Request) -> Chunk:
        if request.key not in self._held:
            free = set(range(self.capacity)) - {slot for slot, _ in self._held.values()}
            self._held[request.key] = min(free), 0
        slot, n_cached = self._held[request.key]
        return Chunk(slot, n_cached, request.prompt_ids[n_cached:])


def _draw(logits: Tensor, temperatures: list[float], uniforms: list[float]) -> tuple[list[int], list[float]]:
    temperature = logits.new_tensor(temperatures)[:, None]
    greedy = temperature == 0
    logprobs = (logits / temperature.masked_fill(greedy, 1.0)).log_softmax(-1)
    cumulative = logprobs.double().exp().cumsum(-1)
    drawn = torch.searchsorted(cumulative, cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:])
    tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), drawn)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
