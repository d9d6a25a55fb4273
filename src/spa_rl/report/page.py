"""Gathering what a run's folder holds so far, and writing the page."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined

from spa_rl.config.loading import load_for_evaluation, read_toml
from spa_rl.data.episode import Episode, read_episodes
from spa_rl.data.records import EPISODES_FILE
from spa_rl.data.stage_records import CREDIT_AUDIT, RECORD_FILE, StageRecord, read_record, redone_before, stage_folders
from spa_rl.eval.compare import Evaluation, compare_evaluations
from spa_rl.eval.tables import audit_note, audit_rows, small_print, verdict
from spa_rl.eval.yardsticks import table_rows
from spa_rl.report import charts
from spa_rl.report.causes import count_causes
from spa_rl.report.findings import find_common
from spa_rl.report.guards import describe_guards
from spa_rl.report.terms import table_terms, turn_terms
from spa_rl.report.viewer import Audited, viewer_data
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, read_text, write_text

REPORT_FILE = "report.html"
_IDENTITY = ("shop", "protocol", "tagger", "search", "observation", "test_set", "reward", "environment", "judge")
# The stage that each side comes from.
_SIDES = {"Baseline": "eval_baseline", "Final": "eval"}


def write_report(folders: Sequence[Path], out: Path) -> None:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    assets = {kind: files(__package__).joinpath(f"report.{kind}").read_text("utf-8") for kind in ("css", "js")}
    write_text(out, pages.get_template("report.html").render(runs=list(map(_describe, folders)), **assets))


def _describe(folder: Path) -> dict[str, Any]:
    if not (folder / "recipe.toml").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no recipe.toml. Name the --out of `spa-rl run`.")
    settings = read_toml(folder / "recipe.toml")
    on_shop = load_for_evaluation(folder / "recipe.toml").uses_shop
    stages = stage_folders(folder)
    records = _records(stages)
    sides = {name: Evaluation.read(stages[stage]) for name, stage in _SIDES.items() if stage in records}
    episodes = {name: _with_credit(side.episodes, _SIDES[name], stages) for name, side in sides.items()}
    metrics = next((side.metrics for side in sides.values()), {})
    latest = next(reversed(sides), None)
    findings = find_common(episodes[latest]) if latest else []
    logs = {stage: _log(stages.get(stage)) for stage in ("sft", "prm", "ppo")}
    training = list(map(Episode.model_validate_json, _lines(stages.get("ppo"), EPISODES_FILE)))
    audit = _optional(folder / CREDIT_AUDIT, "audit.json")
    audited = _audited(folder / CREDIT_AUDIT) if audit else []
    return {
        "audit": audit and {"rows": audit_rows(audit), "note": audit_note(audit)},
        "name": folder.resolve().name if folder.is_absolute() or not folder.name else str(folder),
        "in_progress": [name for name, place in stages.items() if _partial(place).is_dir()],
        "verdict": _verdict(sides, stages.get("reference"), on_shop),
        "sides": {name: side.metrics for name, side in sides.items()},
        "latest": latest,
        "findings": findings,
        "causes": count_causes(episodes, on_shop),
        "guards": describe_guards(logs["ppo"], settings.get("guards", {})),
        "last_stored": charts.last_stored_round(logs["ppo"]),
        "charts": charts.draw(logs, _optional(stages.get("audit"), "audit.json")),
        "viewer": viewer_data(episodes, training, logs["ppo"], findings, audited, on_shop),
        "turn_terms": turn_terms(on_shop),
        "facts": {"seed": settings.get("seed")}
        | {key: metrics[key] for key in _IDENTITY if key in metrics}
        | {name: ", ".join(sorted({one.libraries[name] for one in records.values()})) for name in _libraries(records)},
        "seconds": {name: record.seconds for name, record in records.items()},
        "recipe": read_text(folder / "recipe.toml") if on_shop else tomli_w.dumps(_without_shop(settings)),
    }


def _records(stages: Mapping[str, Path]) -> dict[str, StageRecord]:
    """In the order that the stages finished."""
    found = {name: record for name, place in stages.items() if (record := read_record(place))}
    return dict(sorted(found.items(), key=lambda entry: (stages[entry[0]] / RECORD_FILE).stat().st_mtime))


def _with_credit(episodes: list[Episode], stage: str, stages: Mapping[str, Path]) -> list[Episode]:
    """Only the `credit` stage knows the reward that training would give a test episode."""
    credited = stages["credit"] / stage if "credit" in stages and not redone_before("credit", stages) else None
    if credited and (credited / EPISODES_FILE).is_file():
        return read_episodes(credited)
    credits = credited and (_optional(credited.parent, "progress.json") or {}).get(stage)
    if credits:
        episodes = [episode.with_turn_values(progress=own) for episode, own in zip(episodes, credits, strict=True)]
    return [episode.with_turn_values(reward=[None] * len(episode.turns)) for episode in episodes]


def _audited(folder: Path) -> list[Audited]:
    credits = read_json(folder / "credits.json")
    figures = {"true credit": credits["truth"], **credits["methods"]}
    return [
        (episode, {name: rows[number] for name, rows in figures.items()})
        for number, episode in enumerate(read_episodes(folder))
    ]


def _verdict(sides: Mapping[str, Evaluation], reference: Path | None, on_shop: bool) -> dict[str, Any]:
    if len(sides) < 2:
        return {"gain": False, "text": "No verdict yet: it needs both evaluations.", "rows": []}
    baseline, final = sides.values()
    try:
        comparison = compare_evaluations(baseline, final)
    except UserError as error:
        # The episodes are most needed when, say, every one met a harness error.
        return {"gain": False, "text": f"No verdict: {error}", "rows": []}
    # The table looks for the reference agents beside the evaluation's folder.
    beside_reference = replace(final, folder=reference or final.folder)
    rows = table_rows(comparison, baseline, beside_reference, "Baseline", "Final")
    return {
        "gain": comparison["uplift"],
        "text": verdict(comparison),
        "more": small_print(comparison),
        "rows": rows,
        "terms": table_terms((row[0] for row in rows), on_shop),
    }


def _without_shop(settings: dict[str, Any]) -> dict[str, Any]:
    """Less the tables that a run on other tasks does not read. A named model is not pre-trained."""
    unread = ("shop", "pretrain") if settings.get("model", {}).get("name") else ("shop",)
    return {key: value for key, value in settings.items() if key not in unread}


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
