"""Showing what a command would do or refuse, without writing to the run's folder."""

import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from spa_rl.config.fingerprints import changed_keys, without_defaults
from spa_rl.config.presets import as_overrides
from spa_rl.data.stage_records import read_record
from spa_rl.models.batches import count_batches
from spa_rl.pipeline.any_model import provide_tasks
from spa_rl.pipeline.branching import borrow_stages
from spa_rl.pipeline.doctor import checks
from spa_rl.pipeline.execution import announce_algorithm
from spa_rl.pipeline.plan import check_tasks, plan
from spa_rl.pipeline.resuming import begun_with, changes_since_begun
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.runner import (
    has_lost_episodes,
    has_record,
    is_trained_on,
    obstacle,
    require_replaceable_stage,
    require_sound_start,
    stages_of_command,
)
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.errors import NotHereError, UserError


def dry_run(run: Run, command: str | None, overwrite: bool, redo: Collection[str], parent: Path | None) -> None:
    recipe = run.recipe
    own = stages_of_command(recipe, command)
    announce_algorithm(recipe)
    say(f"Other than the defaults: {as_overrides(without_defaults(recipe.flat())) or 'nothing'}")
    is_ready = _check_machine(run, own)
    if is_ready:
        borrow_stages(run, parent, redo)
        require_sound_start(run, plan(recipe), own, (), overwrite, redo)
    with tempfile.TemporaryDirectory() as scratch:
        with_tasks = _with_tasks(run, Path(scratch)) if is_ready else None
        for stage, verdict in _verdicts(run, own, overwrite, redo, is_ready).items():
            work = "" if verdict.startswith("kept") else _work(with_tasks, run, stage)
            say(f"  {stage:<14}{verdict}{f'. {work}' if work else ''}")


def _check_machine(run: Run, own: list[str]) -> bool:
    """Check the machine. Anything that it lacks is only a warning, so that a plan can be printed on a login node."""
    is_ready = True
    for name, check in (checks.BEFORE_A_RUN | {"Model": checks.check_named_model}).items():
        try:
            check(run, own)
        except UserError as error:
            if name not in ("GPUs", "Driver", "Packages") and not isinstance(error, NotHereError):
                raise
            warn(f"A run on this machine would stop here: {error}")
            is_ready &= name not in ("Data", "Model")
    return is_ready


def _with_tasks(run: Run, scratch: Path) -> Run | None:
    """A twin whose tasks can be opened, unless making them would take long."""
    twin = Run(run.recipe, scratch)
    if not provide_tasks(twin, run, may_take_long=False):
        return None
    check_tasks(twin)
    return twin


def _verdicts(run: Run, own: list[str], overwrite: bool, redo: Collection[str], is_ready: bool) -> dict[str, str]:
    current: dict[str, str] = {}
    verdicts: dict[str, str] = {}
    blocked: dict[str, str] = {}
    for stage in plan(run.recipe):
        folder = run.path(stage.name)
        record = read_record(folder) if has_record(folder) else None
        redone = [name for name in stage.needs if name not in current]
        changes = ""
        if record and is_ready and not redone:
            changes = changed_keys(record.made_from, stage_fingerprint(stage, run, current))
            if not changes and (stage.name not in redo or stage.exact):
                current[stage.name] = record.id
        if unmet := [blocked[name] for name in stage.needs if name in blocked]:
            blocked[stage.name] = unmet[0]
            verdict = f"waits: {unmet[0]}"
        elif stage.name in redo:
            verdict = "runs, for --redo"
        elif stage.name in current and record and has_lost_episodes(run, stage, record):
            verdict = "kept, and plays its lost episodes again"
        elif stage.name in current:
            verdict = "kept" + f", from {folder}" * (stage.name in run.places)
        elif stage.name not in own:
            verdict = blocked[stage.name] = obstacle(stage, folder, changes)
        elif record and not overwrite and is_trained_on(run, stage, record, changes):
            verdict = "goes on from its last round"
        elif record and (redone or not is_ready):
            verdict = f"runs again, after {' and '.join(redone)}" if redone else "is finished, but cannot be checked"
        else:
            require_replaceable_stage(run, stage, changes, own, overwrite, redo)
            is_begun = is_ready and not redone and begun_with(folder) is not None
            if is_begun:
                changes = changes_since_begun(folder, stage_fingerprint(stage, run, current))
            verdict = f"runs again, after a change to {changes}" if changes else "resumes" if is_begun else "runs"
        if stage.name in own:
            verdicts[stage.name] = verdict
    if own[0] in blocked:
        raise UserError(blocked[own[0]])
    return verdicts


def _work(with_tasks: Run | None, run: Run, stage: str) -> str:
    """Episodes that turn out too long or fail are left out, so a trainer's figures are the most that it will see."""
    recipe = run.recipe
    explored = recipe.explore.tasks or (len(with_tasks.exploration_tasks) if with_tasks else 0)
    explored *= recipe.explore.rollouts
    used = recipe.explore.used_episodes or explored
    offline = min(used, recipe.rewards.max_episodes or used)
    if stage == "base":
        return f"{recipe.pretrain.copy_steps + recipe.pretrain.steps:,} updates"
    if stage == "sft":
        experts = _count_experts(with_tasks) if with_tasks else 0
        return _training(min(experts, recipe.sft.max_episodes or experts), recipe.sft.batch_size, recipe.sft.epochs)
    if stage == "prm":
        return _training(round(used * (1 - recipe.prm.validation_share)), recipe.prm.batch_size, recipe.prm.epochs)
    if stage == "ppo":
        ppo = recipe.ppo
        online = ppo.live_rounds * ppo.episodes_per_round
        updates = count_batches(offline, ppo.batch_size, ppo.stored_epochs) + online // ppo.batch_size
        if ppo.stored_epochs and not offline:
            return f"The explored episodes, and {online:,} online ones"
        episodes_seen = f"{offline if ppo.stored_epochs else 0:,} offline and {online:,} online episodes"
        return f"{episodes_seen}, {updates * ppo.passes:,} updates"
    evaluated = (recipe.eval.tasks or (len(with_tasks.eval_tasks) if with_tasks else 0)) * recipe.eval.rollouts
    episodes = {"explore": explored, "rewards": offline, "eval_baseline": evaluated, "eval": evaluated}.get(stage)
    return f"{episodes:,} episodes" if episodes else ""


def _count_experts(run: Run) -> int:
    source = run.source
    if run.recipe.environments:
        recipes = map(run.recipe.for_environment, run.recipe.environments)
        return sum(_count_experts(replace(run, recipe=recipe)) for recipe in recipes if recipe.has_experts)
    taught = len(source.splits.train) * run.recipe.teacher.rollouts if run.recipe.teacher_agent else 0
    if not run.recipe.reads_expert_file:
        return taught
    return taught + sum(1 for _ in source.read_experts(source.expert_file, [] if run.recipe.skip_bad_records else None))


def _training(n_episodes: int, batch_size: int, epochs: int) -> str:
    updates = count_batches(n_episodes, batch_size, epochs)
    return f"Up to {n_episodes:,} episodes, {updates:,} updates" if n_episodes else ""
