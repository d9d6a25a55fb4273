"""The SPA-RL manual's commands: its flags, paths and files around the same stages that `spa-rl run` uses."""

from importlib import import_module

from spa_rl.runtime.errors import run_command

_MODULES = {
    "make_demo_data": "toy",
    "doctor": "preparation",
    "import_shop": "preparation",
    "print_ranks": "preparation",
    "train_sft": "sft",
    "merge": "merging",
    "print_checkpoint": "ppo_folders",
    "evaluate": "playing",
    "explore": "playing",
    "join_exploration": "records",
    "train_estimator": "estimator",
    "score_exploration": "estimator",
    "make_training_file": "records",
    "train_ppo": "ppo",
}


def run_step(name: str) -> None:
    run_command(lambda: getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)())
