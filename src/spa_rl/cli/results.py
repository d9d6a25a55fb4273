"""Commands that evaluate models, and show or compare results."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators
from rich.console import Console
from rich.table import Table

from spa_rl.cli.arguments import Flag, Repeated
from spa_rl.config.loading import load_for_evaluation
from spa_rl.runtime.console import format_metrics, say
from spa_rl.runtime.errors import UserError

if TYPE_CHECKING:
    from spa_rl.eval.lineup import Lineup


def evaluate(
    model: str,
    recipe: str,
    /,
    *overrides: str,
    out: Path,
    name: Annotated[str | None, Parameter(name="--model")] = None,
) -> None:
    """Score any model on a recipe's tasks, and write the result to a folder that you name.

    This command trains nothing, and changes no run. Run it again to resume. To do only the evaluation stages of
    a run, use `spa-rl eval`.

    Parameters
    ----------
    model
        A run, a model's folder, an adapter, a checkpoint, a name on a hub, or an OpenAI-compatible address.
    recipe
        A TOML file, such as a run's recipe.toml, or a recipe's name. It gives the tasks and the sampling.
    overrides
        Settings as key=value, such as eval.rollouts=4 eval.temperature=0.6 eval.split=dev.
    out
        A new folder for the metrics and the episodes. It may lie in the run.
    name
        The model's name at that address. The key is read from OPENAI_API_KEY, or from SPA_RL_HTTP_API_KEY for
        plain HTTP to another machine.
    """
    settings = load_for_evaluation(recipe, overrides)
    if model.startswith(("http://", "https://")) != bool(name):
        raise UserError("An endpoint's address needs --model, and --model needs an address. Give both, or neither.")

    from spa_rl.eval.metrics import headline
    from spa_rl.pipeline.requests import evaluate_at_address, evaluate_model

    metrics = evaluate_at_address(model, name, settings, out) if name else evaluate_model(model, settings, out)
    rates = {f"pass@{k}": rate for k, rate in metrics["pass_at"].items()}
    print(format_metrics(headline(metrics) | rates))
    if count := metrics["n_harness_errors"]:
        say(f"This score leaves out {count} episodes that met a harness error. The same command plays them again.")
    say(f"See {out / 'metrics.json'}")


def compare(
    a: Path,
    b: Path,
    /,
    *more: Path,
    json: Flag = False,
    markdown: Flag = False,
    csv: Flag = False,
    latex: Flag = False,
    name: Repeated = (),
    out: Annotated[tuple[Path, ...], Parameter(negative="", consume_multiple=False)] = (),
) -> None:
    """Compare two or more evaluations, task by task. The first one is the baseline.

    Parameters
    ----------
    a
        The baseline's evaluation folder: ours, or one from the SPA-RL manual's code.
    b
        Another evaluation folder. Differences are B minus A.
    more
        More evaluation folders.
    json
        Print JSON, as in a run's comparison.json.
    markdown
        Print the table as Markdown.
    csv
        Print every metric as CSV.
    latex
        Print the table as LaTeX.
    name
        What to call an evaluation, in place of its folder. Give it once for each, in order.
    out
        Also write a file: .md, .csv, .tex or .json, or a figure as .pdf, .svg or .png. It may be repeated.
    """
    from spa_rl.eval.lineup import Lineup
    from spa_rl.manual.formats import read_any_evaluation

    folders = [a, b, *more]
    if name and len(name) != len(folders):
        raise UserError(f"There are {len(folders)} evaluations and {len(name)} names. Give --name once for each.")
    lineup = Lineup(name or [str(folder) for folder in folders], [read_any_evaluation(folder) for folder in folders])
    for path in out:
        lineup.write(path)
    if json:
        print(lineup.as_text("json"))
    elif csv or latex:
        print(lineup.as_text("csv" if csv else "latex"))
        say(lineup.verdicts)
    elif markdown:
        print(lineup.as_text("markdown"), lineup.verdicts, sep="\n\n")
    elif more or name:
        show(lineup)
    else:
        # A path is too wide for a column's heading.
        print(f"Baseline: {a}\nFinal: {b}")
        show(Lineup(["Baseline", "Final"], lineup.evaluations))


def status(run: Path, /, *, json: Flag = False) -> None:
    """Say whether a run is alive, which stage it is in, how its reward is changing, and when it will end.

    Parameters
    ----------
    run
        A run's folder.
    json
        Print JSON.
    """
    from spa_rl.report.status import describe_status, read_status

    found = read_status(run)
    print(dumps(found, indent=2) if json else describe_status(found))


def report(run: Path, /, *more_runs: Path, out: Path | None = None) -> None:
    """Write an HTML report on one or more runs, which need not be finished.

    Parameters
    ----------
    run
        A run's folder.
    more_runs
        More runs for the same page.
    out
        The file to write. By default it is report.html, in the run's folder or, for several runs, in this folder.
    """
    from spa_rl.report.page import REPORT_FILE, write_report

    out = out or (Path() if more_runs else run) / REPORT_FILE
    write_report([run, *more_runs], out)
    print(out)


def audit(
    run: Path,
    /,
    *,
    json: Flag = False,
    episodes: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 60,
    branches: Annotated[int, Parameter(validator=validators.Number(gte=2, lte=4096))] = 16,
    credit: Repeated = (),
    advantage: Repeated = (),
) -> None:
    """Check credit methods against each turn's true credit, which it measures with branching rollouts.

    Parameters
    ----------
    run
        A run's folder. Its baseline is the policy. The results go to its credit_audit/, and into its report.
    json
        Print JSON.
    episodes
        How many episodes to audit, each on a dev task of its own.
    branches
        How many rollouts to sample from the state before each turn.
    credit
        Also audit this value of rewards.credit, such as value or mine.py:credit. It may be repeated.
    advantage
        Also audit this value of ppo.advantage. It may be repeated.
    """
    from spa_rl.eval.tables import audit_note, audit_rows
    from spa_rl.pipeline.credit_audit import audit_run

    findings = audit_run(run, episodes, branches, credit, advantage)
    if json:
        print(dumps(findings, indent=2))
    else:
        _print_table("Correlation with the true credit", audit_rows(findings))
        print(audit_note(findings))


def show(lineup: "Lineup") -> None:
    from spa_rl.eval.tables import split_references

    rows = lineup.rows
    if len(lineup.evaluations) == 2:
        # One table of both would not fit 80 columns.
        rows, references = split_references(rows)
        if references:
            _print_table("Scripted agents", references)
    split = lineup.evaluations[0].metrics.get("split", "test")
    _print_table(f"{lineup.comparisons[0]['n_tasks']} {split} tasks", rows)
    print(lineup.verdicts)


def _print_table(title: str, rows: list[list[str]]) -> None:
    table = Table("", title=title)
    for heading in rows[0][1:]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    Console(markup=False).print(table)
