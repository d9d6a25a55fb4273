"""Clone the experts with LoRA, through trl, with the loss on replies alone."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig

from spa_rl.config.recipe import Recipe
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode
from spa_rl.data.renderer import Renderer
from spa_rl.data.tokenizing import tokenize_fitting
from spa_rl.models.loading import (
    CHECKPOINTING,
    compute_dtype,
    load_language_model,
    lora_config,
    save_adapter,
    stop_backward_below,
)
from spa_rl.models.vision import load_vision
from spa_rl.optim import sharding
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.runtime import ranks
from spa_rl.runtime.console import track
from spa_rl.runtime.log import Metrics, log_metrics
from spa_rl.trainers.sft.packed import PackedTrainer


def train_sft(
    recipe: Recipe, base: Path, prompt: Prompt, experts: list[Episode], out: Path, trainer_options: Mapping[str, Any]
) -> Metrics:
    """`trainer_options` are arguments of trl's `SFTConfig`, and override the recipe's."""
    settings = recipe.sft
    renderer = Renderer.load(base, prompt, load_vision(base, recipe.model))
    fitting = tokenize_fitting(
        experts, renderer, recipe.model.max_context, recipe.skip_bad_records, recipe.rollout.history_turns
    )
    episodes = recipe.rng("sft").sample(fitting, len(fitting))[: settings.max_episodes]

    options = {**_trainer_options(recipe, out), **trainer_options}
    if options["deepspeed"]:
        sharding.start_deepspeed()
    set_seed(recipe.seed_for("sft"))
    with sharding.loading_in_shards(settings, recipe.model):
        model = load_language_model(base, recipe.model)
    stop_backward_below(model, settings.lora)
    trainer = PackedTrainer(
        episodes,
        settings.batch_size,
        settings.micro_batch_tokens,
        model=model,
        args=_on_one_device(SFTConfig(**options)),
        processing_class=renderer.tokenizer,
        peft_config=lora_config(model, settings.lora, lora_dropout=settings.lora_dropout, task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    with Checkpoints(out, settings.checkpoint_minutes) as checkpoints:
        trainer.add_callback(_Report(out, lambda step: checkpoints.after(step, trainer.save_state_in)))
        trainer.train(checkpoints.latest and str(next(checkpoints.latest.glob("checkpoint-*"))))
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    unset_hf_deepspeed_config()  # Or ZeRO-3 would split every model that this process loads later.
    save_adapter(trainer.model, out)
    ranks.run_on_rank_zero(lambda: renderer.save(out))
    return {
        "episodes": len(episodes),
        "left_out_too_long": len(experts) - len(fitting),
        "left_out_by_max_episodes": len(fitting) - len(episodes),
        "tokens": sum(episode.n_tokens for episode in episodes),
        "reply_tokens": sum(len(span) for episode in episodes for span in episode.trained_spans),
        "mean_loss": fmean(losses) if losses else None,
        **sharding.describe(trainer.model_wrapped),
    }


def _on_one_device(arguments: SFTConfig) -> SFTConfig:
    """Keep the trainer on one device.

    A lone process would spread over every GPU that it sees, and multiply the batch.
    """
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _trainer_options(recipe: Recipe, out: Path) -> dict[str, Any]:
    settings = recipe.sft
    dtype = compute_dtype(recipe.model)
    return {
        "output_dir": str(out),
        "seed": recipe.seed_for("sft"),
        "num_train_epochs": settings.epochs,
        "per_device_train_batch_size": 1,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": settings.schedule,
        "warmup_steps": settings.warmup_steps or settings.warmup_share,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": settings.max_grad_norm,
        CHECKPOINTING: recipe.model.gradient_checkpointing,
        "deepspeed": sharding.deepspeed_config(settings, dtype) if settings.zero_stage else None,
        "ddp_find_unused_parameters": False,
        "use_cpu": ranks.DEVICE.type == "cpu",
        "bf16": dtype == torch.bfloat16,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class _Report(TrainerCallback):
    """Gives trl's loop the progress bar, the log and the checkpoints that our own trainers have."""

    def __init__(self, out: Path, after_step: Callable[[int], None]) -> None:
        self._out = out
        self._after_step = after_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step = state.global_step
        self._steps: Iterator[int] = track(range(state.global_step, state.max_steps), "SFT")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Not at the end of the step before, which trl has yet to log.
        if state.global_step > self._first_step:
            self._after_step(state.global_step)
        next(self._steps, None)

    on_train_end = on_step_begin

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            log_metrics(self._out, step=state.global_step, **logs)
