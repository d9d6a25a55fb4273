"""Runs the stages. Each appears whole or not at all, and one that is finished is not run again."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.recipe import Recipe
from spa_rl.data.stage_records import RECORD_FILE, read_record
from spa_rl.pipeline.doctor.report import require_ready
from spa_rl.pipeline.execution import RECIPE_FILE, StageExecutor, announce_algorithm, conclude
from spa_rl.pipeline.launch import lead
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import Stage, plan
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.runtime import world
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.folders import locked, tidy
from spa_rl.runtime.log import Metrics


def run_pipeline(
    recipe: Recipe, folder: Path, command: str | None, overwrite: bool, redo: Collection[str] = ()
) -> dict[str, Any] | None:
    """Run every stage, or one command's. Returns the comparison once both evaluations are finished."""
    if world.LAUNCHED and command not in TRAINERS:
        raise UserError("A launcher starts one trainer: sft, prm or ppo. Run any other command without it.")

    def work() -> dict[str, Any] | None:
        with locked(folder):
            return _run_command(Run(recipe, folder), command, overwrite, redo)

    return lead(work)


def _run_command(run: Run, command: str | None, overwrite: bool, redo: Collection[str]) -> dict[str, Any] | None:
    wanted = [stage.name for stage in plan(run.recipe) if command in (None, stage.command)]
    if not wanted:
        commands = ", ".join(dict.fromkeys(stage.command for stage in plan(run.recipe)))
        raise UserError(f"This recipe has no use for `spa-rl {command}`. Its commands are: {commands}.")
    if not run_stages(run, wanted, overwrite=overwrite, redo=redo) >= {"eval_baseline", "eval"}:
        return None
    return conclude(run)


def run_stages(
    run: Run, wanted: Collection[str], given: Collection[str] = (), overwrite: bool = False, redo: Collection[str] = ()
) -> set[str]:
    """Run the wanted stages of the plan, and take `given` ones as they stand. Returns all that are up to date."""
    current: dict[str, str] = {}  # The id of each stage whose result fits this recipe.
    obstacles: dict[str, str] = {}  # For each of the others, what the user must do first.
    stages = plan(run.recipe)
    own = [stage.name for stage in stages if stage.name in wanted]
    require_ready(run, own)
    if {"prm", "rewards", "ppo"}.intersection(own):
        announce_algorithm(run.recipe)
    _require_sound_start(run, stages, own, given, redo)
    executor = StageExecutor(run)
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
        fingerprint = stage_fingerprint(stage, run, current)
        changes = changed_keys(record.made_from, fingerprint) if record else ""
        if stage.name in redo:
            same_id = record.id if record and stage.exact and not changes else None
            current[stage.name] = executor.execute(stage, fingerprint, same_id)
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
            current[stage.name] = executor.execute(stage, fingerprint)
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
            if not (changes := changed_keys(record.made_from, stage_fingerprint(stage, run, current))):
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
            f"To go on with the run's own settings, name {run.folder / RECIPE_FILE} as the recipe."
        )
    if changes:
        say(f"{stage_folder.name} is redone, after a change to {changes}.")
