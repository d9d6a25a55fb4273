"""Records written for other tools."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from spa_rl.data.dialogues import Recorded, turn_list
from spa_rl.data.records import read_records
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import atomic_file

_ROWS_AT_ONCE = 1000


def export_episodes(source: Path, out: Path, skipped: list[str] | None) -> int:
    import pyarrow as pa

    def row(value: dict[str, Any]) -> dict[str, Any]:
        record = Recorded.model_validate(value)
        said = [
            told | {"loss": it.trained} if it.role == "assistant" else told
            for told, it in zip(turn_list(record.messages), record.said, strict=True)
        ]
        return {"id": record.task, "conversations": said, "reward": record.agent_final_reward}

    said = pa.struct({"from": pa.string(), "value": pa.string(), "loss": pa.bool_()})
    schema = pa.schema({"id": pa.int64(), "conversations": pa.list_(said), "reward": pa.float64()})
    return write_rows(read_records(source, row, skipped), out, schema)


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
