"""Step 13's run folders, and the checkpoint that step 14 takes from them."""

import re
import time
from pathlib import Path
from typing import Any

from spa_rl.manual import workspace
from spa_rl.manual.steps import is_finished
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.folders import RESUME

_RUNS = Path("ckpts")
_PREFIX = "steptool_"


def choose_run_folder(model_type: str, fingerprint: dict[str, Any]) -> Path:
    """The newest run's folder if that was stopped, or is finished with this fingerprint. Otherwise a new folder."""
    newest = max(_RUNS.glob(f"{_PREFIX}{model_type}_[0-9]*"), default=None)
    if newest and newest.suffix == ".partial" and (newest / RESUME).is_dir():
        return newest.with_suffix("")
    if newest and is_finished("ppo", newest, fingerprint):
        return newest
    second = int(time.time())
    while (folder := _RUNS / f"{_PREFIX}{model_type}_{second}").exists():
        second += 1
    return folder


def print_checkpoint() -> None:
    """Print the newest finished run's best checkpoint. For a run of the manual's own code, print the last epoch's."""
    workspace.enter()
    runs = {
        int(match[0]): folder for folder in _RUNS.glob(f"{_PREFIX}*") if (match := re.search(r"\d{9,}$", folder.name))
    }
    for _, folder in sorted(runs.items(), reverse=True):
        epochs = sorted(folder.glob("epoch-*"), key=lambda path: (len(path.name), path.name), reverse=True)
        for checkpoint in (folder, *epochs):
            if any((checkpoint / name).is_file() for name in ("adapter_config.json", "config.json")):
                print(checkpoint)
                return
    raise UserError(f"There is no finished run in {_RUNS.absolute()}. Run step 13 first.")
