"""Commands that run a recipe or compare results."""

import json as json_module
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators
from rich.console import Console

from spa_rl.config import load_recipe

STAGE_COMMANDS = {
    "sft": "Prepare the shop, the expert data and the base model, and fine-tune with LoRA.",
    "explore": "Sample episodes on training tasks with the merged SFT model.",
    "prm": "Train the progress estimator on the explored episodes, and audit it.",
    "rewards": "Give the explored episodes their step rewards.",
    "ppo": "Train with PPO, and keep the checkpoint that does best on dev.",
    "merge": "Merge each finished adapter, SFT's and PPO's, into a plain model.",
    "eval": "Evaluate each merged model on the test tasks.",
}

Flag = Annotated[bool, Parameter(negative="")]


def default_folder(recipe: str) -> Path:
    return Path("runs") / Path(recipe).stem


def pipeline_command(stage_command: str | None) -> Callable[..., None]:
    def command(
        recipe: str, /, *overrides: str, out: Path | None = None, overwrite: Flag = False, dry_run: Flag = False
    ) -> None:
        """
        Parameters
        ----------
        recipe
            A TOML file, or a name: smoke, demo, webshop-1k or qwen3-8b.
        overrides
            Settings as key=value, such as seed=1 or ppo.live_rounds=20.
        out
            The run's folder. By default, runs/ and the recipe's name.
        overwrite
            Redo finished stages whose settings have changed.
        dry_run
            Print the recipe as resolved, and stop.
        """
        settings = load_recipe(recipe, overrides)
        if dry_run:
            print(settings.as_toml(), end="")
            return
        folder = out or default_folder(recipe)

        from spa_rl.pipeline import run_pipeline

        if comparison := run_pipeline(settings, folder, stage_command, overwrite):
            _show(comparison, "Baseline (SFT)", "Final (PPO)")

    return command


def study(
    design: str,
    /,
    *overrides: str,
    out: Path | None = None,
    jobs: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    tune_only: Flag = False,
) -> None:
    """Train variants over seeds from one SFT model, and write a table and a plot. Run it again to resume.

    Parameters
    ----------
    design
        A study's TOML file, or the name credit.
    overrides
        Settings for every variant, as key=value.
    out
        The study's folder. By default, runs/ and the study's name.
    jobs
        Runs at a time. It is meant for CPUs: on GPUs, each run takes them all.
    tune_only
        Stop after printing each candidate's dev score, with no variant tested.
    """
    from spa_rl.study.design import Study

    loaded = Study.load(design, overrides, out or default_folder(design))

    from spa_rl.study.runner import run_study

    print(run_study(loaded, jobs, tune_only))


def compare(a: Path, b: Path, /, *, json: Flag = False) -> None:
    """Compare two evaluations, task by task.

    Parameters
    ----------
    a
        The baseline's evaluation folder.
    b
        The other evaluation folder. Differences are B less A.
    json
        Print JSON, as in a run's comparison.json.
    """
    from spa_rl.eval.compare import compare

    comparison = compare(a, b)
    if json:
        print(json_module.dumps(comparison, indent=2))
    else:
        _show(comparison, str(a), str(b))


def _show(comparison: dict[str, Any], name_a: str, name_b: str) -> None:
    from spa_rl.eval.compare import comparison_table, verdict

    Console(markup=False).print(comparison_table(comparison, name_a, name_b))
    print(verdict(comparison))
