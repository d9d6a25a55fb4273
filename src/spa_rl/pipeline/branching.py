"""A run that takes stages from another. It only points to them, and never writes to them."""

import os
from collections.abc import Collection
from pathlib import Path

from spa_rl.config.fingerprints import changed_keys
from spa_rl.data.stage_records import read_record, stage_folders
from spa_rl.pipeline.any_model import open_run
from spa_rl.pipeline.plan import plan
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.runtime.errors import UserError


def borrow_stages(run: Run, parent: Path | None, redo: Collection[str]) -> None:
    """Put in `run.places` every stage of the parent, or that the run took before, which its recipe leaves valid."""
    offered = {name: path for name, path in stage_folders(run.folder).items() if path != run.folder / name}
    for path in offered.values():
        if not path.is_dir() and not parent:
            raise UserError(
                f"{run.folder} takes a stage from {path}, which is missing. If that run has moved, "
                "give its new folder with --from."
            )
    if parent:
        if parent.resolve() == run.folder.resolve():
            raise UserError(f"A branch of {parent} needs a folder of its own. Give another --out.")
        offered |= open_run(parent).places
    current: dict[str, str] = {}
    for stage in plan(run.recipe) if offered else ():
        if stage.name in redo or not current.keys() >= set(stage.needs):
            continue
        is_own = run.path(stage.name).exists()
        folder = run.path(stage.name) if is_own else offered.get(stage.name)
        record = read_record(folder) if folder else None
        if folder and record and not changed_keys(record.made_from, stage_fingerprint(stage, run, current)):
            current[stage.name] = record.id
            if not is_own:
                run.places[stage.name] = Path(os.path.relpath(folder.resolve()))
