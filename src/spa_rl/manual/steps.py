"""A step of the manual, as a stage of the pipeline: its files become episodes, and its results become files."""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from spa_rl.data.episode import Episode, write_episodes
from spa_rl.data.stage_records import stage_folders, write_places
from spa_rl.manual.workspace import RUN_FOLDER
from spa_rl.pipeline.doctor.checks import check_driver, check_packages
from spa_rl.pipeline.execution import StageExecutor, announce_algorithm
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import Stage
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_json
from spa_rl.runtime.log import Metrics


def run_stage(
    run: Run,
    stage: Stage,
    fingerprint: dict[str, Any],
    export: Callable[[Path, Metrics], Metrics] = lambda out, summary: summary,
    inputs: Mapping[str, Sequence[Episode]] | None = None,
) -> None:
    """`inputs` stand in for the stages of their names."""
    run.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=run.folder, prefix=".inputs-") as scratch:
        for name, episodes in (inputs or {}).items():
            run.places[name] = Path(scratch, name)
            run.path(name).mkdir()
            write_episodes(run.path(name), episodes)
        check_driver(run, [stage.name])
        check_packages(run, [stage.name])
        if stage.name == "ppo":
            announce_algorithm(run.recipe)
        write_places(run.folder, recorded_places() | {stage.name: run.path(stage.name)})
        StageExecutor(run, starts_ranks=stage.name not in TRAINERS, export=export).execute(stage, fingerprint)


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
    """The manual's steps overwrite their earlier results, which are known by a file that matches one of `marks`."""
    is_ours = folder.is_dir() and (not any(folder.iterdir()) or any(any(folder.glob(mark)) for mark in marks))
    if folder.exists() and not is_ours:
        raise UserError(f"{folder} holds something other than this step's results. Move it, or name another folder.")
    return folder


def command_on(run: Run, *inputs: Path) -> dict[str, Any]:
    """What must be the same for a step to continue where it was interrupted. Inputs count by size and time."""
    files = [
        file for path in inputs for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()
    ]
    stamps = {str(file): [file.stat().st_size, file.stat().st_mtime] for file in files}
    return (
        run.recipe.fingerprint() | stamps | {"the flags": [word for word in sys.argv[1:] if "local_rank" not in word]}
    )
