"""Clone the experts with LoRA, through trl, with the loss on replies alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from spa_rl.chat import Renderer
from spa_rl.console import track
from spa_rl.episode import Episode, read_episodes
from spa_rl.errors import UserError
from spa_rl.run import Run, Summary
from spa_rl.training.experts import build_prompt, tokenise_fitting
from spa_rl.training.log import log_figures
from spa_rl.training.models import DEVICE, USE_BF16, load_model, lora_config

IGNORED = -100


class ReplyOnlyTrainer(SFTTrainer):
    """trl's loss, with logits only where some row has a label: about a tenth of a real episode."""

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        next_labels = inputs["labels"][:, 1:]
        positions = (next_labels != IGNORED).any(0).nonzero()[:, 0]
        # Rows are padded on the right, where causal attention never looks, so no mask is needed.
        logits = model(input_ids=inputs["input_ids"], logits_to_keep=positions, use_cache=False).logits
        total = cross_entropy(logits.flatten(0, 1).float(), next_labels[:, positions].flatten(), reduction="sum")
        # The count covers every rank's whole batch, and ranks average their gradients.
        return total * self.accelerator.num_processes / num_items_in_batch


def train_sft(run: Run, out: Path) -> Summary:
    settings = run.recipe.sft
    renderer = Renderer(AutoTokenizer.from_pretrained(run.base_model, trust_remote_code=False), build_prompt(run))
    experts = read_episodes(run.folder / "experts")
    fitting = tokenise_fitting(experts, renderer, run.recipe.model.max_context)
    episodes = run.rng("sft").sample(fitting, len(fitting))[: settings.max_episodes]

    set_seed(run.seed("sft"))
    trainer = ReplyOnlyTrainer(
        model=load_model(run.base_model),
        args=_trainer_config(run, out),
        train_dataset=Dataset.from_list([training_row(episode) for episode in episodes]),
        processing_class=renderer.tokenizer,
        peft_config=lora_config(settings.lora, lora_dropout=settings.lora_dropout, task_type="CAUSAL_LM"),
        callbacks=[_Report(out)],
    )
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    if not all(parameter.isfinite().all() for parameter in trainer.model.parameters() if parameter.requires_grad):
        raise UserError(f"SFT diverged: its weights are not finite. See {out / 'log.jsonl'}; lower sft.learning_rate.")
    trainer.model.save_pretrained(out)
    renderer.save(out)
    return {
        "episodes": len(episodes),
        "left_out_too_long": len(experts) - len(fitting),
        "left_out_by_max_episodes": len(fitting) - len(episodes),
        "tokens": sum(episode.n_tokens for episode in episodes),
        "reply_tokens": sum(episode.n_reply_tokens for episode in episodes),
        "mean_loss": loss,
    }


def training_row(episode: Episode) -> dict[str, list[int]]:
    if not episode.n_reply_tokens:
        raise UserError(f"The expert record for task {episode.task} has no token to train on. Remove it.")
    labels = [label for turn in episode.turns for label in [IGNORED] * len(turn.context_ids) + turn.reply_ids]
    return {"input_ids": episode.token_ids, "labels": labels}


def _trainer_config(run: Run, out: Path) -> SFTConfig:
    settings = run.recipe.sft
    return SFTConfig(
        output_dir=str(out),
        seed=run.seed("sft"),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.micro_batch_size,
        gradient_accumulation_steps=settings.batch_size // settings.micro_batch_size,
        learning_rate=settings.learning_rate,
        lr_scheduler_type=settings.schedule,
        warmup_steps=settings.warmup_share,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        activation_checkpointing=run.recipe.model.gradient_checkpointing,
        use_cpu=DEVICE.type == "cpu",
        bf16=USE_BF16,
        # Rows are tokenised and known to fit. trl would otherwise cut them at 1,024 tokens.
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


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
