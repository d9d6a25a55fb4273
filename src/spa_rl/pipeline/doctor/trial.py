"""A rank's program for `doctor --measure`: a trainer's updates, with its sharding, on random weights and tokens."""

import copy
import random
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification, PreTrainedModel

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode, Turn
from spa_rl.models.batches import micro_batches
from spa_rl.models.estimator import squared_error
from spa_rl.models.family import choose_path
from spa_rl.models.forward import fast_path_error, reply_outputs
from spa_rl.models.loading import add_lora, compute_dtype, prepare_for_training
from spa_rl.models.shape import Shape
from spa_rl.optim.optimizer import Optimizer
from spa_rl.pipeline.doctor.needs import lora_of
from spa_rl.pipeline.doctor.probe import be_a_rank, seconds_of
from spa_rl.runtime import ranks, world
from spa_rl.runtime.errors import UserError, run_command
from spa_rl.runtime.ranks import DEVICE

JOB_FILE = "job.json"
_TIMED_UPDATES = 2
_TOKENS_TO_COMPARE = 512
# Far above rounding, and below what a token that attends to the wrong others gives.
_MOST_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.2}


class Job(BaseModel):
    recipe: Recipe
    stage: str
    # The model's, as in its config.json.
    config: dict[str, Any]
    # Of a usual episode.
    tokens: int
    replies: int


class Outcome(BaseModel):
    # Of an update, and of its mean episode.
    seconds: float
    tokens: float
    # A device's, in a second of forward passes.
    operations: float
    # The most bytes in tensors on any GPU, or None on a CPU.
    peak: int | None


def try_trainer(job: Job) -> Outcome:
    recipe = job.recipe
    settings = getattr(recipe, job.stage)
    model = _random_model(job)
    optimizer = Optimizer(model, settings, total_steps=1 + _TIMED_UPDATES)
    episode = partial(_random_episode, job, random.Random(0), model.config.vocab_size)

    def loss(episodes: Sequence[Episode]) -> dict[str, Tensor]:
        if job.stage == "prm":
            return {"loss": squared_error(model, episodes)}
        return {"loss": -reply_outputs(model, episodes).logprobs.mean()}

    def passes(lengths: Sequence[int]) -> list[list[Episode]]:
        return micro_batches(model, [episode(length) for length in lengths], settings.micro_batch_tokens)

    # The first makes the optimizer's state, and the second meets it with the longest pass that the recipe allows.
    optimizer.step(passes([job.tokens] * world.SIZE), loss)
    longest = recipe.model.max_context
    fullest = [episode(longest) for _ in range(max(settings.micro_batch_tokens // longest, 1))]
    optimizer.step([fullest] * world.SIZE, loss)

    # No length comes twice, as in a run.
    spread = min(job.tokens // 2, longest - job.tokens)
    draw = partial(random.Random(0).randint, job.tokens - spread, job.tokens + spread)
    batches = [[draw() for _ in range(settings.batch_size)] for _ in range(_TIMED_UPDATES)]
    seconds = sum(seconds_of(partial(optimizer.step, passes(lengths), loss)) for lengths in batches)
    if optimizer.skipped_steps:
        raise UserError("A gradient was not finite, even on random tokens. Try model.precision=fp32, or another GPU.")

    own = [episode(job.tokens) for _ in range(max(settings.micro_batch_tokens // job.tokens, 1))]
    reading = seconds_of(lambda: optimizer.read(lambda part: loss(part)["loss"].item(), [own] * world.SIZE))
    logits = job.replies * (job.stage != "prm")
    operations = len(own) * Shape.of(model.config, 0).operations(job.tokens, logits, job.tokens / 2)
    return Outcome(
        seconds=seconds / _TIMED_UPDATES,
        tokens=sum(map(sum, batches)) / (_TIMED_UPDATES * settings.batch_size),
        operations=operations / reading,
        peak=max(ranks.gather(torch.cuda.max_memory_allocated())) if DEVICE.type == "cuda" else None,
    )


def _random_model(job: Job) -> PreTrainedModel:
    recipe = job.recipe
    lora = lora_of(recipe, job.stage)
    config = AutoConfig.for_model(**copy.deepcopy(job.config))
    config.num_labels = 1
    exact = not lora and not getattr(recipe, job.stage).zero_stage
    kind: Any = AutoModelForTokenClassification if job.stage == "prm" else AutoModelForCausalLM
    torch.manual_seed(0)
    with DEVICE:
        model = kind.from_config(config, dtype=torch.float32 if exact else compute_dtype(recipe.model))
    choose_path(model, recipe.model)
    if job.stage != "prm":
        error = fast_path_error(model.eval(), min(recipe.model.max_context, _TOKENS_TO_COMPARE))
        if not error < _MOST_ERROR[model.dtype]:
            raise UserError(f"Packed log-probabilities are off by {error:.2g} here. Set model.family=plain.")
    prepare_for_training(model, recipe.model)
    if lora:
        dropout = recipe.sft.lora_dropout if job.stage == "sft" else 0.0
        add_lora(model, lora, lora_dropout=dropout)
    if job.stage == "prm":
        model.score.float().requires_grad_(True)
    return model


def _random_episode(job: Job, rng: random.Random, vocabulary: int, length: int) -> Episode:
    token_ids = rng.choices(range(vocabulary), k=length)
    n_context = min(max(length - length * job.replies // job.tokens, 1), length - 1)
    turn = Turn(observation="", reply="", context_ids=token_ids[:n_context], reply_ids=token_ids[n_context:])
    return Episode(task=0, turns=[turn], outcome=1.0)


def _main() -> dict[str, Any]:
    start = time.time() - psutil.Process().create_time()
    job = Job.model_validate_json(Path(sys.argv[1], JOB_FILE).read_bytes())
    return try_trainer(job).model_dump() | {"start": start}


if __name__ == "__main__":
    run_command(lambda: be_a_rank(_main))
