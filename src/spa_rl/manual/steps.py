"""A step of the manual, as a stage of the pipeline: its files become episodes, and its results become files."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from spa_rl.config.fingerprints import changed_keys
from spa_rl.data.episode import Episode, write_episodes
from spa_rl.data.stage_records import read_record, redone_before, stage_folders, write_places
from spa_rl.manual.shop import require_shop
from spa_rl.manual.workspace import PLACES, RUN_FOLDER
from spa_rl.pipeline.doctor.checks import check_driver, check_method, check_packages
from spa_rl.pipeline.execution import StageExecutor, announce_algorithm
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import Stage
from spa_rl.pipeline.resuming import begun_with, require_resumable
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import leave_out_held_out
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest, write_json
from spa_rl.runtime.integrity import require_whole
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.migrations import known_to_a_steps_record

# The parts of a recipe that only some steps read. A change to one of them outdates only those steps.
_READ_BY = {
    "sft.data": ("base", "sft"),
    "sft.min_reward": ("base", "sft"),
    "sft.": ("sft",),
    "teacher.": ("base", "sft"),
    "rollout.history_turns": ("base", "sft", "eval_baseline", "explore", "prm", "ppo", "eval"),
    "rollout.": ("eval_baseline", "explore", "ppo", "eval"),
    "eval.": ("eval_baseline", "eval"),
    "explore.": ("explore",),
    "prm.": ("prm",),
    "rewards.credit": ("prm", "ppo"),
    "rewards.": ("ppo",),
    "ppo.": ("ppo",),
    "guards.": ("ppo",),
    "vllm.": (),
    "hardware.": (),
}
_STEP_AFTER = {"shop": 5, "sft": 6, "sft_merged": 7, "ppo": 14, "merged": 14}
# These cost hours and cannot be made again exactly. A merge can be, and a replaced evaluation is kept in `earlier/`.
_PRECIOUS = (*TRAINERS, "explore")


def run_stage(
    run: Run,
    stage: Stage,
    fingerprint: dict[str, Any],
    export: Callable[[Path, Metrics], Metrics] = lambda out, summary: summary,
    inputs: Mapping[str, Sequence[Episode]] | None = None,
) -> None:
    """`inputs` stand in for the stages of their names. A step that is finished and unchanged is not run again."""
    run.folder.mkdir(parents=True, exist_ok=True)
    folder = run.path(stage.name)
    if is_finished(stage.name, folder, fingerprint):
        write_places(run.folder, recorded_places() | {stage.name: folder})
        say(f"{folder} is already finished, and nothing has changed. To make it again, set SPA_OVERWRITE=1.")
        return
    begun = begun_with(folder)
    if begun is not None and not _changes(stage.name, begun, fingerprint, finished=False):
        fingerprint = begun
    if stage.name in _PRECIOUS and not _may_overwrite():
        _require_nothing_to_lose(stage.name, folder, fingerprint)
    with tempfile.TemporaryDirectory(dir=run.folder, prefix=".inputs-") as scratch:
        for name, episodes in (inputs or {}).items():
            run.places[name] = Path(scratch, name)
            run.path(name).mkdir()
            write_episodes(run.path(name), episodes)
        check_driver(run, [stage.name])
        check_packages(run, [stage.name])
        check_method(run, [stage.name])
        if stage.name == "ppo":
            announce_algorithm(run.recipe)
        write_places(run.folder, recorded_places() | {stage.name: run.path(stage.name)})
        executor = StageExecutor(run, starts_ranks=stage.name not in TRAINERS, export=export, overwrite=True)
        # A merge of the same inputs gives the same model, so it outdates nothing.
        record = read_record(folder) if stage.exact else None
        is_same = record and not _changes(stage.name, record.made_from, fingerprint)
        executor.execute(stage, fingerprint, same_id=record.id if record and is_same else None)


def is_finished(stage: str, folder: Path, fingerprint: dict[str, Any]) -> bool:
    record = read_record(folder)
    if not record or _may_overwrite() or _changes(stage, record.made_from, fingerprint):
        return False
    require_whole(folder, record.lengths, "Restore it from a copy, or make it again with SPA_OVERWRITE=1.")
    return True


def _may_overwrite() -> bool:
    return os.environ.get("SPA_OVERWRITE", "").lower() in ("1", "true", "yes")


def _require_nothing_to_lose(stage: str, folder: Path, fingerprint: dict[str, Any]) -> None:
    require_resumable(folder, fingerprint, "set SPA_OVERWRITE=1")
    if begun_with(folder) is None and folder.is_dir() and any(folder.iterdir()):
        record = read_record(folder)
        since = f", and this has changed since: {_changes(stage, record.made_from, fingerprint)}" if record else ""
        raise UserError(f"{folder} holds an earlier result{since}. Move it, or set SPA_OVERWRITE=1 to replace it.")


def _changes(stage: str, before: dict[str, Any], now: dict[str, Any], finished: bool = True) -> str:
    def read_by_the_step(values: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in values.items()
            if stage in next((stages for start, stages in _READ_BY.items() if key.startswith(start)), (stage,))
        }

    return changed_keys(read_by_the_step(before), read_by_the_step(known_to_a_steps_record(before, now)), finished)


def training_episodes(run: Run, episodes: list[Episode], source: Path) -> tuple[list[Episode], Metrics]:
    """The episodes that are on no dev or test task, and the counts of the others."""
    require_shop(run)
    return leave_out_held_out(run, episodes, source)


def recorded_places() -> dict[str, Path]:
    """Where the steps so far have put their stages."""
    found = stage_folders(RUN_FOLDER) if RUN_FOLDER.is_dir() else {}
    return {name: folder for name, folder in found.items() if folder != RUN_FOLDER / name}


def with_summary_file(counts: Metrics) -> Callable[[Path, Metrics], Metrics]:
    def export(out: Path, summary: Metrics) -> Metrics:
        write_json(out / "summary.json", counts | summary)
        return counts | summary

    return export


def require_replaceable(folder: Path, *marks: str) -> Path:
    """Refuse to replace a stranger's files.

    A step may replace only its own earlier results. They are known by a file that matches one of `marks`.
    """
    is_ours = folder.is_dir() and (not any(folder.iterdir()) or any(any(folder.glob(mark)) for mark in marks))
    if folder.exists() and not is_ours:
        raise UserError(f"{folder} holds something other than this step's results. Move it, or name another folder.")
    return folder


def command_on(run: Run, *inputs: Path) -> dict[str, Any]:
    """Describe what must stay the same for a step to count as finished, or to resume.

    Large inputs count by their size and time.
    """
    files = [
        file for path in inputs for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()
    ]
    stamps = {str(file): [file.stat().st_size, file.stat().st_mtime] for file in files}
    flags = [word for word in sys.argv[1:] if "local_rank" not in word]
    named = [run.recipe.shop.test_ids, run.recipe.shop.train_ids, run.sft_options.get("deepspeed")]
    contents = {f"the contents of {path}": digest(Path(path)) for path in named if path and Path(path).is_file()}
    used = {path.resolve() for path in (*inputs, PLACES["shop"])}
    records = {name: read_record(folder) for name, folder in stage_places().items() if folder.resolve() in used}
    ids = {f"the {name} stage": record.id for name, record in records.items() if record}
    return run.recipe.fingerprint() | stamps | contents | ids | {"the flags": flags}


def stage_places() -> dict[str, Path]:
    return PLACES | recorded_places()


def require_up_to_date(stage: str, folder: Path) -> None:
    """Refuse an outdated result. A result must not be used with a model or a shop that has been made again since."""
    if redone := redone_before(stage, stage_places() | {stage: folder}):
        first = _STEP_AFTER.get(redone, 5)
        raise UserError(
            f"{folder} was made before {stage_places()[redone]} was made again. "
            f"Repeat the steps that follow it: SPA_OVERWRITE=1 bash scripts/run_all.sh {first}"
        )
