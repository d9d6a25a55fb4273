"""Gathering what a run's folder holds so far, and writing the page."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined

from spa_rl.config.loading import load_for_evaluation
from spa_rl.config.presets import algorithm_title
from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode, read_episodes
from spa_rl.data.records import EPISODES_FILE
from spa_rl.data.stage_records import CREDIT_AUDIT, finished_stages, redone_before, stage_folders
from spa_rl.eval.compare import Evaluation, compare_evaluations
from spa_rl.eval.reference_scores import table_rows
from spa_rl.eval.tables import audit_note, audit_rows, small_print
from spa_rl.eval.tables import verdict as verdict_in_words
from spa_rl.report import charts
from spa_rl.report.causes import count_causes
from spa_rl.report.findings import find_common
from spa_rl.report.guards import describe_guards
from spa_rl.report.status import running_stage
from spa_rl.report.terms import TRAINING_TERMS, agent_terms, credit_note, table_terms, turn_terms
from spa_rl.report.viewer import Audited, viewer_data
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_text
from spa_rl.runtime.folders import unfinished_folder
from spa_rl.runtime.log import LATEST_ROUND, Metrics, read_stage_lines, read_stage_log

REPORT_FILE = "report.html"
_ASSETS = ("report.css", "report.js", "reload.js")
_IDENTITY = ("shop", "protocol", "tagger", "search", "observation", "test_set", "reward", "environment", "judge")
# The stage that each side comes from.
_SIDES = {"Baseline": "eval_baseline", "Final": "eval"}


def write_report(folders: Sequence[Path], out: Path) -> None:
    for folder in folders:
        if not (folder / "recipe.toml").is_file():
            raise UserError(f"{folder} is not a run's folder: it has no recipe.toml. Name the --out of `spa-rl run`.")
    runs = [_describe(folder, load_for_evaluation(folder / "recipe.toml")) for folder in folders]
    # A run rewrites only its own report, so any other page has no reason to reload.
    is_own_report = len(folders) == 1 and out.resolve() == (folders[0] / REPORT_FILE).resolve()
    _write(runs, out, running_stage(stage_folders(folders[0])) if is_own_report else None)


def write_live_report(folder: Path, recipe: Recipe, stage: str) -> None:
    """Write the report of a run that is going on. The page reloads itself, so that it shows each newer version."""
    _write([_describe(folder, recipe)], folder / REPORT_FILE, stage)


def _write(runs: list[dict[str, Any]], out: Path, live_stage: str | None) -> None:
    live = live_stage and {"stage": live_stage, "written": round(time.time())}
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    assets = {name: files(__package__).joinpath(name).read_text("utf-8") for name in _ASSETS}
    write_text(out, pages.get_template("report.html").render(runs=runs, live=live, assets=assets))


def _describe(folder: Path, recipe: Recipe) -> dict[str, Any]:
    settings = recipe.model_dump(mode="json", exclude_none=True)
    on_shop = recipe.uses_shop
    algorithm = algorithm_title(recipe.flat())
    stages = stage_folders(folder)
    records = finished_stages(stages)
    sides = {name: Evaluation.read(stages[stage]) for name, stage in _SIDES.items() if stage in records}
    episodes = {name: _with_credit(side.episodes, _SIDES[name], stages) for name, side in sides.items()}
    metrics = next((side.metrics for side in sides.values()), {})
    latest = next(reversed(sides), None)
    findings = find_common(episodes[latest]) if latest else []
    logs = {stage: read_stage_log(stages.get(stage)) for stage in ("sft", "prm", "ppo")}
    training = _training_rounds(stages.get("ppo"), logs["ppo"])
    estimator_audit = _optional(stages.get("audit"), "audit.json")
    audit = _optional(folder / CREDIT_AUDIT, "audit.json")
    audited = _audited(folder / CREDIT_AUDIT) if audit else []
    verdict = _verdict(sides, stages.get("reference"), on_shop)
    return {
        "audit": audit and {"rows": audit_rows(audit), "note": audit_note(audit)},
        "name": folder.resolve().name if folder.is_absolute() or not folder.name else str(folder),
        "in_progress": [name for name, place in stages.items() if unfinished_folder(place).is_dir()],
        "verdict": verdict,
        "sides": {name: side.metrics for name, side in sides.items()},
        "latest": latest,
        "findings": findings,
        "causes": count_causes(episodes, on_shop),
        "guards": describe_guards(logs["ppo"], settings.get("guards", {})),
        "last_stored": charts.last_stored_round(logs["ppo"]),
        "charts": charts.draw(logs, estimator_audit, algorithm),
        "viewer": viewer_data(episodes, training, logs["ppo"], findings, audited, on_shop),
        "algorithm": algorithm,
        "agents": agent_terms(recipe, algorithm, verdict["rows"][0] if verdict["rows"] else []),
        "credit_note": credit_note(recipe, estimator_audit, audit),
        "kept_rounds": list(training),
        "training_terms": TRAINING_TERMS,
        "turn_terms": turn_terms(on_shop),
        "facts": {"seed": settings.get("seed")}
        | {key: metrics[key] for key in _IDENTITY if key in metrics}
        | {name: ", ".join(sorted({one.libraries[name] for one in records.values()})) for name in _libraries(records)},
        "seconds": {name: record.seconds for name, record in records.items()},
        "recipe": tomli_w.dumps(settings if on_shop else _without_shop(settings)),
    }


def _with_credit(episodes: list[Episode], stage: str, stages: Mapping[str, Path]) -> list[Episode]:
    """Give test episodes the credit and rewards that training would, which only the `credit` stage knows."""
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
        "text": verdict_in_words(comparison),
        "more": small_print(comparison),
        "rows": rows,
        "terms": table_terms((row[0] for row in rows), on_shop),
    }


def _without_shop(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the tables that a run on other tasks does not read. A named model is not pre-trained."""
    unread = ("shop", "pretrain") if settings.get("model", {}).get("name") else ("shop",)
    return {key: value for key, value in settings.items() if key not in unread}


def _libraries(records: dict[str, Any]) -> list[str]:
    return next((list(record.libraries) for record in records.values()), [])


def _optional(stage: Path | None, name: str) -> Any:
    return read_json(stage / name) if stage and (stage / name).is_file() else None


def _training_rounds(stage: Path | None, log: Sequence[Metrics]) -> dict[int, list[Episode]]:
    """Return the episodes of each round that is on disk. The log says which rounds were kept, and their sizes."""
    episodes = map(Episode.model_validate_json, read_stage_lines(stage, EPISODES_FILE))
    kept = [line for line in log if line["round"] and line.get("episodes_kept", "dev_score" in line)]
    rounds = {line["round"]: list(islice(episodes, line.get("sampled", 0))) for line in kept}
    # The run may replace this folder while it is read.
    with suppress(UserError):
        if stage and (latest := unfinished_folder(stage) / LATEST_ROUND).is_dir():
            rounds.setdefault(read_json(latest / "round.json")["round"], read_episodes(latest))
    return {number: own for number, own in rounds.items() if own}
