"""Recorded dialogues as episodes to learn from."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from spa_rl.data.dialogues import Recorded, is_acknowledgement, spoken_texts
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.image_columns import ImageColumn, read_with_images
from spa_rl.data.images import MARK, USUAL_MOST_PIXELS, Image, with_marks
from spa_rl.runtime.files import checked

DEMONSTRATIONS_FILE = "webshop_sft.json"

ReadDialogue = Callable[[list[Message]], list[Turn]]


def read_experts(
    path: Path,
    read_dialogue: ReadDialogue,
    skipped: list[str] | None = None,
    for_task_files: bool = False,
    image_folder: Path | None = None,
    most_pixels: int = USUAL_MOST_PIXELS,
) -> Iterator[Episode]:
    """Tasks from files have system messages of their own, and numbers that only we know."""

    def episode(value: Any, column: ImageColumn) -> Episode:
        if is_agents_episode(value):
            played = checked(Episode, value)
            return played.changed(success=played.succeeded)
        record, images = read_recorded(value, column)
        turns = recorded_turns(record, read_dialogue)
        if not all(turn.reply for turn in turns if turn.trained):
            raise ValueError("one of its replies is empty")
        read = Episode(task=record.task, turns=turns, images=images, tools=record.tools)
        read = read.changed(outcome=record.agent_final_reward)
        if "turns" in value and (value.get("outcome") is not None or value.get("error")):
            # A run has sampled it, so it may have failed.
            read = read.changed(success=Episode.model_validate(value).succeeded)
        if for_task_files:
            read = read.changed(task=None, preamble=[said for said in record.messages if said.role == "system"])
        return read

    return read_with_images(path, episode, skipped, image_folder, most_pixels)


def is_agents_episode(value: Any) -> bool:
    """Whether an agent program played it. Its turns then have their own contexts, and make no single dialogue."""
    turns = value.get("turns")
    return isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("messages") for turn in turns)


def read_recorded(value: Any, column: ImageColumn) -> tuple[Recorded, dict[str, Image]]:
    record = Recorded.model_validate(value)
    shown = [said for said in record.said if said.role != "assistant"]
    texts = [said.text for said in shown]
    texts, images = column.fill_marks(value, texts)
    for said, text in zip(shown, texts, strict=True):
        said.text = text
        marks = iter([found[0] for found in MARK.finditer(text)])
        said.tool_results = [with_marks(result, marks) for result in said.tool_results] if images else said.tool_results
        said.after_results = with_marks(said.after_results, marks) if images else said.after_results
    return record, images


def recorded_turns(record: Recorded, read_dialogue: ReadDialogue) -> list[Turn]:
    turns = read_dialogue([Message(role=said.role, content=said.text.replace("\r\n", "\n")) for said in record.said])
    exchanges = [(before, said) for before, said in pairwise(record.said) if said.role == "assistant"]
    # The first exchanges may have been the rules or an example, so the two lists are matched from their ends.
    for number, (before, said) in zip(reversed(range(len(turns))), reversed(exchanges), strict=False):
        results = before.tool_results or turns[number].tool_results
        turns[number] = turns[number].changed(
            trained=said.trained, tool_results=results, after_results=before.after_results
        )
    if not any(turn.trained for turn in turns):
        raise ValueError("every reply is marked as not to be trained on")
    return turns


def plain_dialogue(messages: list[Message]) -> list[Turn]:
    """Read a dialogue of an environment that has no conventions. Rules that are answered by `OK` are not a turn."""
    pages, replies = spoken_texts(messages)
    turns = [Turn(observation=page, reply=reply) for page, reply in zip(pages, replies, strict=False)]
    if len(turns) > 1 and is_acknowledgement(turns[0].reply):
        del turns[0]
    if not turns:
        raise ValueError("it has no reply")
    return turns
