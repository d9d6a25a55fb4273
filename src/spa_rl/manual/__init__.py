"""The SPA-RL manual's commands: each turns its flags and files into a recipe and episodes, and calls the pipeline."""

from importlib import import_module

from spa_rl.runtime.errors import run_command

_MODULES = {
    "make_demo_data": "toy",
    "doctor": "preparation",
    "describe_recipe": "preparation",
    "launch_ranks": "preparation",
    "build_tiny_model": "preparation",
    "check_packages": "preparation",
    "import_shop": "shop",
    "train_sft": "sft",
    "merge": "merging",
    "print_checkpoint": "ppo_folders",
    "evaluate": "rollouts",
    "explore": "rollouts",
    "join_exploration": "records",
    "train_estimator": "estimator",
    "score_exploration": "estimator",
    "make_training_file": "records",
    "train_ppo": "ppo",
}


def run_step(name: str) -> None:
    run_command(lambda: getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)())
