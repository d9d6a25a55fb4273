"""Dividing episodes into updates, and an update into micro-batches."""

import math
import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from transformers import PreTrainedModel

from spa_rl.data.episode import Episode
from spa_rl.models.family import takes_fast_path
from spa_rl.models.packing import shared_lengths
from spa_rl.runtime import world

Item = TypeVar("Item")


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Split items into chunks. The last chunk may be short. Nothing is dropped."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def micro_batches(model: PreTrainedModel, episodes: Sequence[Episode], budget: int) -> list[list[Episode]]:
    return [[episodes[number] for number in part] for part in plan_passes(model, episodes, budget)]


def plan_passes(
    model: PreTrainedModel, episodes: Sequence[Episode], budget: int, n_ranks: int = world.SIZE
) -> list[list[int]]:
    """The fewest turns of the ranks in which each pass is within `budget` tokens, and those passes evened out.

    An episode over the budget goes alone.
    """
    rows = [episode.token_ids for episode in episodes]
    if takes_fast_path(model):
        order = sorted(range(len(rows)), key=rows.__getitem__)
        filled = partial(_packed_passes, rows, order, shared_lengths([rows[number] for number in order]))
    else:
        filled = partial(_padded_passes, rows)
    n_passes = math.ceil(len(filled(budget)) / n_ranks) * n_ranks
    return filled(bisect_left(range(budget), True, key=lambda limit: len(filled(limit)) <= n_passes))


def _packed_passes(rows: list[list[int]], order: list[int], shared: list[int], limit: int) -> list[list[int]]:
    """Rows that start alike go together, and their common start counts once."""
    passes: list[list[int]] = []
    room = -1
    for number, common in zip(order, shared, strict=True):
        room -= len(rows[number]) - common
        if room < 0:
            passes.append([])
            room = limit - len(rows[number])
        passes[-1].append(number)
    return passes


def _padded_passes(rows: list[list[int]], limit: int) -> list[list[int]]:
    """Rows of about one length go together, and each counts as the longest of them."""
    passes: list[list[int]] = []
    for number in sorted(range(len(rows)), key=lambda number: len(rows[number])):
        if not passes or (len(passes[-1]) + 1) * len(rows[number]) > limit:
            passes.append([])
        passes[-1].append(number)
    return passes


def shuffled_batches(items: Sequence[Item], size: int, epochs: int, rng: random.Random) -> Iterator[Sequence[Item]]:
    for _ in range(epochs):
        yield from chunks(rng.sample(items, len(items)), size)


def count_batches(n_items: int, size: int, epochs: int) -> int:
    return epochs * math.ceil(n_items / size)
