"""Train the estimator, so that an episode's turn values sum to its final reward."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peft import get_peft_model
from transformers import set_seed

from spa_rl.credit.validation import regression_errors, split_by_task
from spa_rl.data.episode import Episode
from spa_rl.models.batches import count_batches, micro_batches, shuffled_batches
from spa_rl.models.estimator import new_estimator, predictions, train_step
from spa_rl.models.loading import compute_dtype, lora_config, prepare_for_training, save_through_ram
from spa_rl.models.merging import folded
from spa_rl.optim.checkpoints import train_in_steps
from spa_rl.optim.optimizer import Optimizer
from spa_rl.optim.sharding import whole_weights
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.experts import load_renderer
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.runtime import world
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.files import write_json

VALIDATION_TASKS_FILE = "validation_tasks.json"


def train_estimator(run: Run, out: Path) -> Metrics:
    rng = run.rng("prm")
    return fit_estimator(run, out, *split_by_task(explored_episodes(run), run.recipe.prm.validation_share, rng), rng)


def fit_estimator(
    run: Run, out: Path, training: list[Episode], validation: list[Episode], rng: random.Random
) -> Metrics:
    settings = run.recipe.prm
    set_seed(run.seed("prm"))
    # bf16 rounds a small update away. DeepSpeed keeps an fp32 copy for that; without it, the model must be one.
    exact = settings.lora is None and not settings.zero_stage
    model = new_estimator(run.baseline_model, torch.float32 if exact else compute_dtype(run.recipe.model))
    prepare_for_training(model, run.recipe.model)
    # peft puts the adapter into `model` itself, and freezes the rest.
    adapted = settings.lora and get_peft_model(model, lora_config(model, settings.lora))
    model.score.requires_grad_(True)

    steps = count_batches(len(training), settings.batch_size, settings.epochs)
    optimizer = Optimizer(model, settings, steps)
    batches = shuffled_batches(training, settings.batch_size, settings.epochs, rng)
    update = partial(train_step, model, optimizer, settings=settings)
    train_in_steps(optimizer, out, settings.checkpoint_minutes, track(batches, "estimator", steps), update)

    parts = micro_batches(model, validation, settings.micro_batch_tokens)
    predicted = optimizer.read(lambda part: predictions(model, part).tolist(), parts, "validating")
    errors = regression_errors(
        np.concatenate(predicted).tolist(), [episode.outcome or 0.0 for part in parts for episode in part]
    )
    if errors["r2"] is None or errors["r2"] <= 0:
        warn("On held-out tasks the estimator does no better than a constant. Explore more, or train it longer.")

    with whole_weights(model.parameters()):
        if world.IS_MAIN:
            save_through_ram(folded(adapted) if adapted else model, out)
            load_renderer(run, run.baseline_model).save(out)
            write_json(out / VALIDATION_TASKS_FILE, list(dict.fromkeys(episode.task for episode in validation)))
    return {"training_episodes": len(training), "validation_episodes": len(validation), **errors, **optimizer.summary}
