"""Commands that run a recipe or compare results."""

import json as json_module
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators
from rich.console import Console
from rich.table import Table

from spa_rl import api
from spa_rl.config.loading import load_recipe
from spa_rl.config.presets import describe_algorithm
from spa_rl.runtime.console import format_metrics, say
from spa_rl.runtime.errors import UserError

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
        recipe: str,
        /,
        *overrides: str,
        out: Path | None = None,
        overwrite: Flag = False,
        redo: Annotated[tuple[str, ...], Parameter(negative="", consume_multiple=False)] = (),
        dry_run: Flag = False,
    ) -> None:
        """
        Parameters
        ----------
        recipe
            A TOML file, or a name: smoke, demo, careless-shoppers, webshop-1k-tiny, webshop-1k, qwen3-8b, gsm8k-ppo,
            gsm8k-grpo or gsm8k-gspo.
        overrides
            Settings as key=value, such as seed=1, algorithm=grpo or ppo.advantage=mine.py:rloo.
        out
            The run's folder. By default, runs/ and the recipe's name.
        overwrite
            Redo finished stages whose settings have changed.
        redo
            Run this stage again though nothing has changed, and then those that depend on it. It may be repeated.
        dry_run
            Print the recipe as resolved, and stop.
        """
        settings = load_recipe(recipe, overrides)
        if dry_run:
            say(describe_algorithm(settings.flat()))
            print(settings.as_toml(), end="")
            return
        folder = out or default_folder(recipe)

        from spa_rl.pipeline.runner import run_pipeline

        if run_pipeline(settings, folder, stage_command, overwrite, redo):
            baseline = "Baseline (SFT)" if settings.uses_sft else "Baseline"
            _show(folder / "eval_baseline", folder / "eval", baseline, "Final (PPO)")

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


def evaluate(
    recipe: str,
    /,
    *overrides: str,
    out: Path | None = None,
    overwrite: Flag = False,
    dry_run: Flag = False,
    endpoint: str | None = None,
    model: str | None = None,
) -> None:
    """
    Parameters
    ----------
    recipe
        A TOML file, such as a run's recipe.toml, or a recipe's name.
    overrides
        Settings as key=value, such as eval.tasks=100.
    out
        The run's folder. By default, runs/ and the recipe's name.
    overwrite
        Redo finished stages whose settings have changed.
    dry_run
        Print the recipe as resolved, and stop.
    endpoint
        Evaluate a model behind this OpenAI-compatible address instead. The key is read from OPENAI_API_KEY.
    model
        That model's name. The results go to eval_NAME in the run's folder.
    """
    if dry_run or not (endpoint or model):
        pipeline_command("eval")(recipe, *overrides, out=out, overwrite=overwrite, dry_run=dry_run)
        return
    if not (endpoint and model):
        raise UserError("--endpoint and --model go together. Give both.")
    settings = load_recipe(recipe, overrides)
    folder = out or default_folder(recipe)

    from spa_rl.pipeline.run import Run
    from spa_rl.pipeline.stages.evaluate import evaluate_endpoint

    results = folder / f"eval_{re.sub(r'[^A-Za-z0-9.-]+', '-', model)}"
    print(format_metrics(evaluate_endpoint(Run(settings, folder), endpoint, model, results)))
    say(f"Wrote {results}")


def compare(a: Path, b: Path, /, *, json: Flag = False, markdown: Flag = False) -> None:
    """Compare two evaluations, task by task.

    Parameters
    ----------
    a
        The baseline's evaluation folder: ours, or one from the SPA-RL manual's code.
    b
        The other evaluation folder. Differences are B less A.
    json
        Print JSON, as in a run's comparison.json.
    markdown
        Print the table as Markdown.
    """
    if json:
        print(json_module.dumps(api.compare(a, b), indent=2))
    else:
        _show(a, b, str(a), str(b), markdown)


def report(run: Path, /, *more_runs: Path, out: Path | None = None) -> None:
    """Write one page about runs, finished or not.

    Parameters
    ----------
    run
        A run's folder.
    more_runs
        Others to show with it.
    out
        The file. By default report.html: in the run's folder, or for several runs, here.
    """
    from spa_rl.report.page import REPORT_FILE, write_report

    out = out or (Path() if more_runs else run) / REPORT_FILE
    write_report([run, *more_runs], out)
    print(out)


def _show(folder_a: Path, folder_b: Path, name_a: str, name_b: str, markdown: bool = False) -> None:
    from spa_rl.eval import tables
    from spa_rl.eval.compare import compare_evaluations
    from spa_rl.eval.yardsticks import table_rows
    from spa_rl.manual.formats import read_any_evaluation

    a = read_any_evaluation(folder_a)
    b = read_any_evaluation(folder_b)
    comparison = compare_evaluations(a, b)
    rows = table_rows(comparison, a, b, name_a, name_b)
    if markdown:
        print(tables.markdown(rows), end="\n\n")
    else:
        # One table of both would not fit 80 columns.
        models, references = tables.split_references(rows)
        if references:
            _print_table("Scripted agents", references)
        _print_table(f"{comparison['n_tasks']} test tasks", models)
    print(tables.small_print(comparison), tables.verdict(comparison), sep="\n")


def _print_table(title: str, rows: list[list[str]]) -> None:
    table = Table("", title=title)
    for heading in rows[0][1:]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    Console(markup=False).print(table)
