"""Choosing the forward pass for a model."""

from typing import Any, Protocol

from transformers import PretrainedConfig, PreTrainedModel

from spa_rl.config.model import ModelConfig
from spa_rl.models.families.auto import auto, fast_path_obstacle


class ModelFamily(Protocol):
    """A model family says whether the fast path computes a model exactly, given the model's config.

    A class may also have `prepare(model)`, to swap in layers of its own.
    """

    def __call__(self, config: PretrainedConfig) -> bool: ...


def takes_fast_path(model: PreTrainedModel) -> bool:
    chosen = getattr(model.get_decoder(), "takes_fast_path", None)
    return auto(model.config) if chosen is None else chosen


def choose_path(model: PreTrainedModel, settings: ModelConfig) -> None:
    part = settings.part("family")
    family: Any = part.build()
    # On the decoder, which every wrapper and copy of the model keeps.
    model.get_decoder().takes_fast_path = bool(family(model.config))
    if part.can("prepare"):
        family.prepare(model)


def describe_path(config: PretrainedConfig, settings: ModelConfig) -> str:
    part = settings.part("family")
    if part.build()(config):
        return "takes the fast path, which packs episodes with no padding"
    obstacle = fast_path_obstacle(config)
    reason = f"the fast path does not cover {obstacle}" if obstacle else f"{part} says so"
    return f"runs on transformers' own forward pass and cache, since {reason}"
