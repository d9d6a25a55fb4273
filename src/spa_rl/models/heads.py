"""Turning hidden states into log-probabilities and scalars, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from spa_rl.models.attention import forward_replaced
from spa_rl.models.products import product

# Tokens whose logits exist at once.
LOGITS_CHUNK = 256


def apply_head(head: torch.nn.Module, hidden: Tensor) -> Tensor:
    return head(hidden.to(next(head.parameters()).dtype)).float()


@contextmanager
def head_reading(model: PreTrainedModel, places: tuple[list[int], list[int]]) -> Iterator[list[Tensor]]:
    """The model's own pass gives one row of logits, for these rows and positions. Yields the states that it read.

    So whatever a family does to its logits, such as a bias, a scale or a soft cap, is still done.
    """
    read: list[Tensor] = []

    def select(head: Any, inputs: tuple[Tensor]) -> Tensor:
        read.append(inputs[0][places])
        return read[-1][None].to(head.weight.dtype)

    with model.get_output_embeddings().register_forward_pre_hook(select):
        yield read
    assert read, f"{type(model).__name__} computes its logits without calling its head"


def logprobs_of(model: PreTrainedModel, hidden: Tensor, targets: Tensor, temperatures: Tensor | None = None) -> Tensor:
    """Compute log-probabilities on the fast path, where logits are a plain product with the head's weight."""
    head = model.get_output_embeddings()
    with forward_replaced(head, lambda states: token_logprobs(head.weight, states, targets, temperatures)):
        return head(hidden)


def entropies_of(model: PreTrainedModel, hidden: Tensor, temperatures: Tensor) -> Tensor:
    """Compute entropies on the fast path. A chunk's logits are not kept, but computed again in the backward pass."""
    head = model.get_output_embeddings()

    def of_chunk(states: Tensor, temperature: Tensor) -> Tensor:
        return entropy(linear(states.to(head.weight.dtype), head.weight).float() / temperature[:, None])

    def of_all(states: Tensor) -> Tensor:
        chunks = zip(states.split(LOGITS_CHUNK), temperatures.split(LOGITS_CHUNK), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    with forward_replaced(head, of_all):
        return head(hidden)


def entropy(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    return -torch.einsum("tv,tv->t", logprobs.exp(), logprobs)


def token_logprobs(weight: Tensor, hidden: Tensor, targets: Tensor, temperatures: Tensor | None = None) -> Tensor:
    hidden = hidden.to(weight.dtype)
    temperatures = torch.ones(len(hidden), device=hidden.device) if temperatures is None else temperatures
    return _ThroughHead.apply(hidden, weight, targets, temperatures[:, None], torch.is_grad_enabled())


class _ThroughHead(torch.autograd.Function):
    """A token's log-probability depends on one hidden state. Its slope is found at once, so no logit is kept.

    Only a head that trains keeps its probabilities, for its own gradient.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperatures: Tensor, training: bool
    ) -> Tensor:
        logprobs = []
        slopes = []
        excesses = []
        parts = (tensor.split(LOGITS_CHUNK) for tensor in (hidden, targets[:, None], temperatures))
        for states, chosen, temperature in zip(*parts, strict=True):
            every = product(states, weight).float().div_(temperature).log_softmax(-1)
            logprobs.append(every.gather(1, chosen)[:, 0])
            if training and any(context.needs_input_grad):
                excess = every.exp_().scatter_add_(1, chosen, -torch.ones_like(temperature))
                slopes.append(product(excess.to(weight.dtype), weight.T) / -temperature)
                if weight.requires_grad:
                    excesses.append(excess.to(weight.dtype))
        if slopes:
            context.save_for_backward(torch.cat(slopes), hidden / -temperatures if excesses else None, *excesses)
        return torch.cat(logprobs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        slopes, scaled, *excesses = context.saved_tensors
        for_weight = None
        if excesses:
            weighted = (gradient[:, None] * scaled).to(excesses[0].dtype).split(LOGITS_CHUNK)
            for_weight = scaled.new_zeros(excesses[0].shape[1], scaled.shape[1], dtype=excesses[0].dtype)
            for states, excess in zip(weighted, excesses, strict=True):
                for_weight.addmm_(excess.T, states)
        return gradient[:, None] * slopes, for_weight, None, None, None
