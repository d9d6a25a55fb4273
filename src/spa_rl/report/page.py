"""Gathering what a run's folder holds so far, and writing the page."""

import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from spa_rl.config.loading import read_toml
from spa_rl.data.records import EPISODES_FILE
from spa_rl.data.stage_records import read_record
from spa_rl.eval.compare import Evaluation, compare_evaluations
from spa_rl.eval.tables import small_print, verdict
from spa_rl.eval.yardsticks import table_rows
from spa_rl.report import charts
from spa_rl.report.viewer import causes_of, viewer_data
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, read_text, write_text

REPORT_FILE = "report.html"
_IDENTITY = ("shop", "protocol", "tagger", "search", "observation", "test_set", "reward", "environment")


def write_report(folders: Sequence[Path], out: Path) -> None:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    assets = {kind: files(__package__).joinpath(f"report.{kind}").read_text("utf-8") for kind in ("css", "js")}
    write_text(out, pages.get_template("report.html").render(runs=list(map(_describe, folders)), **assets))


def _describe(folder: Path) -> dict[str, Any]:
    if not (folder / "recipe.toml").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no recipe.toml. Name the --out of `spa-rl run`.")
    finished = sorted(folder.glob("*/stage.json"), key=lambda path: path.stat().st_mtime)
    records = {path.parent.name: record for path in finished if (record := read_record(path.parent))}
    sides = {
        name: Evaluation.read(folder / stage)
        for name, stage in (("Baseline", "eval_baseline"), ("Final", "eval"))
        if stage in records
    }
    metrics = next((side.metrics for side in sides.values()), {})
    unfinished = "never finished" if "environment" in metrics else "never bought"
    causes = {
        name: Counter(cause for episode in side.episodes for cause in causes_of(episode, unfinished))
        for name, side in sides.items()
    }
    audit = folder / "audit" / "audit.json"
    progress = folder / "credit" / "progress.json"
    recipe = read_text(folder / "recipe.toml")
    return {
        "name": folder.resolve().name if folder.is_absolute() or not folder.name else str(folder),
        "in_progress": [path.stem for path in folder.glob("*.partial") if path.is_dir()],
        "verdict": _verdict(*sides.values()) if len(sides) == 2 else None,
        "sides": {name: side.metrics for name, side in sides.items()},
        "charts": charts.draw({stage: _log(folder, stage) for stage in ("sft", "prm", "ppo")}, _optional(audit)),
        "guards": records["ppo"].summary.get("guards", []) if "ppo" in records else [],
        "causes": {
            cause: [(causes[name][cause], len(side.episodes)) for name, side in sides.items()]
            for cause, _ in sum(causes.values(), Counter()).most_common()
        },
        "viewer": viewer_data(sides, _optional(progress), _lines(folder, "ppo", EPISODES_FILE), unfinished),
        "facts": {"seed": read_toml(folder / "recipe.toml").get("seed")}
        | {key: metrics[key] for key in _IDENTITY if key in metrics}
        | {name: ", ".join(sorted({one.libraries[name] for one in records.values()})) for name in _libraries(records)},
        "seconds": {name: record.seconds for name, record in records.items()},
        "recipe": recipe,
    }


def _verdict(baseline: Evaluation, final: Evaluation) -> dict[str, Any]:
    comparison = compare_evaluations(baseline, final)
    rows = table_rows(comparison, baseline, final, "Baseline", "Final")
    return {"gain": comparison["uplift"], "text": verdict(comparison), "more": small_print(comparison), "rows": rows}


def _libraries(records: dict[str, Any]) -> list[str]:
    return next((list(record.libraries) for record in records.values()), [])


def _optional(path: Path) -> Any:
    return read_json(path) if path.is_file() else None


def _log(folder: Path, stage: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _lines(folder, stage, "log.jsonl")]


def _lines(folder: Path, stage: str, name: str) -> list[bytes]:
    """A stage that is under way comes before an older, finished one. Its last line may be half written."""
    for place in (f"{stage}.partial", stage):
        try:
            return (folder / place / name).read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            continue
    return []
