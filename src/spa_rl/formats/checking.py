"""`spa-rl data check`: what a file holds, read as a run would read it."""

from collections import Counter
from pathlib import Path
from typing import Any

from spa_rl.envs.verifiable.task_files import is_task, read_task
from spa_rl.envs.webshop import dialogue
from spa_rl.envs.webshop.actions import well_formed
from spa_rl.envs.webshop.storefront import Storefront
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.episode import Turn
from spa_rl.errors import UserError
from spa_rl.formats.dialogues import Recorded
from spa_rl.formats.experts import plain_dialogue, recorded_turns
from spa_rl.formats.manual import is_training_file, training_episodes
from spa_rl.records import read_records

_MOST_NAMED = 20


def check_file(path: Path, skip_bad: bool, shop: Storefront | None) -> dict[str, Any]:
    counts = Counter(records=0, episodes=0, tasks=0, actions=0, malformed_actions=0, empty_replies=0, with_reward=0)
    sources: Counter[str] = Counter()
    skipped: list[str] = []
    mismatches: list[str] = []
    for entries in read_records(path, _entries, skipped if skip_bad else None):
        for entry in entries:
            counts["records"] += 1
            if isinstance(entry, str):
                counts["tasks"] += 1
                sources[entry] += 1
                continue
            turns, reward = entry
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
    figures: dict[str, Any] = {**counts, "records": counts["records"] + len(skipped), "dropped": len(skipped)}
    if shop:
        figures |= {"not_matching_shop": counts["not_matching_shop"], "mismatches": mismatches}
    return figures | {"sources": dict(sources), "bad_records": skipped[:_MOST_NAMED]}


def _entries(value: dict[str, Any]) -> list[str | tuple[list[Turn], float | None]]:
    """A task's source, or an episode's turns and reward. The manual's step 12 holds all its episodes in one record."""
    if is_training_file(value):
        return [(episode.turns, None) for episode in training_episodes(value)]
    if is_task(value):
        return [read_task(value).data_source]
    record = Recorded.model_validate(value)
    return [(_turns_of(record), record.agent_final_reward)]


def _turns_of(record: Recorded) -> list[Turn]:
    """In the shop's live form, if the dialogue is with the shop."""
    in_shop = any(dialogue.instruction_on(said.text.strip()) is not None for said in record.said)
    return recorded_turns(record, dialogue.read_dialogue if in_shop else plain_dialogue)


def _difference(shop: Storefront, turns: list[Turn]) -> str | None:
    try:
        WebShopTasks(shop).replayed(turns)
    except ValueError as difference:
        return str(difference)
    return None
