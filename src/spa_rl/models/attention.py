"""Many episodes through a model as one unpadded row. Only attention tells them apart, by the row's `Layout`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from spa_rl.models.family import takes_fast_path

_NAME = "spa_rl"


class Layout(Protocol):
    """A layout says how the tokens of one forward pass are arranged, and which of them attend to which."""

    token_ids: Tensor
    positions: Tensor
    # The tokens whose final states will be read, in order. The last layer skips the others.
    read: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, last: bool) -> Tensor:
        """`[heads, tokens, features]` in, `[tokens, heads, features]` out. The `last` layer has only read queries."""


def model_inputs(model: PreTrainedModel, layout: Layout) -> dict[str, Any]:
    """Arguments for the model or its decoder. Called without them, the model works as it always did."""
    if model.config._attn_implementation != _NAME:
        assert takes_fast_path(model), "a layout would give this model wrong results"
        model.config._attn_implementation = _NAME
    last = model.get_decoder().layers[-1]
    if "forward" not in vars(last.mlp):
        last.mlp.forward = partial(_mlp_where_read, last.mlp, last.self_attn)
    return {
        "input_ids": layout.token_ids[None],
        "position_ids": layout.positions[None],
        # transformers takes a mask of four dimensions as it is, and so builds none.
        "attention_mask": layout.token_ids.new_empty(1, 1, 0, 0, dtype=torch.bool),
        "use_cache": False,
        "layout": layout,
    }


def attend_to(query: Tensor, key: Tensor, value: Tensor, scale: float, positions: Tensor | None = None) -> Tensor:
    """Causal attention within one episode. The queries stand at `positions`, or else one at each key."""
    visible = None if positions is None else torch.arange(key.shape[1], device=key.device) <= positions[:, None]
    if key.is_cpu and query.requires_grad:
        # The CPU's backward kernel gives each key head to one thread. With a view for every query head, none is idle.
        query = query.unflatten(0, (len(key), -1))
        key, value = (states.contiguous()[:, None].expand(*query.shape[:2], -1, -1) for states in (key, value))
    elif visible is not None and key.is_cuda:
        # No fast CUDA kernel takes both a mask and shared key heads.
        query = query[None]
        key, value = (states.repeat_interleave(query.shape[1] // len(states), 0)[None] for states in (key, value))
    else:
        query = query[None]
        key = key[None]
        value = value[None]
    output = scaled_dot_product_attention(
        query, key, value, visible, is_causal=visible is None, scale=scale, enable_gqa=True
    )
    return output.flatten(0, 1).transpose(0, 1)


@contextmanager
def forward_replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's `forward` for a while.

    The module is still called, so its hooks run: ZeRO-3's gather its weights.
    """
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, layout: Layout | None = None, **options: Any
) -> tuple[Tensor, None]:
    # For the MLP that follows. It is set here, so that it is set again when a checkpointed layer is replayed.
    module.only_tokens = None
    if layout is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    n_tokens = query.shape[2]
    last = module.layer_idx == module.config.num_hidden_layers - 1 and len(layout.read) < n_tokens
    module.only_tokens = layout.read if last else None
    queries = query[0].index_select(1, layout.read) if last else query[0]
    output = layout.attend(module.layer_idx, queries, key[0], value[0], options["scaling"], last)
    return (spread(output, layout.read, n_tokens) if last else output)[None], None


def _mlp_where_read(mlp: Any, attention: Any, hidden: Tensor) -> Tensor:
    if (read := getattr(attention, "only_tokens", None)) is None:
        return type(mlp).forward(mlp, hidden)
    return spread(type(mlp).forward(mlp, hidden.index_select(1, read))[0], read, hidden.shape[1])[None]


def spread(rows: Tensor, places: Tensor, length: int) -> Tensor:
    return rows.new_zeros(length, *rows.shape[1:]).index_copy(0, places, rows)


# On Hopper torch prefers cuDNN, which builds a plan for each shape, and no shape of ours comes twice.
torch.backends.cuda.enable_cudnn_sdp(False)
AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
