"""Step 3: WebShop's files, and the shop that every later step plays in."""

import time
from pathlib import Path
from typing import Any

from spa_rl.data.stage_records import StageRecord, read_record
from spa_rl.envs.webshop.download import ID_LISTS, Size, gather_item_files, gather_named
from spa_rl.envs.webshop.shop import MANIFEST_FILE
from spa_rl.manual.workspace import enter
from spa_rl.pipeline.run import Run
from spa_rl.runtime.console import format_metrics, say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json
from spa_rl.runtime.folders import atomic_folder
from spa_rl.runtime.migrations import settings_of_an_unrecorded_shop

# SPA-RL's own repository keeps the id lists here.
_MANUALS_ID_LISTS = Path("eval_agent/data/webshop")
_OTHER_ROUTE = 'docs/server.md, under "Without GitHub or Google Drive", has the line to paste.'


def import_shop() -> None:
    run = enter()
    settings = run.recipe.shop
    changes = _changes(run)
    _gather_id_lists(run)
    if changes or not run.source.is_built:
        if changes:
            say(f"The shop is made again, because this has changed: {changes}.")
        if settings.data:
            size: Size = "1k" if settings.protocol_name.startswith("1k") else "full"
            gather_item_files(settings.data, size, settings.goals)
        _build(run)
    splits = run.source.splits
    say(
        f"Tasks: {len(splits.test)} test, {len(splits.dev)} dev and {len(splits.train)} training. "
        f"{splits.n_left_out} more are left out of training, for being or reading like held-out ones."
    )
    if run.recipe.reads_expert_file:
        try:
            say(f"Expert episodes: {run.source.expert_file}")
        except UserError as error:
            raise UserError(f"{error} {_OTHER_ROUTE}") from error
    if run.recipe.teacher_agent:
        say(f"Step 5 will let the script `{run.recipe.teacher_agent}` demonstrate the training tasks.")


def require_shop(run: Run) -> None:
    """Make the shop the first time that a step needs it. Only step 3 replaces one."""
    if changes := _changes(run):
        raise UserError(
            f"The shop in {run.path('shop')} was made with other settings or files: {changes}. "
            "Restore them, or run scripts/03_prepare_data.sh to make the shop again."
        )
    if run.source.is_built:
        return
    data = run.recipe.shop.data
    if data and not any(data.glob("items_*.json")):
        raise UserError(
            f"WebShop's files (items_*.json) are not in {data.absolute()}. Every step that trains needs the shop, "
            "to leave out the test tasks. Run scripts/03_prepare_data.sh to get them, or set shop.path."
        )
    _build(run)


def _gather_id_lists(run: Run) -> None:
    named = (run.recipe.shop.test_ids, run.recipe.shop.train_ids)
    missing = [path for path in named if path and path.name in ID_LISTS and not path.is_file()]
    try:
        gather_named(missing, [str(_MANUALS_ID_LISTS)] if _MANUALS_ID_LISTS.is_dir() else [])
    except UserError as error:
        raise UserError(f"{error}\nThe protocol `original` needs no id lists. {_OTHER_ROUTE}") from error


def _build(run: Run) -> None:
    started = time.monotonic()
    folder = run.path("shop")
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST_FILE).is_file():
        raise UserError(f"{folder} holds something other than a shop. Move it.")
    with atomic_folder(folder) as out:
        counts = run.source.build(out)
        seconds = round(time.monotonic() - started, 1)
        made_from = _made_from(run)
        # The same shop gets the same id, so that making it again outdates no model.
        same_id = read_json(out / MANIFEST_FILE)["fingerprint"]
        StageRecord(id=same_id, made_from=made_from, libraries={}, seconds=seconds, summary=counts).write(out)
    say(f"Wrote {folder}: {format_metrics(counts)}")


def _made_from(run: Run) -> dict[str, Any]:
    """The item files count by their sizes, since they are gigabytes. They may move, or be deleted after the import."""
    settings = run.recipe.shop
    keys = ("goals", "tagger", "seed") if settings.data else ("products", "adverts", "seed")
    made_from = {"shop.data": bool(settings.data)} | {f"shop.{key}": getattr(settings, key) for key in keys}
    if settings.data and (files := sorted(settings.data.glob("items_*.json"))):
        made_from["the item files"] = [path.stat().st_size for path in files]
    return made_from


def _changes(run: Run) -> str:
    """Name the differences between the recipe and the shop that an earlier step made, if there is such a shop."""
    folder = run.path("shop")
    if not run.source.build_stage or not folder.exists():
        return ""
    if record := read_record(folder):
        before = record.made_from
    elif (folder / MANIFEST_FILE).is_file():
        before = settings_of_an_unrecorded_shop(read_json(folder / MANIFEST_FILE))
    else:
        return f"it has no {MANIFEST_FILE}"
    return ", ".join(key for key, value in _made_from(run).items() if before.get(key, value) != value)
