"""Runs the stages. Each appears whole or not at all, and one that is finished is not run again."""

import shutil
import time
import uuid
from collections.abc import Collection
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from spa_rl.algorithms.shaping import why_estimator_is_idle
from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.recipe import Recipe
from spa_rl.data.stage_records import RECORD_FILE, StageRecord, read_record
from spa_rl.eval.compare import compare
from spa_rl.eval.metrics import METRICS_FILE
from spa_rl.pipeline.doctor.report import require_ready
from spa_rl.pipeline.launch import dismiss, follow, launch_stage
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import Stage, plan
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stage_inputs import stage_inputs
from spa_rl.pipeline.trackers import tracking
from spa_rl.report.page import REPORT_FILE, write_report
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import format_metrics, say, warn
from spa_rl.runtime.damage import lengths_in
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_json, write_text
from spa_rl.runtime.folders import RESUME, atomic_folder, locked, tidy

_RECIPE_FILE = "recipe.toml"
_COMPARISON_FILE = "comparison.json"
_EARLIER = "earlier"
_LIBRARIES = ("spa-rl", "torch", "transformers", "peft", "trl")


def run_pipeline(
    recipe: Recipe, folder: Path, command: str | None, overwrite: bool, redo: Collection[str] = ()
) -> dict[str, Any] | None:
    """Run every stage, or one command's. Returns the comparison once both evaluations are finished."""
    if world.LAUNCHED and command not in TRAINERS:
        raise UserError("A launcher starts one trainer: sft, prm or ppo. Run any other command without it.")
    ranks.join()
    if not world.IS_MAIN:
        follow()
        return None
    with locked(folder):
        comparison = _lead(Run(recipe, folder), command, overwrite, redo)
    dismiss()
    return comparison


def _lead(run: Run, command: str | None, overwrite: bool, redo: Collection[str]) -> dict[str, Any] | None:
    wanted = [stage.name for stage in plan(run.recipe) if command in (None, stage.command)]
    if not wanted:
        commands = ", ".join(dict.fromkeys(stage.command for stage in plan(run.recipe)))
        raise UserError(f"This recipe has no use for `spa-rl {command}`. Its commands are: {commands}.")
    if reason := why_estimator_is_idle(run.recipe):
        warn(f"The estimator can change no advantage: {reason}. To save its cost, set rewards.credit=outcome.")
    if not run_stages(run, wanted, overwrite=overwrite, redo=redo) >= {"eval_baseline", "eval"}:
        return None
    comparison = compare(run.path("eval_baseline"), run.path("eval"))
    write_json(run.folder / _COMPARISON_FILE, comparison)
    write_report([run.folder], run.folder / REPORT_FILE)
    say(f"Wrote {run.folder / REPORT_FILE}")
    return comparison


def run_stages(
    run: Run, wanted: Collection[str], given: Collection[str] = (), overwrite: bool = False, redo: Collection[str] = ()
) -> set[str]:
    """Run the wanted stages of the plan, and take `given` ones as they stand. Returns all that are up to date."""
    current: dict[str, str] = {}  # The id of each stage whose result fits this recipe.
    obstacles: dict[str, str] = {}  # For each of the others, what the user must do first.
    stages = plan(run.recipe)
    own = [stage.name for stage in stages if stage.name in wanted]
    require_ready(run, own)
    _require_sound_start(run, stages, own, given, redo)
    earlier = run.folder / _EARLIER / time.strftime("%Y-%m-%d-%H%M%S")
    for stage in stages:
        folder = run.path(stage.name)
        record = None if stage.name in redo and not _has_record(folder) else read_record(folder)
        if record and stage.name in given:
            current[stage.name] = record.id
            continue
        if unmet := [obstacles[name] for name in stage.needs if name in obstacles]:
            obstacles[stage.name] = unmet[0]
            continue
        stage.check(run)
        made_from = stage_inputs(stage, run, current)
        changes = changed_keys(record.made_from, made_from) if record else ""
        if stage.name in redo:
            same_id = record.id if record and stage.exact and not changes else None
            current[stage.name] = _execute(stage, run, made_from, earlier, same_id)
        elif record and not changes:
            record.require_whole(folder)
            current[stage.name] = record.id
            if stage.name in own:
                say(f"{stage.name}: already finished")
                tidy(folder)
        elif stage.name in own:
            redone = [name for name in _depending_on(stage, stages) if name in own and run.path(name).exists()]
            follows_redo = any(stage.name in _depending_on(first, stages) for first in stages if first.name in redo)
            _require_free(run, folder, changes, overwrite or follows_redo, redone)
            current[stage.name] = _execute(stage, run, made_from, earlier)
        else:
            obstacles[stage.name] = _obstacle(stage, folder, changes)

    if own and own[0] in obstacles:
        raise UserError(obstacles[own[0]])
    for name in obstacles.keys() & own:
        say(f"{name}: not yet. {obstacles[name]}")
    return set(current)


def _require_sound_start(
    run: Run, stages: list[Stage], own: list[str], given: Collection[str], redo: Collection[str]
) -> None:
    """Before any result is replaced: a command that could do only half of its job does none of it."""
    if unknown := [name for name in redo if name not in own]:
        raise UserError(f"This command has no stage {unknown[0]} to redo. Its stages are: {', '.join(own)}.")
    current: dict[str, str] = {}
    for stage in stages:
        folder = run.path(stage.name)
        if stage.name in redo:
            if folder.exists() and not (folder / RECORD_FILE).exists():
                _require_free(run, folder, "", False, [])
        elif (record := read_record(folder)) and stage.name in given:
            current[stage.name] = record.id
        elif record and current.keys() >= set(stage.needs):
            stage.check(run)
            if not (changes := changed_keys(record.made_from, stage_inputs(stage, run, current))):
                record.require_whole(folder)
                current[stage.name] = record.id
            elif stage.name not in own and set(own).intersection(_depending_on(stage, stages)):
                # A stage that an earlier one has outdated is only waiting for its own command.
                is_waiting = any(record.made_from.get(f"the {name} stage") != current[name] for name in stage.needs)
                if not is_waiting:
                    raise UserError(_obstacle(stage, folder, changes))


def _has_record(folder: Path) -> bool:
    with suppress(UserError):
        return read_record(folder) is not None
    return False


def _obstacle(stage: Stage, folder: Path, changes: str) -> str:
    state = f"was made before a change to {changes}" if changes else "is missing"
    return f"{folder} {state}. Run `spa-rl {stage.command}` first."


def stage_summary(run: Run, stage: str) -> Metrics:
    record = read_record(run.path(stage))
    assert record, f"{stage} is not finished"
    return record.summary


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


def _execute(stage: Stage, run: Run, made_from: dict[str, Any], earlier: Path, same_id: str | None = None) -> str:
    """`earlier` keeps the scores that it replaces or outdates, which are small and may have been quoted."""
    say(stage.name, style="bold")
    started = time.monotonic()
    stage_id = same_id or uuid.uuid4().hex
    with atomic_folder(run.path(stage.name), made_from) as out:
        with tracking(run.recipe, run.folder, stage.name, out) if stage.name in TRAINERS else nullcontext():
            summary = launch_stage(stage, run, out)
        record = StageRecord(
            id=stage_id,
            made_from=made_from,
            libraries={name: version(name) for name in _LIBRARIES},
            seconds=round(time.monotonic() - started, 1),
            summary=summary,
            lengths=lengths_in(out, without=RESUME),
        )
        record.write(out)
        if (run.path(stage.name) / METRICS_FILE).is_file():
            shutil.copytree(run.path(stage.name), earlier / stage.name, dirs_exist_ok=True)
        for outdated in (run.folder / _COMPARISON_FILE, run.folder / REPORT_FILE):
            if outdated.exists():
                earlier.mkdir(parents=True, exist_ok=True)
                outdated.replace(earlier / outdated.name)
        write_text(run.folder / _RECIPE_FILE, run.recipe.as_toml())
    say(f"  {format_metrics(summary | {'seconds': record.seconds})}")
    return stage_id
