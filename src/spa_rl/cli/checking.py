"""`spa-rl data check`: what a file holds, read as a run would read it."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.dialogues import Recorded
from spa_rl.data.episode import Turn
from spa_rl.data.experts import plain_dialogue, read_recorded, recorded_turns
from spa_rl.data.image_columns import ImageColumn, read_with_images
from spa_rl.data.images import MARK
from spa_rl.envs.verifiable.choosing import no_reward_for, reward_of
from spa_rl.envs.verifiable.task_files import Task, has_task_columns, read_gradable_task
from spa_rl.envs.webshop import dialogue
from spa_rl.envs.webshop.actions import well_formed
from spa_rl.envs.webshop.storefront import Storefront
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.manual.formats import is_training_file, training_episodes
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

_MOST_NAMED = 20
_DEFAULTS = TaskConfig()
_DIALOGUES = {"conversations", "agent_conversations", "messages", "turns", "steps"}


class _Entry(NamedTuple):
    """A record may serve both as a task and as an episode."""

    task: Task | None = None
    turns: list[Turn] | None = None
    reward: float | None = None


def check_file(path: Path, skip_bad: bool, shop: Storefront | None, settings: TaskConfig = _DEFAULTS) -> dict[str, Any]:
    counts = Counter(records=0, episodes=0, tasks=0, actions=0, malformed_actions=0, empty_replies=0, with_reward=0)
    sources: Counter[str] = Counter()
    skipped: list[str] = []
    mismatches: list[str] = []
    unrewarded: set[str] = set()
    read = partial(_entries, settings=settings)
    bad = skipped if skip_bad else None
    for entries in read_with_images(path, read, bad, settings.image_folder, settings.largest_image):
        for task, turns, reward in entries:
            counts["records"] += 1
            texts = [said.content for said in task.prompt] if task else [turn.observation for turn in turns or ()]
            if n_images := len(MARK.findall("".join(texts))):
                counts.update(images=n_images, with_images=1)
            if task:
                counts["tasks"] += 1
                sources[task.data_source] += 1
                if not reward_of(task.data_source, task.ability, settings.rewards):
                    unrewarded.add(task.data_source)
            if not turns:
                continue
            counts.update(episodes=1, actions=len(turns), with_reward=reward is not None)
            counts["empty_replies"] += sum(not turn.reply for turn in turns)
            if dialogue.instruction_on(turns[0].observation) is not None:
                counts["malformed_actions"] += sum(not well_formed(dialogue.find_action(t.reply)) for t in turns)
            if shop and (difference := _difference(shop, turns)):
                counts["not_matching_shop"] += 1
                if len(mismatches) < _MOST_NAMED:
                    mismatches.append(f"record {counts['records'] + len(skipped)}: {difference}")
    if not counts["records"] and not skipped:
        raise UserError(f"{path} holds no records. Check the path.")
    for source in sorted(unrewarded)[:_MOST_NAMED]:
        warn(no_reward_for(source))
    for kind in ("tasks", "episodes"):
        if 0 < counts[kind] < counts["records"]:
            warn(
                f"Only {counts[kind]} of {counts['records']} records are {kind}. "
                "All the records of a file must be of one kind."
            )
    metrics: dict[str, Any] = {**counts, "records": counts["records"] + len(skipped), "dropped": len(skipped)}
    if shop:
        metrics |= {"not_matching_shop": counts["not_matching_shop"], "mismatches": mismatches}
    return metrics | {"sources": dict(sources), "bad_records": skipped[:_MOST_NAMED]}


def _entries(value: dict[str, Any], column: ImageColumn, settings: TaskConfig) -> list[_Entry]:
    """Read the episodes of a record, which is bad only if no reader takes it.

    The manual's step 12 puts all its episodes in one record.
    """
    task = None
    try:
        task = read_gradable_task(value, column, settings)
    except ValueError:
        is_dialogue = is_training_file(value) or any(value.get(key) for key in _DIALOGUES)
        if has_task_columns(value, settings) and not is_dialogue:
            raise
    try:
        if is_training_file(value) and not task:
            return [_Entry(turns=episode.turns) for episode in training_episodes(value)]
        record, _ = read_recorded(value, column)
        return [_Entry(task, _turns_of(record), record.agent_final_reward)]
    except ValueError:
        if not task:
            raise
    return [_Entry(task)]


def _turns_of(record: Recorded) -> list[Turn]:
    """Return a record's turns. A dialogue with the shop is brought to the form of the live pages."""
    in_shop = any(dialogue.instruction_on(said.text.strip()) is not None for said in record.said)
    return recorded_turns(record, dialogue.read_dialogue if in_shop else plain_dialogue)


def _difference(shop: Storefront, turns: list[Turn]) -> str | None:
    try:
        WebShopTasks(shop).replayed(turns)
    except ValueError as difference:
        return str(difference)
    return None
