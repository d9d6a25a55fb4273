"""Expert episodes in the layout of `webshop_sft.json`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from spa_rl.episode import Episode, Message, Turn
from spa_rl.errors import UserError
from spa_rl.files import stream_records

_ROLES: dict[str, Literal["system", "user", "assistant"]] = {"system": "system", "human": "user", "gpt": "assistant"}


class Utterance(BaseModel):
    speaker: Literal["system", "human", "gpt"] = Field(alias="from")
    value: str

    @property
    def message(self) -> Message:
        return Message(role=_ROLES[self.speaker], content=self.value)


class _Record(BaseModel):
    id: int | None = None
    conversations: list[Utterance]


def read_experts(path: Path, read_dialogue: Callable[[list[Message]], list[Turn]]) -> Iterator[Episode]:
    for number, record in enumerate(stream_records(path, _Record), 1):
        try:
            turns = read_dialogue([said.message for said in record.conversations])
        except ValueError as error:
            raise UserError(f"{path}, record {number}: {error}. Correct or remove it.") from error
        yield Episode(task=record.id, turns=turns)
