"""A model's parameters, whether or not DeepSpeed has split them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module


def trainable(module: Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def is_split(parameter: torch.nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


@contextmanager
def whole_weights(parameters: Iterable[torch.nn.Parameter]) -> Iterator[None]:
    """Gather the parameters, which under ZeRO-3 are empty outside this block. Every rank must enter the block."""
    split = [parameter for parameter in parameters if is_split(parameter)]
    if not split:
        yield
        return
    from deepspeed import zero

    with zero.GatheredParameters(split):
        yield
