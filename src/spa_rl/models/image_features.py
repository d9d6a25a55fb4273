"""A frozen tower reads an image once for all the rollouts of a group, and for their passes that follow."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spa_rl.data.images import Image
from spa_rl.models.vision import Vision, vision_of
from spa_rl.models.weights import is_split

_KEPT_IMAGES = 32
# A twin that samples beside the trainer shares its features.
_LOCK = threading.Lock()


@contextmanager
def reusing_features(model: PreTrainedModel, images: Sequence[Image]) -> Iterator[None]:
    """Reuse the vision tower's features in a forward pass that is given these images."""
    vision = vision_of(model)
    if not (vision and images and _tower_is_fixed(model)):
        yield
        return
    joined = _joined_outputs([_features(model, vision, image) for image in images])
    model.base_model.get_image_features = lambda *inputs, **options: joined
    try:
        yield
    finally:
        del model.base_model.get_image_features


def _tower_is_fixed(model: PreTrainedModel) -> bool:
    """Whether the tower's features may be reused. Under ZeRO-3, every rank must call the tower equally often."""
    of_text = set(model.get_decoder().parameters())
    tower = (weight for weight in model.base_model.parameters() if weight not in of_text)
    return not any(weight.requires_grad or is_split(weight) for weight in tower)


@torch.no_grad()
def _features(model: PreTrainedModel, vision: Vision, image: Image) -> Any:
    with _LOCK:
        if image not in vision.features:
            output = model.base_model.get_image_features(**vision.pixels([image], model.device), return_dict=True)
            output.last_hidden_state = None  # It is large, and no model reads it.
            vision.features[image] = output
        if len(vision.features) > _KEPT_IMAGES:
            del vision.features[next(iter(vision.features))]
        return vision.features[image]


def _joined_outputs(outputs: Sequence[Any]) -> Any:
    joined = copy.copy(outputs[0])
    joined.pooler_output = _joined([output.pooler_output for output in outputs])
    if getattr(joined, "deepstack_features", None):
        by_layer = zip(*(output.deepstack_features for output in outputs), strict=True)
        joined.deepstack_features = [_joined(layer) for layer in by_layer]
    return joined


def _joined(parts: Sequence[Any]) -> Any:
    """Join the images' features. transformers has one tensor for all images or one for each, by family and version."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [own for part in parts for own in part]
