"""Continuous batching in this process. No token goes through the model twice, nor a start that episodes share."""

import random
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.exploration.engine import Request, Sample
from spa_rl.exploration.kv_cache import GROWTH_TOKENS, Chunk, Copy, SlotCache
from spa_rl.training.heads import apply_head
from spa_rl.training.lean_layers import make_lean

_EMPTY = -1


@dataclass
class _Reply:
    request: Request
    # A stream for each request, so that a reply does not depend on what shares its batch.
    stream: random.Random
    sample: Sample
    unseen: Chunk


class LocalEngine:
    """Caches live no longer than their episodes, so the weights may change between episodes."""

    def __init__(self, model: PreTrainedModel, n_slots: int) -> None:
        self._model, self.capacity, self._was_training = model, n_slots, model.training
        self._cache = SlotCache(n_slots)
        self._slots: dict[Hashable, int] = {}
        # What each slot holds, or will hold after the next pass.
        self._tokens = np.full((n_slots, 0), _EMPTY, np.int32)
        self._replies: list[_Reply] = []
        self._copies: list[Copy] = []

    def submit(self, request: Request) -> None:
        if not self._slots:
            self._was_training = self._model.training
            make_lean(self._model.eval())
        if request.key not in self._slots:
            self._slots[request.key] = min(set(range(self.capacity)) - set(self._slots.values()))
        slot, prompt = self._slots[request.key], request.prompt_ids
        if (missing := len(prompt) + request.max_tokens - self._tokens.shape[1]) > 0:
            self._tokens = np.pad(self._tokens, ((0, 0), (0, missing + GROWTH_TOKENS)), constant_values=_EMPTY)
        # The last token is always computed, for its logits.
        wanted = np.array([*prompt[:-1], _EMPTY - 1], np.int32)
        held = int((self._tokens[slot, : len(prompt)] != wanted).argmax())
        others = [slot, *np.flatnonzero(self._tokens[:, held] == wanted[held]).tolist()]
        common = (self._tokens[others, : len(prompt)] != wanted).argmax(1)
        source, start = others[common.argmax()], int(common.max())
        if start > held:
            self._copies.append(Copy(source, slot, slice(held, start)))
        self._tokens[slot, held : len(prompt)] = prompt[held:]
        unseen = Chunk(slot, start, prompt[start:])
        self._replies.append(_Reply(request, random.Random(request.seed), Sample([], []), unseen))

    @torch.inference_mode()
    def collect(self) -> dict[Hashable, Sample]:
        finished: dict[Hashable, Sample] = {}
        while self._replies and not finished:
            replies = sorted(self._replies, key=lambda reply: len(reply.unseen.token_ids) > 1)
            hidden = self._cache.append(self._model, [reply.unseen for reply in replies], self._copies)
            self._replies, self._copies = [], []
            tokens, logprobs = _draw(
                apply_head(self._model.get_output_embeddings(), hidden),
                [reply.request.temperature for reply in replies],
                [reply.stream.random() for reply in replies],
            )
            for reply, token, logprob in zip(replies, tokens, logprobs, strict=True):
                request, sample, slot, end = reply.request, reply.sample, reply.unseen.slot, reply.unseen.end
                sample.token_ids.append(token)
                sample.logprobs.append(logprob)
                if token in request.stop_ids or len(sample.token_ids) == request.max_tokens:
                    finished[request.key] = sample
                else:
                    reply.unseen, self._tokens[slot, end] = Chunk(slot, end, [token]), token
                    self._replies.append(reply)
        return finished

    def release(self, key: Hashable) -> None:
        """Not between a `submit` and its `collect`, which may copy from this slot."""
        if key not in self._slots:
            return
        self._tokens[self._slots.pop(key)] = _EMPTY
        if not self._slots:
            # A trainer gets its model and the memory back.
            self._cache = SlotCache(self.capacity)
            self._model.train(self._was_training)


def _draw(logits: Tensor, temperatures: list[float], uniforms: list[float]) -> tuple[list[int], list[float]]:
    temperature = logits.new_tensor(temperatures)[:, None]
    greedy = temperature == 0
    logprobs = (logits / temperature.masked_fill(greedy, 1.0)).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:])
    tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), drawn) if 0 in temperatures else drawn
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
