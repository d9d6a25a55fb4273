"""A finished stage's `stage.json`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from spa_rl.data.records import EPISODES_FILE
from spa_rl.runtime.damage import require_whole
from spa_rl.runtime.files import read_json, validate, write_json

RECORD_FILE = "stage.json"


class StageRecord(BaseModel):
    version: Literal[1] = 1
    id: str
    # Its settings, and the id of each stage that it read.
    made_from: dict[str, Any]
    libraries: dict[str, str]
    seconds: float
    summary: dict[str, Any]
    lengths: dict[str, int] = {}

    def require_whole(self, stage_folder: Path) -> None:
        # An older record has no lengths, but its summary counts the episodes.
        counted = self.summary.get("episodes", self.summary.get("kept"))
        episodes = {EPISODES_FILE: counted} if counted and (stage_folder / EPISODES_FILE).exists() else {}
        remedy = f"Restore it from a copy, or make it again with `spa-rl run` and --redo {stage_folder.name}."
        require_whole(stage_folder, self.lengths or episodes, remedy)

    def write(self, stage_folder: Path) -> None:
        write_json(stage_folder / RECORD_FILE, self.model_dump())


def read_record(stage_folder: Path) -> StageRecord | None:
    path = stage_folder / RECORD_FILE
    return validate(StageRecord, read_json(path), str(path)) if path.is_file() else None
