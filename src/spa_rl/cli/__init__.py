"""The `spa-rl` command. Heavy imports wait inside each command, so `--help` answers at once."""

import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from spa_rl import __version__
from spa_rl.cli import agents, data, preparation, results, runs, shop
from spa_rl.runtime.errors import run_command

_app = App(
    name="spa-rl", help="Train and evaluate LLM agents, on WebShop or on tasks of your own.", version=__version__
)
_app.command(runs.pipeline_command(None), name="run", help="Run every stage of a recipe, and compare.", sort_key=0)
for _position, (_name, _help) in enumerate(runs.STAGE_COMMANDS.items(), 1):
    _app.command(runs.pipeline_command(_name), name=_name, help=_help, group="One stage", sort_key=_position)
_app.command(runs.submit)
_app.command(runs.study)
_app.command(results.evaluate)
_app.command(results.compare)
_app.command(results.report)
_app.command(results.audit)
_app.command(data.app)
_app.command(data.grade)
_app.command(data.check_env)
_app.command(data.check_tasks)
_app.command(agents.check_agent)
_app.command(agents.serve)
_app.command(preparation.doctor)
_app.command(preparation.download)
_app.command(shop.app)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run_command(lambda: _app(arguments, exit_on_error=False, result_action="return_value"))
    except CycloptsError:
        sys.exit(2)  # cyclopts has said what was wrong.
