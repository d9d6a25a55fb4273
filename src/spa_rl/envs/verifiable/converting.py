"""Task files written in verl's schema."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.export import write_rows
from spa_rl.data.image_columns import read_with_images
from spa_rl.data.images import images_in, with_bare_marks
from spa_rl.envs.verifiable.task_files import read_task_with_images
from spa_rl.runtime.errors import UserError


def convert_tasks(sources: Iterable[Path], out: Path, settings: TaskConfig, skipped: list[str] | None) -> int:
    """Convert tasks to verl's layout.

    A Parquet column has one type, so a `ground_truth` that is not text is written there as JSON.
    """
    read = partial(read_task_with_images, settings=settings)
    tasks = [task for source in sources for task in read_with_images(source, read, skipped)]
    rows = [task.model_dump() for task in tasks]
    for task, row in zip(tasks, rows, strict=True) if any(task.shown_images for task in tasks) else ():
        row["images"] = [
            {"bytes": image.data} if out.suffix == ".parquet" else image.data_url
            for image in images_in([said.content for said in task.prompt], task.shown_images)
        ]
        for said in row["prompt"]:
            said["content"] = with_bare_marks(said["content"])
    if out.suffix != ".parquet":
        return write_rows(iter(rows), out, None)
    import pyarrow as pa

    for reward in (row["reward_model"] for row in rows):
        if not isinstance(reward["ground_truth"], str):
            reward["ground_truth"] = json.dumps(reward["ground_truth"])
    for row in rows:
        row["extra_info"] = row["extra_info"] or None  # Parquet has no empty object.
    try:
        return write_rows(iter(rows), out, pa.Table.from_pylist(rows).schema)
    except pa.ArrowException as error:
        raise UserError(f"The tasks' extra_info do not fit one Parquet column ({error}). Write .jsonl.") from error
