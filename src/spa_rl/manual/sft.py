"""Step 5."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from spa_rl.manual import workspace
from spa_rl.manual.shop import require_shop
from spa_rl.manual.steps import command_on, require_replaceable, run_stage, with_summary_file
from spa_rl.pipeline.launch import lead
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import gather_experts
from spa_rl.runtime.errors import UserError

_KEYS = {
    "model_name_or_path": "model.name",
    "data_path": "sft.data",
    "model_max_length": "model.max_context",
    "gradient_checkpointing": "model.gradient_checkpointing",
    "learning_rate": "sft.learning_rate",
    "weight_decay": "sft.weight_decay",
    "max_grad_norm": "sft.max_grad_norm",
    "warmup_ratio": "sft.warmup_share",
    "lora_r": "sft.lora.rank",
    "lora_alpha": "sft.lora.alpha",
    "lora_dropout": "sft.lora_dropout",
    "lora_target_modules": "sft.lora.modules",
    "seed": "seed",
}
_UNUSED = (
    "flash_attn lazy_preprocess evaluation_strategy eval_strategy eval_data_path cache_dir trust_remote_code lora_bias "
    "lora_weight_path padding_side tf32"
).split()
_CHECKPOINTS = {"save_strategy": "epoch", "save_total_limit": 5, "save_only_model": True}


def train_sft() -> None:
    from transformers.hf_argparser import string_to_bool

    parser = workspace.new_parser("LoRA SFT on expert episodes. Any other flag goes to Hugging Face's trainer.")
    workspace.add_recipe_flags(parser, _KEYS)
    parser.add_argument("--output_dir", type=Path, default=workspace.PLACES["sft"])
    parser.add_argument("--per_device_train_batch_size", type=int)
    parser.add_argument("--gradient_accumulation_steps", type=int)
    parser.add_argument("--bf16", type=string_to_bool, nargs="?", const=True)
    for flag in _UNUSED:
        parser.add_argument(f"--{flag}", nargs="?", const="True", help="no effect")
    flags, others = parser.parse_known_args()
    options = _CHECKPOINTS | _trainer_options(others)

    run = workspace.enter()
    workspace.apply_flags(run, flags, _KEYS)
    changes: dict[str, Any] = workspace.batch_settings(
        run.recipe, "sft", flags.per_device_train_batch_size, flags.gradient_accumulation_steps
    )
    if flags.bf16 is not None:
        changes["model.precision"] = "bf16" if flags.bf16 else "fp32"
    workspace.change(run, changes)
    unused = [f"--{flag}" for flag in _UNUSED if getattr(flags, flag) is not None]
    workspace.note_unused(unused, "docs/manual.md says why.")

    if "deepspeed" in options and not (config := Path(str(options["deepspeed"]))).is_file():
        raise UserError(
            f"There is no file {config.absolute()}. A relative path starts from SPA_WORK, so give an absolute path."
        )
    run.sft_options = options
    lead(lambda: _fine_tune(run, flags.output_dir))


def _fine_tune(run: Run, folder: Path) -> None:
    stage = stage_named(run.recipe, "sft")
    stage.check(run)
    require_shop(run)
    experts, counts = gather_experts(run)
    files = [run.source.expert_file] if run.recipe.reads_expert_file else []
    run.places["sft"] = require_replaceable(folder, "adapter_config.json", "checkpoint-*")
    run_stage(run, stage, command_on(run, *files), with_summary_file(counts), {"experts": experts})


def _trainer_options(words: list[str]) -> dict[str, Any]:
    """The flags of Hugging Face's trainer that were given, each with its own type."""
    from transformers import HfArgumentParser, TrainingArguments

    parser = HfArgumentParser(TrainingArguments, allow_abbrev=False)
    absent = object()
    names = {field.name for field in fields(TrainingArguments)}
    parser.set_defaults(**dict.fromkeys(names, absent))
    return {
        name: value for name, value in vars(parser.parse_args(words)).items() if name in names and value is not absent
    }
