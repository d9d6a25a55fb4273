"""The `spa-rl` command. Heavy imports wait inside each command, so `--help` answers at once."""

import sys
from collections.abc import Sequence
from typing import Any

from cyclopts import App, CycloptsError, Group

from spa_rl import __version__
from spa_rl.cli import agents, data, preparation, results, runs, shop
from spa_rl.runtime.errors import run_command

_GROUPS: dict[str, list[Any]] = {
    "Train": [runs.submit, runs.study],
    "Watch and evaluate": [
        results.status,
        results.report,
        results.evaluate,
        results.compare,
        results.audit,
    ],
    "Check before you train": [preparation.doctor, agents.check_agent, data.check_env, data.check_tasks, data.grade],
    "Models and data": [agents.serve, preparation.download, data.app, shop.app],
    "Run one stage of a recipe (`run` does them all)": [],
}

_app = App(
    name="spa-rl", help="Train and evaluate LLM agents, on WebShop or on tasks of your own.", version=__version__
)
_groups = [Group(title, sort_key=position) for position, title in enumerate(_GROUPS)]
_app.command(
    runs.pipeline_command(None),
    name="run",
    help="Run every stage of a recipe, and compare the trained model with the baseline. Run it again to resume.",
    group=_groups[0],
    sort_key=0,
)
for _group, _commands in zip(_groups, _GROUPS.values(), strict=True):
    for _position, _command in enumerate(_commands, 1):
        _name = _command.name[0] if isinstance(_command, App) else _command.__name__.replace("_", "-")
        _app.command(_command)
        _app[_name].group, _app[_name].sort_key = _group, _position
for _position, (_name, _help) in enumerate(runs.STAGE_COMMANDS.items()):
    _app.command(runs.pipeline_command(_name), name=_name, help=_help, group=_groups[-1], sort_key=_position)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run_command(lambda: _app(arguments, exit_on_error=False, result_action="return_value"))
    except CycloptsError:
        sys.exit(2)  # cyclopts has said what was wrong.
