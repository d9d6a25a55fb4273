"""Step 13."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from spa_rl.data.episode import Episode
from spa_rl.data.records import EPISODES_FILE
from spa_rl.data.tokenizing import tokenize_fitting
from spa_rl.manual import workspace
from spa_rl.manual.formats import read_dialogues, read_training_file
from spa_rl.manual.ppo_folders import choose_run_folder
from spa_rl.manual.shop import require_shop
from spa_rl.manual.steps import command_on, run_stage, training_episodes, with_summary_file
from spa_rl.models.checks import check_model
from spa_rl.models.hubs import require_model
from spa_rl.pipeline.launch import lead
from spa_rl.pipeline.layout import check_trainer
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.rendering import load_renderer
from spa_rl.pipeline.run import Run
from spa_rl.runtime import world
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, validate
from spa_rl.runtime.log import Metrics

_KEYS = {"epochs": "ppo.stored_epochs", "max_context_len": "model.max_context", "seed": "seed"}
_CONFIG_KEYS = {
    "peft_kwargs.r": "ppo.lora.rank",
    "peft_kwargs.lora_alpha": "ppo.lora.alpha",
    "peft_kwargs.target_modules": "ppo.lora.modules",
    "ppo_kwargs.learning_rate": "ppo.learning_rate",
    "ppo_kwargs.init_kl_coef": "ppo.kl_weight",
    "ppo_kwargs.gamma": "ppo.gamma",
    "ppo_kwargs.lam": "ppo.gae_lambda",
    "ppo_kwargs.cliprange": "ppo.clip",
    "ppo_kwargs.ppo_epochs": "ppo.passes",
    "ppo_kwargs.max_grad_norm": "ppo.max_grad_norm",
    "ppo_kwargs.log_with": "trackers",
}
_BATCH_KEYS = ("ppo_kwargs.batch_size", "ppo_kwargs.mini_batch_size", "ppo_kwargs.gradient_accumulation_steps")
_ROUNDS_BETWEEN_CHECKPOINTS = 100


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    peft_kwargs: dict[str, Any] = {}
    ppo_kwargs: dict[str, Any] = {}
    reward_kwargs: dict[str, Any] = {}


def train_ppo() -> None:
    parser = workspace.new_parser("PPO on step 12's episodes, then on live ones if the recipe has ppo.live_rounds.")
    workspace.add_recipe_flags(parser, _KEYS)
    parser.add_argument("--config_path", type=Path)
    parser.add_argument("--data_file", type=Path, required=True)
    parser.add_argument("--model_path", type=Path, default=workspace.PLACES["sft_merged"])
    parser.add_argument("--model_type", default="qwen3-8b", help="names the run's folder")
    parser.add_argument("--no_wandb", nargs="?", const="True", help="leave wandb out of the trackers")
    unused = ("tokenizer_path", "max_length", "max_response_len", "use_my_ppo_trainer")
    for flag in unused:
        parser.add_argument(f"--{flag}", nargs="?", const="True", help="no effect")
    flags = parser.parse_args()

    run = workspace.enter()
    if flags.config_path:
        _apply_config(run, flags.config_path)
    workspace.apply_flags(run, flags, _KEYS)
    if (flags.no_wandb or "false").lower() != "false":
        workspace.change(run, {"trackers": [name for name in run.recipe.trackers if name != "wandb"]})
    workspace.note_unused([f"--{flag}" for flag in unused if getattr(flags, flag)], "docs/manual.md says why.")
    workspace.change(run, {"ppo.keep_every": run.recipe.ppo.keep_every or _ROUNDS_BETWEEN_CHECKPOINTS})
    lead(lambda: _reinforce(run, flags))


def _reinforce(run: Run, flags: Namespace) -> None:
    check_trainer(run.recipe, "ppo", world.SIZE)
    run.places["sft_merged"] = require_model(flags.model_path)
    check_model(str(flags.model_path), run.recipe)
    settings = run.recipe.ppo
    if settings.live_rounds and run.recipe.rewards.part("credit").says("holds_a_model"):
        require_model(run.path("prm"))
    require_shop(run)
    offline, counts = _read_stored(run, flags.data_file) if settings.stored_epochs else ([], {})
    inputs = {"rewards": offline}
    if settings.live_rounds and settings.task_pool != "all" and not (run.path("explore") / EPISODES_FILE).exists():
        # Step 8 was run by the manual's own code.
        inputs["explore"] = [one.episode for one in read_dialogues(workspace.EXPLORATION, run.recipe.skip_bad_records)]
    fingerprint = command_on(run, flags.model_path, flags.data_file)
    folder = run.places["ppo"] = choose_run_folder(flags.model_type, fingerprint)
    run_stage(run, stage_named(run.recipe, "ppo"), fingerprint, with_summary_file(counts), inputs)
    say(f"The trained adapter is in {folder}")


def _read_stored(run: Run, path: Path) -> tuple[list[Episode], Metrics]:
    episodes, counts = training_episodes(run, read_training_file(path), path)
    recipe = run.recipe
    renderer = load_renderer(run, run.path("sft_merged"))
    fitting = tokenize_fitting(
        episodes, renderer, recipe.model.max_context, recipe.skip_bad_records, recipe.rollout.history_turns
    )
    from_text = sum(not episode.logprobs for episode in fitting)
    return fitting, counts | {"left_out_too_long": len(episodes) - len(fitting), "without_logprobs": from_text}


def _apply_config(run: Run, path: Path) -> None:
    sections = validate(_Config, read_json(path), str(path)).model_dump()
    values = {f"{section}.{key}": value for section, table in sections.items() for key, value in table.items()}
    per_rank, micro_batch, accumulation = (values.get(key) for key in _BATCH_KEYS)
    if not all(size is None or type(size) is int for size in (per_rank, micro_batch, accumulation)):
        raise UserError(f"{path}: {', '.join(_BATCH_KEYS)} must be whole numbers.")
    batches = workspace.batch_settings(run.recipe, "ppo", micro_batch, accumulation)
    if per_rank is not None:
        batches["ppo.episodes_per_round"] = per_rank * world.SIZE
    workspace.change(run, batches)
    workspace.apply_flags(run, values, _CONFIG_KEYS)
    workspace.note_unused(
        [key for key in values if key not in (*_CONFIG_KEYS, *_BATCH_KEYS)], "docs/manual.md says why."
    )
