"""A forward pass over several episodes, which are packed on the fast path and padded otherwise."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from spa_rl.data.episode import Episode, rows_of
from spa_rl.models.family import takes_fast_path
from spa_rl.models.heads import entropies_of, entropy, head_reading, logprobs_of
from spa_rl.models.image_features import reusing_features
from spa_rl.models.packing import Pack, before_tokens
from spa_rl.models.vision import blank_image, vision_of
from spa_rl.runtime import world
from spa_rl.runtime.ranks import DEVICE


def hidden_states(model: PreTrainedModel, rows: Sequence[list[int]], wanted: Sequence[Sequence[int]]) -> Tensor:
    """The final states at the `wanted` positions, row by row."""
    if takes_fast_path(model):
        return Pack(rows, wanted).hidden_states(model)
    return model.base_model(**_padded(rows)).last_hidden_state[_places(wanted)]


class ReplyOutputs(NamedTuple):
    """The model's outputs for every reply token, at its episode's temperature."""

    logprobs: Tensor
    # The states that predict them.
    hidden: Tensor
    # Given some tokens' numbers, the entropies of their distributions.
    entropies: Callable[[list[int]], Tensor]


def reply_outputs(model: PreTrainedModel, episodes: Sequence[Episode]) -> ReplyOutputs:
    episodes = rows_of(episodes)
    rows = [episode.token_ids for episode in episodes]
    wanted, targets = before_tokens(rows, [episode.reply_spans for episode in episodes])
    temperatures = torch.tensor(
        [episode.temperature or 1.0 for episode in episodes for _ in range(episode.n_reply_tokens)], device=DEVICE
    )
    if takes_fast_path(model):
        hidden = Pack(rows, wanted).hidden_states(model)
        logprobs = logprobs_of(model, hidden, targets, temperatures)
        return ReplyOutputs(logprobs, hidden, lambda at: entropies_of(model, hidden[at], temperatures[at]))
    with head_reading(model, _places(wanted)) as read, _inputs(model, episodes) as inputs:
        logits = model(**inputs).logits[0].float() / temperatures[:, None]
    return ReplyOutputs(-cross_entropy(logits, targets, reduction="none"), read[0], lambda at: entropy(logits[at]))


def trained_logprobs(wrapped: Any, model: PreTrainedModel, episodes: Sequence[Episode]) -> Tensor:
    """Return the trained tokens' log-probabilities through a wrapper of `model`, such as DDP, which needs its own
    `forward` to be called.
    """
    episodes = rows_of(episodes)
    if takes_fast_path(model):
        pack, targets = Pack.predicting_replies(episodes)
        return pack.logprobs(wrapped, model, targets)
    rows = [episode.token_ids for episode in episodes]
    wanted, targets = before_tokens(rows, [episode.trained_spans for episode in episodes])
    with head_reading(model, _places(wanted)), _inputs(model, episodes) as inputs:
        return -cross_entropy(wrapped(**inputs).logits[0].float(), targets, reduction="none")


@torch.no_grad()
def fast_path_error(model: PreTrainedModel, length: int) -> float:
    """The mean gap between its log-probabilities and transformers' own, on two random rows that start alike."""
    vocabulary = range(model.get_input_embeddings().num_embeddings)
    first = random.Random(0).choices(vocabulary, k=length)
    rows = [first, first[: length // 2] + first[: length // 4]]
    wanted, targets = before_tokens(rows, [[range(len(row) - length // 8, len(row))] for row in rows])
    with head_reading(model, _places(wanted)):
        plain = -cross_entropy(model(**_padded(rows)).logits[0].float(), targets, reduction="none")
    return (logprobs_of(model, Pack(rows, wanted).hidden_states(model), targets) - plain).abs().mean().item()


@contextmanager
def _inputs(model: PreTrainedModel, episodes: Sequence[Episode]) -> Iterator[dict[str, Any]]:
    if not (vision := vision_of(model)):
        yield _padded([episode.token_ids for episode in episodes])
        return
    rows = [vision.input_ids(episode) for episode in episodes]
    images = [image for episode in episodes for image in episode.images_shown]
    if not images and world.SIZE > 1:
        # Ranks that share the tower's weights or gradients must all run it. No token looks ahead to this one.
        images = [blank_image()]
        rows[-1] = rows[-1] + vision.token_ids(images[0])
    inputs = _padded(rows)
    positions = vision.positions(model, inputs["input_ids"], images)
    # Without a mask, transformers would take a jump in the positions for the start of another packed row.
    inputs |= {"position_ids": positions, "attention_mask": torch.ones_like(inputs["input_ids"])}
    with reusing_features(model, images):
        yield inputs | vision.pixels(images, DEVICE)


def _padded(rows: Sequence[list[int]]) -> dict[str, Any]:
    """No token sees the padding that follows it, so there is no mask."""
    token_ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return {"input_ids": token_ids.to(DEVICE), "use_cache": False}


def _places(wanted: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """An index of rows and positions."""
    return [row for row, own in enumerate(wanted) for _ in own], [position for own in wanted for position in own]
