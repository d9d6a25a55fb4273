"""Recorded dialogues as episodes to learn from."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from spa_rl.data.dialogues import Recorded, is_acknowledgement, spoken_texts
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.records import read_records

DEMONSTRATIONS_FILE = "webshop_sft.json"

ReadDialogue = Callable[[list[Message]], list[Turn]]


def read_experts(
    path: Path, read_dialogue: ReadDialogue, skipped: list[str] | None = None, for_task_files: bool = False
) -> Iterator[Episode]:
    """Tasks from files have system messages of their own, and numbers that only we know."""

    def episode(value: Any) -> Episode:
        record = Recorded.model_validate(value)
        turns = recorded_turns(record, read_dialogue)
        if not all(turn.reply for turn in turns if turn.trained):
            raise ValueError("one of its replies is empty")
        if for_task_files:
            return Episode(task=None, turns=turns, preamble=[said for said in record.messages if said.role == "system"])
        return Episode(task=record.task, turns=turns)

    return read_records(path, episode, skipped)


def recorded_turns(record: Recorded, read_dialogue: ReadDialogue) -> list[Turn]:
    turns = read_dialogue([Message(role=said.role, content=said.text.replace("\r\n", "\n")) for said in record.said])
    replies = [said for said in record.said if said.role == "assistant"]
    for turn, said in zip(reversed(turns), reversed(replies), strict=False):
        turn.trained = said.trained
    if not any(turn.trained for turn in turns):
        raise ValueError("every reply is marked as not to be trained on")
    return turns


def plain_dialogue(messages: list[Message]) -> list[Turn]:
    """For an environment with no conventions of its own. Rules that are answered by `OK` are no turn."""
    pages, replies = spoken_texts(messages)
    turns = [Turn(observation=page, reply=reply) for page, reply in zip(pages, replies, strict=False)]
    if len(turns) > 1 and is_acknowledgement(turns[0].reply):
        del turns[0]
    if not turns:
        raise ValueError("it has no reply")
    return turns
