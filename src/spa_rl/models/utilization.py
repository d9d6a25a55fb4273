"""The share of the GPUs' nominal peak that training reaches."""

from collections.abc import Sequence
from functools import cache

import torch
from transformers import PreTrainedModel

from spa_rl.data.episode import Episode, rows_of
from spa_rl.models.family import takes_fast_path
from spa_rl.models.packing import shared_lengths
from spa_rl.models.shape import Shape
from spa_rl.runtime import world
from spa_rl.runtime.gpu_specs import peak_of
from spa_rl.runtime.ranks import DEVICE


@cache
def device_peak() -> float | None:
    peak = peak_of(torch.cuda.get_device_name(DEVICE)) if DEVICE.type == "cuda" else None
    return peak.operations if peak else None


def utilization(model: PreTrainedModel, episodes: Sequence[Episode], seconds: float) -> dict[str, float]:
    """Return the GPUs' utilization in one forward and backward pass. The result is empty for an unknown card or model.

    What checkpointing computes again does not count, and a start that packed episodes share counts once.
    """
    if not (episodes and (peak := device_peak()) and Shape.describes(model.config)):
        return {}
    shape = Shape.of(model.config, model.dtype.itemsize)
    backward = "trained" if model.get_input_embeddings().weight.requires_grad else "frozen"
    rows = sorted(row.token_ids for row in rows_of(episodes))
    shared = shared_lengths(rows) if takes_fast_path(model) else [0] * len(rows)
    operations = shape.operations(0, sum(episode.n_reply_tokens for episode in episodes), 0, backward)
    for row, start in zip(rows, shared, strict=True):
        operations += shape.operations(len(row) - start, 0, (len(row) + start) / 2, backward)
    return {"gpu_utilization": round(operations / (seconds * peak * world.SIZE), 4)}
