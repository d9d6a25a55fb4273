"""Commands for before a run."""

import json as json_module
import sys
from pathlib import Path

from spa_rl.cli.arguments import Flag, default_folder
from spa_rl.config.loading import load_recipe


def doctor(recipe: str, /, *overrides: str, out: Path | None = None, json: Flag = False, measure: Flag = False) -> None:
    """Check this machine against a recipe, and plan each stage's memory and hours.

    The exit status is 2 if a check fails.

    Parameters
    ----------
    recipe
        A TOML file, or a name such as qwen3-8b.
    overrides
        Settings as key=value.
    out
        The run's folder, whose disk is checked.
    json
        Print JSON.
    measure
        Time an all-reduce and a few updates of each trainer, on random weights. The run's folder keeps the rates.
    """
    settings = load_recipe(recipe, overrides)

    from spa_rl.pipeline.doctor.display import show
    from spa_rl.pipeline.doctor.report import examine_nodes
    from spa_rl.pipeline.run import Run

    report = examine_nodes(Run(settings, out or default_folder(recipe)), measure)
    if report is None:  # Node 0 prints it.
        return
    if json:
        print(json_module.dumps(report, indent=2))
    else:
        show(report)
    if not report["ok"]:
        sys.exit(2)


def download(name: str, /, *, out: Path) -> None:
    """Download a model into a folder. Run it again to resume.

    Parameters
    ----------
    name
        A Hugging Face name, fetched from HF_ENDPOINT if that is set, or modelscope:OWNER/NAME.
    out
        The folder, which model.name can then name.
    """
    from spa_rl.models.hubs import fetch_model

    print(fetch_model(name, into=out))
