"""Expert episodes in the layout of `webshop_sft.json`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from spa_rl.envs.protocol import TaskSet
from spa_rl.episode import Episode, Message
from spa_rl.errors import UserError
from spa_rl.files import stream_records

_ROLES: dict[str, Literal["system", "user", "assistant"]] = {"system": "system", "human": "user", "gpt": "assistant"}


class _Utterance(BaseModel):
    speaker: Literal["system", "human", "gpt"] = Field(alias="from")
    value: str


class _Record(BaseModel):
    id: int | None = None
    conversations: list[_Utterance]


def read_experts(path: Path, tasks: TaskSet) -> Iterator[Episode]:
    for number, record in enumerate(stream_records(path, _Record), 1):
        messages = [Message(role=_ROLES[said.speaker], content=said.value) for said in record.conversations]
        try:
            turns = tasks.read_dialogue(messages)
        except ValueError as error:
            raise UserError(f"{path}, record {number}: {error}. Correct or remove it.") from error
        yield Episode(task=record.id, turns=turns)
