"""Continuous batching in this process. An episode keeps its cache between turns, so no token is computed twice."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.data.images import Image
from spa_rl.models.family import takes_fast_path
from spa_rl.rollout.engine import Completion, Request
from spa_rl.rollout.engines.local.kv_cache import Chunk, SlotCache
from spa_rl.rollout.engines.local.plain_cache import PlainCache


class _Cache(Protocol):
    """A cache keeps the model's state for each episode in a numbered slot, so that a new turn computes only its new
    tokens.
    """

    def begin(self, slot: int, prompt: list[int], max_tokens: int, images: Sequence[Image] = ()) -> Chunk:
        """The part of the prompt that the model has yet to see."""

    def follow(self, last: Chunk, token: int) -> Chunk: ...

    def forget(self, slot: int) -> None: ...

    def next_logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Shows the model the chunks. Returns the logits after each, in fp32."""


@dataclass
class _Reply:
    request: Request
    # A stream for each request, so that a reply does not depend on what shares its batch.
    stream: random.Random
    sample: Completion
    unseen: Chunk


class LocalEngine:
    """A cache lives no longer than its key, so the weights may change once all keys are released."""

    sees_images = True

    def __init__(self, model: PreTrainedModel, n_slots: int) -> None:
        self._model = model
        self.capacity = n_slots
        self._in_training: list[torch.nn.Module] = []
        self._cache = self._empty_cache()
        self._slots: dict[Hashable, int] = {}
        self._replies: list[_Reply] = []

    def _empty_cache(self) -> _Cache:
        return SlotCache(self._model, self.capacity) if takes_fast_path(self._model) else PlainCache(self._model)

    def submit(self, request: Request) -> None:
        if not self._slots:
            self._in_training = [module for module in self._model.modules() if module.training]
            self._model.eval()
        if request.key not in self._slots:
            self._slots[request.key] = min(set(range(self.capacity)) - set(self._slots.values()))
        unseen = self._cache.begin(self._slots[request.key], request.prompt_ids, request.max_tokens, request.images)
        self._replies.append(_Reply(request, random.Random(request.seed), Completion([], []), unseen))

    @torch.inference_mode()
    def collect(self) -> dict[Hashable, Completion]:
        finished: dict[Hashable, Completion] = {}
        while self._replies and not finished:
            replies = sorted(self._replies, key=lambda reply: len(reply.unseen.token_ids) > 1)
            self._replies = []
            tokens, logprobs = _draw(
                self._cache.next_logits([reply.unseen for reply in replies]),
                [reply.request for reply in replies],
                [reply.stream.random() for reply in replies],
            )
            for reply, token, logprob in zip(replies, tokens, logprobs, strict=True):
                request = reply.request
                sample = reply.sample
                sample.token_ids.append(token)
                sample.logprobs.append(logprob)
                if token in request.stop_ids or len(sample.token_ids) == request.max_tokens:
                    finished[request.key] = sample
                else:
                    reply.unseen = self._cache.follow(reply.unseen, token)
                    self._replies.append(reply)
        return finished

    def release(self, key: Hashable) -> None:
        """Not between a `submit` and its `collect`, which may copy from this slot."""
        if key not in self._slots:
            return
        self._cache.forget(self._slots.pop(key))
        if not self._slots:
            # A trainer gets its model and the memory back.
            self._cache = self._empty_cache()
            for module in self._in_training:
                module.training = True


def _draw(logits: Tensor, requests: list[Request], uniforms: list[float]) -> tuple[list[int], list[float]]:
    temperatures = [request.temperature for request in requests]
    temperature = logits.new_tensor(temperatures)[:, None]
    greedy = temperature == 0
    logprobs = (logits / temperature.masked_fill(greedy, 1.0)).log_softmax(-1)
    cumulative = _within_top_p_and_k(logprobs.exp(), requests).cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:])
    tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), drawn) if 0 in temperatures else drawn
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _within_top_p_and_k(probabilities: Tensor, requests: list[Request]) -> Tensor:
    """Top-k and then top-p, in the order of transformers and vLLM. The other tokens get 0."""
    if all(request.top_p == 1 and not request.top_k for request in requests):
        return probabilities
    ordered, tokens = probabilities.sort(descending=True)
    top_k = tokens.new_tensor([request.top_k or tokens.shape[1] for request in requests])[:, None]
    ordered.masked_fill_(torch.arange(tokens.shape[1], device=tokens.device) >= top_k, 0)
    top_p = ordered.new_tensor([request.top_p for request in requests])[:, None]
    cumulative = ordered.cumsum(-1)
    ordered.masked_fill_(cumulative - ordered >= top_p * cumulative[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, ordered)
