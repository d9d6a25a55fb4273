"""Gathering what a run's folder holds so far, and writing the page."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from spa_rl.config.loading import read_toml
from spa_rl.data.records import EPISODES_FILE
from spa_rl.data.stage_records import RECORD_FILE, StageRecord, read_record, stage_folders
from spa_rl.eval.compare import Evaluation, compare_evaluations
from spa_rl.eval.tables import small_print, verdict
from spa_rl.eval.yardsticks import table_rows
from spa_rl.report import charts
from spa_rl.report.viewer import SIDES, causes_of, viewer_data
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
    stages = stage_folders(folder)
    records = _records(stages)
    sides = {name: Evaluation.read(stages[stage]) for name, stage in SIDES.items() if stage in records}
    metrics = next((side.metrics for side in sides.values()), {})
    unfinished = "never finished" if "environment" in metrics else "never bought"
    causes = {
        name: Counter(cause for episode in side.episodes for cause in causes_of(episode, unfinished))
        for name, side in sides.items()
    }
    audit = _optional(stages.get("audit"), "audit.json")
    progress = _optional(stages.get("credit"), "progress.json")
    recipe = read_text(folder / "recipe.toml")
    return {
        "name": folder.resolve().name if folder.is_absolute() or not folder.name else str(folder),
        "in_progress": [name for name, place in stages.items() if _partial(place).is_dir()],
        "verdict": _verdict(sides["Baseline"], sides["Final"], stages.get("reference")) if len(sides) == 2 else None,
        "sides": {name: side.metrics for name, side in sides.items()},
        "charts": charts.draw({stage: _log(stages.get(stage)) for stage in ("sft", "prm", "ppo")}, audit),
        "guards": records["ppo"].summary.get("guards", []) if "ppo" in records else [],
        "causes": {
            cause: [(causes[name][cause], len(side.episodes)) for name, side in sides.items()]
            for cause, _ in sum(causes.values(), Counter()).most_common()
        },
        "viewer": viewer_data(sides, progress, _lines(stages.get("ppo"), EPISODES_FILE), unfinished),
        "facts": {"seed": read_toml(folder / "recipe.toml").get("seed")}
        | {key: metrics[key] for key in _IDENTITY if key in metrics}
        | {name: ", ".join(sorted({one.libraries[name] for one in records.values()})) for name in _libraries(records)},
        "seconds": {name: record.seconds for name, record in records.items()},
        "recipe": recipe,
    }


def _records(stages: Mapping[str, Path]) -> dict[str, StageRecord]:
    """In the order that the stages finished."""
    found = {name: record for name, place in stages.items() if (record := read_record(place))}
    return dict(sorted(found.items(), key=lambda entry: (stages[entry[0]] / RECORD_FILE).stat().st_mtime))


def _verdict(baseline: Evaluation, final: Evaluation, reference: Path | None) -> dict[str, Any]:
    comparison = compare_evaluations(baseline, final)
    # The table looks for the reference agents beside the evaluation's folder.
    beside_reference = replace(final, folder=reference or final.folder)
    rows = table_rows(comparison, baseline, beside_reference, "Baseline", "Final")
    return {"gain": comparison["uplift"], "text": verdict(comparison), "more": small_print(comparison), "rows": rows}


def _libraries(records: dict[str, Any]) -> list[str]:
    return next((list(record.libraries) for record in records.values()), [])


def _optional(stage: Path | None, name: str) -> Any:
    return read_json(stage / name) if stage and (stage / name).is_file() else None


def _partial(stage: Path) -> Path:
    return stage.with_name(f"{stage.name}.partial")


def _log(stage: Path | None) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _lines(stage, "log.jsonl")]


def _lines(stage: Path | None, name: str) -> list[bytes]:
    """A stage that is under way comes before an older, finished one. Its last line may be half written."""
    for place in (_partial(stage), stage) if stage else ():
        try:
            return (place / name).read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            continue
    return []
