"""A trainer's metrics over time, as JSON Lines."""

import json
from pathlib import Path
from typing import Any

from spa_rl.runtime import world

# A stage's or a step's results, by name.
Metrics = dict[str, Any]
LOG_FILE = "log.jsonl"


def log_metrics(folder: Path, **metrics: Any) -> None:
    if world.IS_MAIN:
        with (folder / LOG_FILE).open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(metrics) + "\n")


def read_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / LOG_FILE).read_text(encoding="utf-8").splitlines()]
