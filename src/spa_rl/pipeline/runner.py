"""Runs the stages. Each appears whole or not at all, and one that is finished is not run again."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.recipe import Recipe
from spa_rl.data.stage_records import PLACES_FILE, RECORD_FILE, StageRecord, read_record, write_places
from spa_rl.optim.checkpoints import LAST
from spa_rl.pipeline.branching import borrow_stages
from spa_rl.pipeline.cluster.node import Node
from spa_rl.pipeline.cluster.roles import on_every_node
from spa_rl.pipeline.doctor.checks import check_node
from spa_rl.pipeline.doctor.report import require_ready
from spa_rl.pipeline.execution import RECIPE_FILE, StageExecutor, announce_algorithm, conclude
from spa_rl.pipeline.launch import lead
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import Stage, plan
from spa_rl.pipeline.resuming import begun_with, require_resumable
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.pipeline.stages.evaluate import PLAYED_BEFORE
from spa_rl.runtime import world
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_text
from spa_rl.runtime.folders import locked, tidy
from spa_rl.runtime.log import Metrics


def run_pipeline(
    recipe: Recipe,
    folder: Path,
    command: str | None,
    overwrite: bool,
    redo: Collection[str] = (),
    parent: Path | None = None,
) -> dict[str, Any] | None:
    """Run every stage, or one command's. Returns the comparison once both evaluations are finished."""
    run = Run(recipe, folder)
    wanted = stages_of_command(recipe, command)

    def work(node: Node | None = None) -> dict[str, Any] | None:
        if node:
            node.require_check_ins()
        borrow_stages(run, parent, redo)
        if not run_stages(run, wanted, overwrite=overwrite, redo=redo, node=node) >= {"eval_baseline", "eval"}:
            return None
        return conclude(run)

    def work_alone() -> dict[str, Any] | None:
        with locked(folder):
            return work()

    if recipe.hardware.nodes > 1:
        return on_every_node(recipe, folder, work, lambda: check_node(run, wanted))
    if world.LAUNCHED and command not in TRAINERS:
        raise UserError(
            "A launcher starts one trainer: sft, prm or ppo. Run any other command without it or, "
            "for a run on several nodes, set hardware.nodes."
        )
    return lead(work_alone)


def stages_of_command(recipe: Recipe, command: str | None) -> list[str]:
    wanted = [stage.name for stage in plan(recipe) if command in (None, stage.command)]
    if not wanted:
        commands = ", ".join(dict.fromkeys(stage.command for stage in plan(recipe)))
        raise UserError(f"This recipe has no stage for `spa-rl {command}`. Its commands are: {commands}.")
    return wanted


def run_stages(
    run: Run,
    wanted: Collection[str],
    given: Collection[str] = (),
    overwrite: bool = False,
    redo: Collection[str] = (),
    node: Node | None = None,
) -> set[str]:
    """Run the wanted stages of the plan, and take `given` ones as they stand. Returns all that are up to date."""
    current: dict[str, str] = {}  # The id of each stage whose result fits this recipe.
    obstacles: dict[str, str] = {}  # For each of the others, what the user must do first.
    stages = plan(run.recipe)
    own = [stage.name for stage in stages if stage.name in wanted]
    require_ready(run, own)
    if {"prm", "rewards", "ppo"}.intersection(own):
        announce_algorithm(run.recipe)
    require_sound_start(run, stages, own, given, overwrite, redo)
    if run.places or (run.folder / PLACES_FILE).exists():
        write_places(run.folder, run.places)
        if not (run.folder / RECIPE_FILE).exists():
            write_text(run.folder / RECIPE_FILE, run.recipe.as_toml())
    executor = StageExecutor(run, node=node)
    for stage in stages:
        executor.overwrite = overwrite or _is_redone(stage, stages, redo)
        folder = run.path(stage.name)
        record = None if stage.name in redo and not has_record(folder) else read_record(folder)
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
        elif record and not changes and stage.name in own and has_lost_episodes(run, stage, record):
            with_earlier = replace(run, places=run.places | {PLAYED_BEFORE: folder})
            current[stage.name] = replace(executor, run=with_earlier).execute(stage, fingerprint)
            redo = [*redo, stage.name]  # The stages that read its episodes must follow.
        elif record and not changes:
            record.require_whole(folder)
            current[stage.name] = record.id
            if stage.name in own:
                say(f"{stage.name}: already finished" + f", in {folder}" * (stage.name in run.places))
                if stage.name not in run.places:
                    tidy(folder)
        elif stage.name in own and record and not overwrite and is_trained_on(run, stage, record, changes):
            say(f"ppo goes on from its last round, on the schedule of {run.recipe.ppo.live_rounds} rounds.")
            current[stage.name] = executor.execute(stage, fingerprint, continues=record.id)
        elif stage.name in own:
            require_replaceable_stage(run, stage, changes, own, overwrite, redo)
            if changes:
                say(f"{stage.name} is redone from its start, after a change to {changes}.")
            current[stage.name] = executor.execute(stage, fingerprint)
        else:
            obstacles[stage.name] = obstacle(stage, folder, changes)

    if own and own[0] in obstacles:
        raise UserError(obstacles[own[0]])
    for name in obstacles.keys() & own:
        say(f"{name}: not yet. {obstacles[name]}")
    return set(current)


def require_sound_start(
    run: Run, stages: list[Stage], own: list[str], given: Collection[str], overwrite: bool, redo: Collection[str]
) -> None:
    """Refuse a command that could do only half of its job, before it replaces any result."""
    if unknown := [name for name in redo if name not in own]:
        raise UserError(f"This command has no stage {unknown[0]} to redo. Its stages are: {', '.join(own)}.")
    current: dict[str, str] = {}
    for stage in stages:
        folder = run.path(stage.name)
        if stage.name in redo:
            _require_no_stranger(folder)
        elif (record := read_record(folder)) and stage.name in given:
            current[stage.name] = record.id
        elif record and current.keys() >= set(stage.needs):
            stage.check(run)
            if not (changes := changed_keys(record.made_from, stage_fingerprint(stage, run, current))):
                record.require_whole(folder)
                current[stage.name] = record.id
            elif stage.name not in own and set(own).intersection(depending_on(stage, stages)):
                # A stage that an earlier one has outdated is only waiting for its own command.
                is_waiting = any(record.made_from.get(f"the {name} stage") != current[name] for name in stage.needs)
                if not is_waiting:
                    raise UserError(obstacle(stage, folder, changes))
    if not overwrite:
        _require_stopped_work_to_fit(run, stages, own, current, redo)
        _require_finished_work_to_last(run, stages, own, current, redo)


def _require_finished_work_to_last(
    run: Run, stages: list[Stage], own: list[str], current: dict[str, str], redo: Collection[str]
) -> None:
    """A stage that is missing gets a new id when it is made, and so outdates the finished ones that follow it."""
    to_make: set[str] = set()
    for stage in stages:
        if stage.name in current or stage.name not in own or not set(stage.needs) <= {*current, *to_make}:
            continue
        if not has_record(run.path(stage.name)):
            to_make.add(stage.name)
        elif changes := ", ".join(f"the {name} stage" for name in stage.needs if name in to_make):
            require_replaceable_stage(run, stage, changes, own, False, redo)
        elif (record := read_record(run.path(stage.name))) and stage.name not in redo:
            changes = changed_keys(record.made_from, stage_fingerprint(stage, run, current))
            if not is_trained_on(run, stage, record, changes):
                require_replaceable_stage(run, stage, changes, own, False, redo)


def _require_stopped_work_to_fit(
    run: Run, stages: list[Stage], own: list[str], current: dict[str, str], redo: Collection[str]
) -> None:
    """`current` has the id of each finished stage that fits the recipe."""
    for stage in stages:
        folder = run.path(stage.name)
        if stage.name in current or _is_redone(stage, stages, redo):
            continue
        if stage.name in own and begun_with(folder) is not None and set(stage.needs) <= {*current, *own}:
            if not run.source.is_built:
                raise UserError(
                    f"{folder} was stopped, and this command would create its tasks again. "
                    "Pass --overwrite to allow that."
                )
            fingerprint = stage_fingerprint(stage, run, dict.fromkeys(stage.needs, "not yet made") | current)
            require_resumable(folder, fingerprint, "pass --overwrite, or choose another --out")
        if has_record(folder):
            return  # This finished stage has changed, and the message about that is the more useful one.


def _is_redone(stage: Stage, stages: list[Stage], redo: Collection[str]) -> bool:
    return any(stage.name in depending_on(first, stages) for first in stages if first.name in redo)


def has_lost_episodes(run: Run, stage: Stage, record: StageRecord) -> bool:
    """Whether the stage is one of this run's own evaluations, and some of its episodes met a harness error."""
    is_own_evaluation = stage.name in ("eval_baseline", "eval") and stage.name not in run.places
    return is_own_evaluation and bool(record.summary.get("n_harness_errors"))


def has_record(folder: Path) -> bool:
    with suppress(UserError):
        return read_record(folder) is not None
    return False


def obstacle(stage: Stage, folder: Path, changes: str) -> str:
    state = f"was made before a change to {changes}" if changes else "is missing"
    return f"{folder} {state}. Run `spa-rl {stage.command}` first."


def stage_summary(run: Run, stage: str) -> Metrics:
    record = read_record(run.path(stage))
    assert record, f"{stage} is not finished"
    return record.summary


def depending_on(first: Stage, stages: list[Stage]) -> list[str]:
    names = [first.name]
    for stage in stages:
        if set(stage.needs).intersection(names):
            names.append(stage.name)
    return names


def is_trained_on(run: Run, stage: Stage, record: StageRecord, changes: str) -> bool:
    """Whether the only change is more rounds, which can follow the last one."""
    key = "ppo.live_rounds"
    is_raised = changes == key and run.recipe.ppo.live_rounds > record.made_from[key]
    if is_raised and run.recipe.guards.stop and (tripped := record.summary.get("guards")):
        raise UserError(
            f"The guard {tripped[0]} stopped {run.path(stage.name)}, so more rounds would train nothing. "
            "Follow the guard's advice in a new run, which may reuse this one's SFT with --from."
        )
    return is_raised and (run.path(stage.name) / LAST).is_dir()


def require_replaceable_stage(
    run: Run, stage: Stage, changes: str, own: Collection[str], overwrite: bool, redo: Collection[str]
) -> None:
    """`changes` is empty unless the stage is finished."""
    folder = run.path(stage.name)
    if not changes:
        return _require_no_stranger(folder)
    stages = plan(run.recipe)
    earlier = [first.name for first in stages if stage.name in depending_on(first, stages)[1:]]
    follows_more_rounds = "ppo" in earlier and (ppo := read_record(run.path("ppo"))) and ppo.continues
    is_only_outdated = all(change.endswith(" stage") for change in changes.split(", "))
    if not (overwrite or _is_redone(stage, stages, redo) or (follows_more_rounds and is_only_outdated)):
        redone = [name for name in depending_on(stage, stages) if name in own and run.path(name).exists()]
        raise UserError(
            f"{folder} is finished, but this has changed since: {changes}. "
            f"Choose another --out, or pass --overwrite to redo {', '.join(redone)}. "
            f"To go on with the run's own settings, name {run.folder / RECIPE_FILE} as the recipe."
        )


def _require_no_stranger(folder: Path) -> None:
    if folder.exists() and not (folder / RECORD_FILE).exists():
        raise UserError(f"{folder} exists, but no run made it. Move it, or choose another --out.")
