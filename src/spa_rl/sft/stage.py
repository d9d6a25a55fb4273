"""Clone the experts with LoRA, through trl, with the loss on replies alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig, SFTTrainer

from spa_rl import world
from spa_rl.chat import Renderer
from spa_rl.console import track
from spa_rl.episode import Episode, read_episodes
from spa_rl.errors import UserError
from spa_rl.run import Run, Summary
from spa_rl.sft.loss import IGNORED, summed_reply_loss
from spa_rl.training import ranks, sharding
from spa_rl.training.experts import build_prompt, tokenise_fitting
from spa_rl.training.hubs import fetch_model
from spa_rl.training.log import log_figures
from spa_rl.training.models import compute_dtype, load_model, lora_config, save_adapter

_FILLER = {"input_ids": [0, 0], "labels": [IGNORED, IGNORED]}


class ReplyOnlyTrainer(SFTTrainer):
    """Its training set ends with `_FILLER`."""

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        total = summed_reply_loss(model, inputs["input_ids"], inputs["labels"])
        # The count covers every rank's whole batch, and ranks average their gradients.
        return total * self.accelerator.num_processes / num_items_in_batch

    def _get_train_sampler(self, train_dataset: Any = None) -> "_EvenOrder":
        rows_at_once = self.args.per_device_train_batch_size * world.SIZE if world.SIZE > 1 else 1
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return _EvenOrder(len(self.train_dataset) - 1, rows_at_once, seed)


class _EvenOrder(torch.utils.data.Sampler[int]):
    """A shuffle, then fillers until every rank has as many rows. accelerate would repeat episodes instead."""

    def __init__(self, n_episodes: int, rows_at_once: int, seed: int) -> None:
        self._n_episodes, self._seed, self._epoch = n_episodes, seed, 0
        self._fillers = [n_episodes] * (-n_episodes % rows_at_once)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._n_episodes + len(self._fillers)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        return iter(torch.randperm(self._n_episodes, generator=generator).tolist() + self._fillers)


def train_sft(run: Run, out: Path) -> Summary:
    return fit_sft(run, out, read_episodes(run.path("experts")))


def fit_sft(run: Run, out: Path, experts: list[Episode], **trainer_options: Any) -> Summary:
    """`trainer_options` are arguments of trl's `SFTConfig`, and override the recipe's."""
    ranks.on_main(lambda: fetch_model(run.base_model))  # One download, and one progress bar.
    settings, base = run.recipe.sft, fetch_model(run.base_model)
    renderer = Renderer(AutoTokenizer.from_pretrained(base, trust_remote_code=False), build_prompt(run))
    fitting = tokenise_fitting(experts, renderer, run.recipe.model.max_context)
    episodes = run.rng("sft").sample(fitting, len(fitting))[: settings.max_episodes]

    options = _trainer_options(run, out) | trainer_options
    if options["deepspeed"]:
        sharding.start_deepspeed()
    set_seed(run.seed("sft"))
    trainer = ReplyOnlyTrainer(
        model=load_model(base, compute_dtype(run.recipe.model)),
        args=_on_one_device(SFTConfig(**options)),
        train_dataset=Dataset.from_list([*map(training_row, episodes), _FILLER]),
        processing_class=renderer.tokenizer,
        peft_config=lora_config(settings.lora, lora_dropout=settings.lora_dropout, task_type="CAUSAL_LM"),
        callbacks=[_Report(out)],
    )
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    unset_hf_deepspeed_config()  # Or ZeRO-3 would split every model that this process loads later.
    save_adapter(trainer.model, out)
    ranks.on_main(lambda: renderer.save(out))
    return {
        "episodes": len(episodes),
        "left_out_too_long": len(experts) - len(fitting),
        "left_out_by_max_episodes": len(fitting) - len(episodes),
        "tokens": sum(episode.n_tokens for episode in episodes),
        "reply_tokens": sum(episode.n_reply_tokens for episode in episodes),
        "mean_loss": loss,
        **sharding.describe(trainer.model_wrapped),
    }


def training_row(episode: Episode) -> dict[str, list[int]]:
    if not episode.n_reply_tokens:
        raise UserError(f"The expert record for task {episode.task} has no token to train on. Remove it.")
    labels = [label for turn in episode.turns for label in [IGNORED] * len(turn.context_ids) + turn.reply_ids]
    return {"input_ids": episode.token_ids, "labels": labels}


def _on_one_device(arguments: SFTConfig) -> SFTConfig:
    """A lone process would spread over every GPU that it sees, and multiply the batch."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _trainer_options(run: Run, out: Path) -> dict[str, Any]:
    settings, dtype = run.recipe.sft, compute_dtype(run.recipe.model)
    return {
        "output_dir": str(out),
        "seed": run.seed("sft"),
        "num_train_epochs": settings.epochs,
        "per_device_train_batch_size": settings.micro_batch_size,
        "gradient_accumulation_steps": settings.batch_size // (settings.micro_batch_size * world.SIZE),
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": settings.schedule,
        "warmup_steps": settings.warmup_steps or settings.warmup_share,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": settings.max_grad_norm,
        "activation_checkpointing": run.recipe.model.gradient_checkpointing,
        "deepspeed": sharding.deepspeed_config(settings, dtype) if settings.zero_stage else None,
        "ddp_find_unused_parameters": False,
        "use_cpu": ranks.DEVICE.type == "cpu",
        "bf16": dtype == torch.bfloat16,
        # Rows are tokenised and known to fit. trl would otherwise cut them at 1,024 tokens.
        "max_length": None,
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class _Report(TrainerCallback):
    """Gives trl's loop the progress bar and the log that our own trainers have."""

    def __init__(self, out: Path) -> None:
        self._out = out

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steps: Iterator[int] = track(range(state.max_steps), "SFT")
        next(self._steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        next(self._steps, None)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            log_figures(self._out, step=state.global_step, **logs)
