"""A finished stage's `stage.json`, and where each stage of a run lies."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from spa_rl.data.records import EPISODES_FILE
from spa_rl.runtime.files import read_json, validate, write_json
from spa_rl.runtime.integrity import require_whole
from spa_rl.runtime.migrations import episodes_counted_in

RECORD_FILE = "stage.json"
PLACES_FILE = "places.json"
COMPARISON_FILE = "comparison.json"
# The folder of `spa-rl audit`, which is no stage.
CREDIT_AUDIT = "credit_audit"


class StageRecord(BaseModel):
    version: Literal[1] = 1
    id: str
    # Its settings, and the id of each stage that it read.
    made_from: dict[str, Any]
    libraries: dict[str, str]
    seconds: float
    summary: dict[str, Any]
    lengths: dict[str, int] = {}
    # The id of the earlier result that this one was trained on from.
    continues: str | None = None

    def require_whole(self, stage_folder: Path) -> None:
        counted = episodes_counted_in(self.summary)
        episodes = {EPISODES_FILE: counted} if counted and (stage_folder / EPISODES_FILE).exists() else {}
        remedy = f"Restore it from a copy, or make it again with `spa-rl run` and --redo {stage_folder.name}."
        require_whole(stage_folder, self.lengths or episodes, remedy)

    def write(self, stage_folder: Path) -> None:
        write_json(stage_folder / RECORD_FILE, self.model_dump())


def read_record(stage_folder: Path) -> StageRecord | None:
    path = stage_folder / RECORD_FILE
    return validate(StageRecord, read_json(path), str(path)) if path.is_file() else None


def finished_stages(folders: Mapping[str, Path]) -> dict[str, StageRecord]:
    """Return the records of the stages that are finished, in the order in which they finished."""
    found = {name: record for name, folder in folders.items() if (record := read_record(folder))}
    return dict(sorted(found.items(), key=lambda entry: (folders[entry[0]] / RECORD_FILE).stat().st_mtime))


def redone_before(stage: str, folders: Mapping[str, Path]) -> str | None:
    """A stage that this one descends from, and that has been made again since. `folders` are the run's."""
    record = read_record(folders[stage]) if stage in folders else None
    made_from = record.made_from if record else {}
    if record and (folders[stage].parent / "recipe.toml").is_file():
        # A stage that is borrowed from another run descends from that run's stages.
        folders = {**folders, **stage_folders(folders[stage].parent)}
    for name, folder in folders.items():
        if (used := made_from.get(f"the {name} stage")) and (now := read_record(folder)):
            if now.id != used:
                return name
            if earlier := redone_before(name, folders):
                return earlier
    return None


class _Places(BaseModel):
    version: Literal[1] = 1
    # Relative to the run's folder, so that runs which move together still find each other.
    places: dict[str, str]


def stage_folders(run_folder: Path) -> dict[str, Path]:
    """Return each stage's folder. For a stage that is running, this is the folder that it will have when finished."""
    names = sorted({path.name.removesuffix(".partial") for path in run_folder.glob("*") if path.is_dir()})
    path = run_folder / PLACES_FILE
    places = validate(_Places, read_json(path), str(path)).places if path.is_file() else {}
    return {name: run_folder / name for name in names} | {name: run_folder / to for name, to in places.items()}


def write_places(run_folder: Path, places: Mapping[str, Path]) -> None:
    """`places` are paths as this process would open them. They replace those that the run had."""
    # The system follows `..` from where a link leads, not from the link.
    start = run_folder.resolve()
    relative = {stage: os.path.relpath(folder.resolve(), start) for stage, folder in places.items()}
    write_json(run_folder / PLACES_FILE, _Places(places=relative).model_dump())
