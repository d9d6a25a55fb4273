"""Where the manual keeps things, and the recipe that its steps share."""

import os
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spa_rl.config.loading import load_recipe, recipe_names, with_checked_parts
from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.run import Run
from spa_rl.runtime import world
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError

PLACES = {
    "shop": Path("envs/webshop/shop"),
    "base": Path("models/tiny"),
    "sft": Path("ckt/qwen3_8b_webshop_sft"),
    "sft_merged": Path("ckt/qwen3_8b_webshop_sft_merged"),
    "explore": Path("exploration/webshop/exploration_outputs"),
    "prm": Path("ckt/qwen3_8b_webshop_prm"),
    "merged": Path("ckt/qwen3_8b_webshop_merged"),
}
# It holds the recipe and the report, and says where each step has put its stage.
RUN_FOLDER = Path("runs/manual")
TRAJECTORIES = PLACES["explore"] / "explore"
EXPLORATION = PLACES["explore"] / "exploration.json"
VALIDATION = PLACES["explore"] / "exploration_tiny.json"
SCORED = Path("prm/exploration_inference_results_webshop.json")
TRAINING_FILE = Path("prm/sampled_data_rl_training_webshop_qwen3.json")


def enter(with_model: bool = True) -> Run:
    """Move to `SPA_WORK`, and read the recipe that `SPA_RECIPE`, `SPA_GPUS`, `SPA_MODEL` and `SPA_SET` describe."""
    overrides = []
    if gpus := os.environ.get("SPA_GPUS"):
        overrides.append(f"hardware.devices={len(gpus.split(','))}")
    name = os.environ.get("SPA_RECIPE") or "qwen3-8b"
    recipe = name if name in recipe_names() else Path(name).absolute()
    if work := os.environ.get("SPA_WORK"):
        Path(work).mkdir(parents=True, exist_ok=True)
        os.chdir(work)
    overrides += shlex.split(os.environ.get("SPA_SET", ""))
    if with_model and (model := os.environ.get("SPA_MODEL")):
        overrides.append(f"model.name={model}")
    loaded = load_recipe(recipe, overrides)
    if loaded.environments:
        raise UserError("The manual's steps do not mix environments. Run this recipe with `spa-rl run`.")
    return Run(loaded, RUN_FOLDER, PLACES | {"trackers": Path("trackers")})


def new_parser(description: str) -> ArgumentParser:
    """A flag that is not given takes the recipe's value."""
    parser = ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--local_rank", "--local-rank", help="added by the launcher")
    return parser


def add_recipe_flags(parser: ArgumentParser, keys: Mapping[str, str]) -> None:
    for flag, key in keys.items():
        parser.add_argument(f"--{flag}", nargs="+" if key.endswith(".modules") else None, help=f"the recipe's {key}")


def apply_flags(run: Run, values: Namespace | Mapping[str, Any], keys: Mapping[str, str]) -> None:
    given = vars(values) if isinstance(values, Namespace) else values
    change(run, {key: given[flag] for flag, key in keys.items() if given.get(flag) is not None})


def change(run: Run, settings: Mapping[str, Any]) -> None:
    """Change the run's settings. This must happen before the run's source is first used."""
    run.recipe = with_checked_parts(run.recipe.changed(settings))


def batch_settings(recipe: Recipe, stage: str, micro_batch: int | None, accumulation: int | None) -> dict[str, int]:
    """The manual counts for one GPU, and the recipe for all. What is not given stays as the recipe has it."""
    if micro_batch is None and accumulation is None:
        return {}
    if accumulation is None:
        accumulation = max(getattr(recipe, stage).batch_size // recipe.hardware.devices, 1)
    return {f"{stage}.batch_size": (1 if micro_batch is None else micro_batch) * accumulation * world.SIZE}


def choose_device(name: str | None) -> None:
    """Call it before torch first looks for a GPU."""
    if name and name != "cpu" and world.SIZE > 1:
        raise UserError("Under a launcher, each rank takes its own GPU. Leave --device out.")
    if name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif name and name != "cuda":
        index = name.removeprefix("cuda:")
        gpus = world.visible_gpus(int(index) + 1)[int(index) :] if index.isdigit() else []
        if not gpus:
            raise UserError(f"There is no device {name}. Give cpu, or a visible GPU such as cuda:0.")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[0]


def note_unused(names: list[str], reason: str) -> None:
    if names:
        say(f"No effect here: {', '.join(names)}. {reason}")
