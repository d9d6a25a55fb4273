"""Records written for other tools."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from spa_rl.data.dialogues import turn_list
from spa_rl.data.experts import is_agents_episode, read_recorded
from spa_rl.data.image_columns import ImageColumn, read_with_images
from spa_rl.data.images import images_in, with_bare_marks
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import atomic_file

_ROWS_AT_ONCE = 1000


def export_episodes(source: Path, out: Path, skipped: list[str] | None) -> int:
    import pyarrow as pa

    def row(value: dict[str, Any], column: ImageColumn) -> dict[str, Any]:
        if is_agents_episode(value):
            raise UserError(
                f"An agent program played {source}, and its calls of the model cannot be exported as one dialogue."
            )
        record, images = read_recorded(value, column)
        if images and out.suffix == ".parquet":
            raise UserError(f"{source} has images, which are exported only as JSON. Give a file that ends in .jsonl.")
        shown = [said for said in record.said if said.role != "assistant"]
        urls = [image.data_url for image in images_in([said.text for said in shown], images)]
        for one in shown:
            one.text = with_bare_marks(one.text)
        said = [
            told | {"loss": it.trained} if it.role == "assistant" else told
            for told, it in zip(turn_list(record.messages), record.said, strict=True)
        ]
        return {"id": record.task, "conversations": said, "reward": record.agent_final_reward} | (
            {"images": urls} if urls else {}
        )

    said = pa.struct({"from": pa.string(), "value": pa.string(), "loss": pa.bool_()})
    schema = pa.schema({"id": pa.int64(), "conversations": pa.list_(said), "reward": pa.float64()})
    return write_rows(read_with_images(source, row, skipped), out, schema)


def write_rows(rows: Iterator[dict[str, Any]], out: Path, schema: Any) -> int:
    if out.suffix not in (".json", ".jsonl", ".parquet") or out.exists():
        raise UserError(f"Cannot write {out}. Give a new file whose name ends in .json, .jsonl or .parquet.")
    count = 0
    with atomic_file(out) as draft:
        if out.suffix == ".parquet":
            from pyarrow import Table, parquet

            with parquet.ParquetWriter(draft, schema) as writer:
                while batch := list(islice(rows, _ROWS_AT_ONCE)):
                    writer.write_table(Table.from_pylist(batch, schema))
                    count += len(batch)
        else:
            opening, between, closing = ("[\n", ",\n", "\n]\n") if out.suffix == ".json" else ("", "\n", "\n")
            with draft.open("w", encoding="utf-8") as stream:
                for count, row in enumerate(rows, 1):
                    stream.write((between if count > 1 else opening) + json.dumps(row, ensure_ascii=False))
                stream.write(closing)
        if not count:
            raise UserError("There is no record to write. Check the input.")
    return count
