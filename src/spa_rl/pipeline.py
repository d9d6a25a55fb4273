"""Runs the stages. Each appears whole or not at all, and one that is finished is not run again."""

import time
import uuid
from collections.abc import Collection
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from spa_rl import world
from spa_rl.config import Recipe
from spa_rl.console import format_figures, say
from spa_rl.errors import UserError
from spa_rl.eval.compare import compare
from spa_rl.files import digest, write_json, write_text
from spa_rl.fingerprints import changed_keys
from spa_rl.folders import locked, tidy, whole_folder
from spa_rl.launch import carry_out, dismiss, follow
from spa_rl.planning.doctor import require_ready
from spa_rl.records import files_in
from spa_rl.report.page import REPORT_FILE, write_report
from spa_rl.run import Run, Summary
from spa_rl.stage_records import StageRecord, read_record
from spa_rl.stages import Stage, plan
from spa_rl.trackers import tracking
from spa_rl.training import ranks
from spa_rl.training.layout import TRAINERS

_RECIPE_FILE, _COMPARISON_FILE = "recipe.toml", "comparison.json"
_LIBRARIES = ("spa-rl", "torch", "transformers", "peft", "trl")


def run_pipeline(recipe: Recipe, folder: Path, command: str | None, overwrite: bool) -> dict[str, Any] | None:
    """Run every stage, or one command's. Returns the comparison once both evaluations are finished."""
    if world.LAUNCHED and command not in TRAINERS:
        raise UserError("A launcher starts one trainer: sft, prm or ppo. Run any other command without it.")
    ranks.join()
    if not world.IS_MAIN:
        follow()
        return None
    with locked(folder):
        comparison = _lead(Run(recipe, folder), command, overwrite)
    dismiss()
    return comparison


def _lead(run: Run, command: str | None, overwrite: bool) -> dict[str, Any] | None:
    wanted = [stage.name for stage in plan(run.recipe) if command in (None, stage.command)]
    if not wanted:
        commands = ", ".join(dict.fromkeys(stage.command for stage in plan(run.recipe)))
        raise UserError(f"This recipe has no use for `spa-rl {command}`. Its commands are: {commands}.")
    if not run_stages(run, wanted, overwrite=overwrite) >= {"eval_baseline", "eval"}:
        return None
    comparison = compare(run.path("eval_baseline"), run.path("eval"))
    write_json(run.folder / _COMPARISON_FILE, comparison)
    write_report([run.folder], run.folder / REPORT_FILE)
    say(f"Wrote {run.folder / REPORT_FILE}")
    return comparison


def run_stages(run: Run, wanted: Collection[str], given: Collection[str] = (), overwrite: bool = False) -> set[str]:
    """Run the wanted stages of the plan, and take `given` ones as they stand. Returns all that are up to date."""
    current: dict[str, str] = {}  # The id of each stage whose result fits this recipe.
    obstacles: dict[str, str] = {}  # For each of the others, what the user must do first.
    stages = plan(run.recipe)
    own = [stage.name for stage in stages if stage.name in wanted]
    require_ready(run, own)
    for stage in stages:
        folder = run.path(stage.name)
        record = read_record(folder)
        if record and stage.name in given:
            current[stage.name] = record.id
            continue
        if unmet := [obstacles[name] for name in stage.needs if name in obstacles]:
            obstacles[stage.name] = unmet[0]
            continue
        stage.check(run)
        made_from = _settings_of(stage, run) | {f"the {name} stage": current[name] for name in stage.needs}
        changes = changed_keys(record.made_from, made_from) if record else ""
        if record and not changes:
            current[stage.name] = record.id
            if stage.name in own:
                say(f"{stage.name}: already finished")
                tidy(folder)
        elif stage.name in own:
            redone = [name for name in _depending_on(stage, stages) if name in own and run.path(name).exists()]
            _require_free(run, folder, changes, overwrite, redone)
            current[stage.name] = _execute(stage, run, made_from)
        else:
            state = f"was made before a change to {changes}" if record else "is missing"
            obstacles[stage.name] = f"{folder} {state}. Run `spa-rl {stage.command}` first."

    if own and own[0] in obstacles:
        raise UserError(obstacles[own[0]])
    for name in obstacles.keys() & own:
        say(f"{name}: not yet. {obstacles[name]}")
    return set(current)


def stage_summary(run: Run, stage: str) -> Summary:
    record = read_record(run.path(stage))
    assert record, f"{stage} is not finished"
    return record.summary


def _settings_of(stage: Stage, run: Run) -> dict[str, Any]:
    values = run.recipe.shaping()
    # Input files count by their content, so they may move but not change.
    del values["sft.data"]
    if "inputs" in stage.settings:
        values |= {f"inputs.{key}": value for key, value in run.identity.items()}
        if run.recipe.reads_expert_file:
            values["inputs.experts"] = digest(*files_in(run.expert_file))
        if train := run.recipe.tasks.train:
            values["inputs.train"] = digest(*(file for path in train for file in files_in(path)))
        for name, path in (("test_ids", run.recipe.shop.test_ids), ("train_ids", run.recipe.shop.train_ids)):
            values[f"inputs.{name}"] = path and digest(path)
    sections = tuple(f"{name}." for name in stage.settings)
    return {key: value for key, value in values.items() if f"{key}.".startswith(sections)}


def _depending_on(first: Stage, stages: list[Stage]) -> list[str]:
    names = [first.name]
    for stage in stages:
        if set(stage.needs).intersection(names):
            names.append(stage.name)
    return names


def _require_free(run: Run, stage_folder: Path, changes: str, overwrite: bool, redone: list[str]) -> None:
    """`changes` is empty unless the stage is finished."""
    if not changes and stage_folder.exists():
        raise UserError(f"{stage_folder} exists, but no run made it. Move it, or choose another --out.")
    if changes and not overwrite:
        raise UserError(
            f"{stage_folder} is finished, but this has changed since: {changes}. "
            f"Choose another --out, or pass --overwrite to redo {', '.join(redone)}. "
            f"To go on with the run's own settings, name {run.folder / _RECIPE_FILE} as the recipe."
        )
    if changes:
        say(f"{stage_folder.name} is redone, after a change to {changes}.")


def _execute(stage: Stage, run: Run, made_from: dict[str, Any]) -> str:
    say(stage.name, style="bold")
    started, stage_id = time.monotonic(), uuid.uuid4().hex
    with whole_folder(run.path(stage.name), made_from) as out:
        with tracking(run.recipe, run.folder, stage.name, out) if stage.name in TRAINERS else nullcontext():
            summary = carry_out(stage, run, out)
        record = StageRecord(
            id=stage_id,
            made_from=made_from,
            libraries={name: version(name) for name in _LIBRARIES},
            seconds=round(time.monotonic() - started, 1),
            summary=summary,
        )
        record.write(out)
        for outdated in (_COMPARISON_FILE, REPORT_FILE):
            (run.folder / outdated).unlink(missing_ok=True)
        write_text(run.folder / _RECIPE_FILE, run.recipe.as_toml())
    say(f"  {format_figures(summary | {'seconds': record.seconds})}")
    return stage_id
