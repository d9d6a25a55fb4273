"""A finished stage's `stage.json`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from spa_rl.files import read_json, validate, write_json

_FILE = "stage.json"


class StageRecord(BaseModel):
    version: Literal[1] = 1
    id: str
    # Its settings, and the id of each stage that it read.
    made_from: dict[str, Any]
    libraries: dict[str, str]
    seconds: float
    summary: dict[str, Any]

    def write(self, stage_folder: Path) -> None:
        write_json(stage_folder / _FILE, self.model_dump())


def read_record(stage_folder: Path) -> StageRecord | None:
    path = stage_folder / _FILE
    return validate(StageRecord, read_json(path), str(path)) if path.is_file() else None
