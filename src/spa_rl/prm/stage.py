"""Train the estimator, so that an episode's turn values sum to its final reward."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from peft import get_peft_model
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from spa_rl.console import track, warn
from spa_rl.episode import Episode, read_episodes
from spa_rl.files import write_json
from spa_rl.prm.estimator import new_estimator, progress
from spa_rl.run import Run, Summary
from spa_rl.training.batches import count_batches, micro_batches, shuffled_batches
from spa_rl.training.log import log_figures
from spa_rl.training.models import lora_config, prepare_for_training
from spa_rl.training.optimiser import Optimiser, trainable

_CLOSE_ENOUGH = 0.1


def train_estimator(run: Run, out: Path) -> Summary:
    settings, rng = run.recipe.prm, run.rng("prm")
    episodes = [episode for episode in read_episodes(run.folder / "explore") if episode.trainable]
    training, validation = split_by_task(episodes, settings.validation_share, rng)

    set_seed(run.seed("prm"))
    model = new_estimator(run.folder / "sft_merged", all_weights_train=settings.lora is None)
    prepare_for_training(model, run.recipe.model)
    # peft puts the adapter into `model` itself, and freezes the rest.
    adapted = settings.lora and get_peft_model(model, lora_config(settings.lora))
    model.score.requires_grad_(True)

    steps = count_batches(len(training), settings.batch_size, settings.epochs)
    optimiser = Optimiser([{"params": trainable(model)}], settings, steps)
    batches = shuffled_batches(training, settings.batch_size, settings.epochs, rng)
    for step, batch in enumerate(track(batches, "estimator", steps), 1):
        log_figures(out, step=step, loss=optimiser.step(_losses(model, batch, settings.micro_batch_size)))

    if adapted:
        model = adapted.merge_and_unload()
    model.save_pretrained(out)
    write_json(out / "validation_tasks.json", list(dict.fromkeys(episode.task for episode in validation)))
    errors = _validate(model, validation, settings.micro_batch_size)
    if errors["r2"] is None or errors["r2"] <= 0:
        warn("On held-out tasks the estimator does no better than a constant. Explore more, or train it longer.")
    return {
        "training_episodes": len(training),
        "validation_episodes": len(validation),
        **errors,
        "skipped_steps": optimiser.skipped_steps,
    }


def split_by_task(episodes: list[Episode], share: float, rng: random.Random) -> tuple[list[Episode], list[Episode]]:
    """Training and validation episodes. All rollouts of a task fall on one side."""
    tasks = list(dict.fromkeys(episode.task for episode in episodes))
    held_out = set(rng.sample(tasks, min(max(round(share * len(tasks)), 1), len(tasks) - 1)))
    return (
        [episode for episode in episodes if episode.task not in held_out],
        [episode for episode in episodes if episode.task in held_out],
    )


def regression_errors(predicted: Sequence[float], actual: Sequence[float]) -> Summary:
    """R² is None when every outcome is the same, and there is no variance to explain."""
    errors = np.subtract(predicted, actual)
    mse = float(np.mean(errors**2))
    return {
        "r2": 1 - mse / float(np.var(actual)) if len(set(actual)) > 1 else None,
        "mse": mse,
        "mae": float(np.mean(np.abs(errors))),
        "accuracy": float(np.mean(np.abs(errors) <= _CLOSE_ENOUGH)),
    }


def _predictions(model: PreTrainedModel, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
    predicted = torch.stack([turns.sum() for turns in progress(model, episodes)])
    return predicted, predicted.new_tensor([episode.outcome for episode in episodes])


def _losses(model: PreTrainedModel, episodes: Sequence[Episode], micro_batch_size: int) -> Iterator[Tensor]:
    for part in micro_batches(episodes, micro_batch_size):
        predicted, actual = _predictions(model, part)
        yield (predicted - actual).square().sum() / len(episodes)


@torch.no_grad()
def _validate(model: PreTrainedModel, episodes: list[Episode], micro_batch_size: int) -> Summary:
    pairs = [_predictions(model, part) for part in track(micro_batches(episodes, micro_batch_size), "validating")]
    predicted, actual = (torch.cat(column).tolist() for column in zip(*pairs, strict=True))
    return regression_errors(predicted, actual)
