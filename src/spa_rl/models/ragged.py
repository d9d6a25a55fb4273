"""Causal attention over many sequences of unequal lengths, in one call of the FlashAttention that torch ships."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from spa_rl.runtime.ranks import DEVICE


def has_kernel(query: Tensor, key: Tensor) -> bool:
    """Whether the kernel can run, which needs half precision and an Ampere card or newer.

    Both tensors are `[heads, tokens, features]`.
    """
    if not query.is_cuda:
        return False
    queries, keys = (states[None, :, :1].to(_precision(query)) for states in (query, key))
    return can_use_flash_attention(SDPAParams(queries, keys, keys, None, 0.0, False, True))


class Ragged:
    """Sequences that lie end to end. Each one's queries stand at the last of its keys."""

    def __init__(self, n_queries: Sequence[int], n_keys: Sequence[int]) -> None:
        self._starts = [
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=DEVICE) for counts in (n_queries, n_keys)
        ]
        self._longest = max(n_queries), max(n_keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """`[heads, tokens, features]` in, `[tokens, heads, features]` out."""
        states = (one.transpose(0, 1).to(_precision(query)).contiguous() for one in (query, key, value))
        # `varlen_attn` wraps this operator. It is not in torch 2.9, and its arguments differ in each version since.
        return torch.ops.aten._flash_attention_forward(
            *states, *self._starts, *self._longest, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale
        )[0]


def _precision(query: Tensor) -> torch.dtype:
    """Autocast does not know the operator."""
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
