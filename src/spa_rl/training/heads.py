"""From hidden states to log-probabilities and scalars, in fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from transformers import PreTrainedModel

from spa_rl.training.attention import forward_replaced
from spa_rl.training.products import product

# Tokens whose logits exist at once.
LOGITS_CHUNK = 256


def apply_head(head: torch.nn.Module, hidden: Tensor) -> Tensor:
    return head(hidden.to(next(head.parameters()).dtype)).float()


def logprobs_of(model: PreTrainedModel, hidden: Tensor, targets: Tensor, temperatures: Tensor | None = None) -> Tensor:
    head = model.get_output_embeddings()
    with forward_replaced(head, lambda states: token_logprobs(head.weight, states, targets, temperatures)):
        return head(hidden)


def token_logprobs(weight: Tensor, hidden: Tensor, targets: Tensor, temperatures: Tensor | None = None) -> Tensor:
    hidden = hidden.to(weight.dtype)
    temperatures = torch.ones(len(hidden), device=hidden.device) if temperatures is None else temperatures
    if weight.requires_grad:
        return -cross_entropy(linear(hidden, weight).float() / temperatures[:, None], targets, reduction="none")
    return _ThroughFrozenHead.apply(hidden, weight, targets, temperatures[:, None])


class _ThroughFrozenHead(torch.autograd.Function):
    """A token's log-probability depends on one hidden state. Its slope is found at once, so no logit is kept."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperatures: Tensor) -> Tensor:
        logprobs, slopes = [], []
        parts = (tensor.split(LOGITS_CHUNK) for tensor in (hidden, targets[:, None], temperatures))
        for states, chosen, temperature in zip(*parts, strict=True):
            every = product(states, weight).float().div_(temperature).log_softmax(-1)
            logprobs.append(every.gather(1, chosen)[:, 0])
            if context.needs_input_grad[0]:
                excess = every.exp_().scatter_add_(1, chosen, -torch.ones_like(temperature))
                slopes.append(product(excess.to(weight.dtype), weight.T) / -temperature)
        if slopes:
            context.save_for_backward(torch.cat(slopes))
        return torch.cat(logprobs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient[:, None] * context.saved_tensors[0], None, None, None
