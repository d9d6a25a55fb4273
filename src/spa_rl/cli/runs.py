"""Commands that run a recipe or a study."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from spa_rl.cli.arguments import Flag, Repeated, default_folder
from spa_rl.cli.results import show
from spa_rl.config.loading import load_recipe
from spa_rl.data.stage_records import stage_folders

STAGE_COMMANDS = {
    "sft": "Prepare the tasks and the expert episodes, and fine-tune on those with LoRA.",
    "explore": "Sample episodes on the training tasks with the baseline.",
    "prm": "Train the progress estimator on the explored episodes, and audit it.",
    "rewards": "Give the explored episodes their step rewards.",
    "ppo": "Train with the recipe's algorithm, and keep the checkpoint that does best on the dev tasks.",
    "merge": "Merge each finished adapter into a plain model.",
    "eval": "Score this run's own baseline and final model. For any other model, use `evaluate`.",
}


def pipeline_command(stage_command: str | None) -> Callable[..., None]:
    def command(
        recipe: str,
        /,
        *overrides: str,
        out: Path | None = None,
        overwrite: Flag = False,
        redo: Repeated = (),
        dry_run: Flag = False,
        parent: Annotated[Path | None, Parameter(name="--from")] = None,
    ) -> None:
        """
        Parameters
        ----------
        recipe
            A TOML file, or a name, such as smoke, demo, webshop-1k-tiny, alfworld-tiny, gsm8k-grpo, qwen3-8b or
            qwen3-8b-fast. docs/recipes.md has them all.
        overrides
            Settings as key=value, such as seed=1, algorithm=grpo or ppo.advantage=mine.py:rloo.
        out
            The run's folder. By default, runs/ and the recipe's name.
        overwrite
            Redo the stages, finished or stopped, whose settings have changed.
        redo
            Run this stage again even if nothing has changed, and the stages that depend on it. It may be repeated.
        dry_run
            Print every setting and what each stage would do, and stop.
        parent
            Start from this earlier run, and reuse those of its stages that the new settings do not change.
        """
        settings = load_recipe(recipe, overrides)
        folder = out or default_folder(recipe)
        if dry_run:
            print(settings.as_toml(), end="", flush=True)
            from spa_rl.pipeline.dry_run import dry_run as rehearse
            from spa_rl.pipeline.run import Run

            rehearse(Run(settings, folder), stage_command, overwrite, redo, parent)
            return

        from spa_rl.eval.compare import Evaluation
        from spa_rl.eval.lineup import Lineup
        from spa_rl.pipeline.runner import run_pipeline

        if run_pipeline(settings, folder, stage_command, overwrite, redo, parent):
            evaluations = [Evaluation.read(stage_folders(folder)[stage]) for stage in ("eval_baseline", "eval")]
            show(Lineup(["Baseline", "Final"], evaluations))

    return command


def submit(
    recipe: str,
    /,
    *overrides: str,
    out: Path | None = None,
    parent: Annotated[Path | None, Parameter(name="--from")] = None,
    only_print: Annotated[bool, Parameter(name="--print", negative="")] = False,
) -> None:
    """Run a recipe as a Slurm job. At the time limit the job saves a checkpoint, and is queued again.

    Parameters
    ----------
    recipe
        A TOML file, or a name such as qwen3-8b-fast.
    overrides
        Settings as key=value, such as hardware.nodes=2 or slurm.options=--partition=gpu.
    out
        The run's folder, which every node must see. By default, runs/ and the recipe's name.
    parent
        Branch from this run, as with `spa-rl run --from`.
    only_print
        Print the batch script, and submit nothing.
    """
    from spa_rl.pipeline.cluster.slurm import batch_script, submit_script

    settings = load_recipe(recipe, overrides)
    folder = out or default_folder(recipe)
    script = batch_script(settings, folder, parent)
    if only_print:
        print(script, end="")
        return

    from spa_rl.pipeline.dry_run import dry_run
    from spa_rl.pipeline.run import Run

    dry_run(Run(settings, folder), None, False, (), parent)  # A mistake should not wait in the queue to be found.
    job = submit_script(script, folder)
    print(f"Submitted job {job}. Its log is {folder / f'slurm-{job}.log'}.")


def study(
    design: str,
    /,
    *overrides: str,
    out: Path | None = None,
    jobs: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1024))] = 1,
    tune_only: Flag = False,
) -> None:
    """Compare methods: train each on several seeds, and write a table and a plot. Run it again to resume.

    Parameters
    ----------
    design
        A study's TOML file, or a built-in study: baselines, credit, long-tasks or real-products.
    overrides
        Settings for every variant, as key=value.
    out
        The study's folder. By default, runs/ and the study's name.
    jobs
        How many runs to do at once. This is meant for CPUs, since each run takes all the GPUs.
    tune_only
        Stop after printing each candidate's dev score, with no variant tested.
    """
    from spa_rl.study.design import Study

    loaded = Study.load(design, overrides, out or default_folder(design))

    from spa_rl.study.runner import run_study

    print(run_study(loaded, jobs, tune_only))
