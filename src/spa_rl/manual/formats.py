"""The SPA-RL manual's files, in and out.

They hold text. Ours also hold what text loses, under `sampled` and `grounding_checks`, so that the next step
trains on the very tokens that were sampled. A file without those keys is read all the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from spa_rl.data.dialogues import Recorded, is_acknowledgement, spoken_texts, turn_list
from spa_rl.data.episode import Ending, Episode, Grounding, Message, Turn
from spa_rl.data.records import EPISODES_FILE, read_records, skipping
from spa_rl.envs.grounding import unparseable
from spa_rl.envs.webshop.dialogue import find_episode, instruction_on
from spa_rl.eval.compare import Evaluation
from spa_rl.eval.metrics import metrics_with_sources
from spa_rl.runtime.console import warn

Template = Literal["qwen3", "llama3"]

# The text before and after a prompt, and before and after a response.
_MARKUP: dict[Template, tuple[str, str, str, str]] = {
    "qwen3": ("<|im_start|>user\n", "<|im_end|>\n", "<|im_start|>assistant\n", "<|im_end|>\n"),
    "llama3": ("<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>", "", "<|eot_id|>"),
}
# Older files end each llama3 prompt with this.
_LLAMA3_CUE = "<|start_header_id|>assistant<|end_header_id|>\n\n"
_SPEAKERS: tuple[Literal["user", "assistant"], ...] = ("user", "assistant")
_ENDINGS = {"finished": "success", "max_turns": "max_steps"}


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Sampled(_Finite):
    temperature: float
    ending: Ending
    # For each of the episode's own turns.
    ids: list[list[int]]
    logprobs: list[list[float]]
    # Absent from older files.
    states: list[str | None] = []

    @classmethod
    def of(cls, episode: Episode) -> "Sampled | None":
        if not episode.temperature:
            return None
        ids = [turn.reply_ids for turn in episode.turns]
        logprobs = [turn.logprobs for turn in episode.turns]
        return cls(
            temperature=episode.temperature,
            ending=episode.ending,
            ids=ids,
            logprobs=logprobs,
            states=[turn.state for turn in episode.turns],
        )


class Record(Recorded):
    """An episode as steps 8 to 11 write it."""

    iteration: int = 0
    success: bool | None = None
    path: Any = None
    turn_values: list[float] = Field([])
    grounding_checks: list[Grounding] | None = None
    available_actions: list[str] | None = None
    sampled: Sampled | None = None


@dataclass
class Dialogue:
    """A record, and its episode apart from the preamble and any examples."""

    record: Record
    preamble: list[Message]
    episode: Episode
    # Assistant messages before the episode's own.
    n_earlier: int

    @property
    def paid_without_buying(self) -> bool:
        return self.record.success is False and bool(self.record.agent_final_reward)


def read_dialogues(path: Path, skip_bad: bool = False) -> list[Dialogue]:
    with skipping(skip_bad) as skipped:
        return list(read_records(path, lambda value: _dialogue(Record.model_validate(value)), skipped))


def _dialogue(record: Record) -> Dialogue:
    pages, replies = spoken_texts(record.messages)
    has_preamble = bool(replies) and is_acknowledgement(replies[0]) and instruction_on(pages[0]) is None
    start = max(find_episode(pages, replies) or 0, has_preamble)
    turns = [Turn(observation=page, reply=reply) for page, reply in zip(pages[start:], replies[start:], strict=False)]

    checks = record.grounding_checks or []
    if len(checks) in (len(turns), len(replies)):
        own_checks = checks[len(checks) - len(turns) :]
        turns = [turn.changed(grounding=check) for turn, check in zip(turns, own_checks, strict=True)]
    elif checks:
        raise ValueError(f"it has {len(checks)} grounding_checks for {len(turns)} actions")
    # The manual paid an unfinished episode what it might have earned. Ours pays for a purchase alone.
    outcome = 0.0 if record.success is False and record.agent_final_reward else record.agent_final_reward
    episode = Episode(task=record.task, rollout=record.iteration, turns=turns, outcome=outcome, temperature=1)
    # A record whose turns were edited is read from its text.
    if (sampled := record.sampled) and len(sampled.ids) == len(sampled.logprobs) == len(turns):
        states = sampled.states if len(sampled.states) == len(turns) else [None] * len(turns)
        episode = episode.with_turn_values(reply_ids=sampled.ids, logprobs=sampled.logprobs, state=states)
        episode = episode.changed(temperature=sampled.temperature, ending=sampled.ending)
    preamble = (
        [Message(role="user", content=pages[0]), Message(role="assistant", content=replies[0])] if has_preamble else []
    )
    return Dialogue(record, preamble, episode, start)


def messages_of(preamble: Sequence[Message], episode: Episode, closing_page: bool = False) -> list[Message]:
    """Alternating, the user's first, as the manual's turn lists do."""
    messages = [message for message in preamble if message.role != "system"]
    for turn in episode.turns:
        messages += [Message(role="user", content=turn.observation), Message(role="assistant", content=turn.reply)]
    if closing_page and episode.last_observation is not None:
        messages.append(Message(role="user", content=episode.last_observation))
    return messages


def extras(episode: Episode) -> dict[str, Any]:
    checks = [turn.grounding.model_dump() for turn in episode.turns if turn.grounding]
    sampled = Sampled.of(episode) if all(turn.reply_ids for turn in episode.turns) else None
    return ({"grounding_checks": checks} if checks else {}) | ({"sampled": sampled.model_dump()} if sampled else {})


def explored_record(preamble: Sequence[Message], episode: Episode) -> dict[str, Any]:
    """An entry of step 8's `webshop_traj_<k>.json`."""
    return {
        "id": episode.task,
        "iteration": episode.rollout,
        "agent_conversations": [message.model_dump() for message in messages_of(preamble, episode, closing_page=True)],
        "agent_final_reward": episode.outcome,
        "success": episode.ending == "finished",
        "time": episode.seconds,
        **extras(episode),
    }


def evaluated_record(preamble: Sequence[Message], episode: Episode) -> dict[str, Any]:
    """An evaluation's `<task id>.json`."""
    checks = [turn.grounding for turn in episode.turns if turn.grounding]
    return {
        "conversations": turn_list(messages_of(preamble, episode, closing_page=True)),
        "meta": {
            "steps": len(episode.turns),
            "reward": episode.outcome,
            "finished": episode.ending != "harness_error",
            "success": episode.ending == "finished",
            "terminate_reason": _ENDINGS.get(episode.ending, episode.ending),
            "error": episode.error,
            "grounding_checks": [check.model_dump() for check in checks],
            "invalid_action_count": sum(not check.valid for check in checks),
            "step_times": [turn.seconds for turn in episode.turns],
            "total_time": episode.seconds,
        },
    }


class _Meta(_Finite):
    reward: float | None
    success: bool
    terminate_reason: str | None = None
    grounding_checks: list[Grounding] = []
    total_time: float = 0.0


def read_evaluation(folder: Path) -> list[Episode]:
    """The files of an evaluation by the manual's own code, scored as we score."""

    def episode_of(value: dict[str, Any]) -> Episode:
        meta = _Meta.model_validate(value.get("meta"))
        episode = _dialogue(Record.model_validate(value)).episode
        # It has no check for a reply without an action.
        checks = iter(meta.grounding_checks)
        groundings = []
        for turn in episode.turns:
            checked = "Action: " in turn.reply or len(meta.grounding_checks) == len(episode.turns)
            groundings.append((next(checks, None) if checked else None) or unparseable(None))
        return episode.with_turn_values(grounding=groundings).changed(
            ending="finished" if meta.success else "max_turns",
            seconds=meta.total_time,
            outcome=meta.reward if meta.success else 0.0,
        )

    return [
        episode.changed(task=int(path.stem))
        for path in folder.glob("*.json")
        if path.stem.isdecimal()
        for episode in read_records(path, episode_of)
    ]


class _TrainingFile(_Finite):
    """Step 12's parallel arrays, indexed by episode and then turn."""

    prompt: list[list[str]] = Field(min_length=1)
    response: list[list[str]]
    reward: list[list[float]]
    id: list[int | None] | None = None
    sampled: list[Sampled | None] | None = None


def training_file(dialogues: Sequence[Dialogue], template: Template) -> dict[str, list[Any]]:
    """A preamble stays as turn 0, with reward 0. PPO does not train on it."""
    before_prompt, after_prompt, before_response, after_response = _MARKUP[template]
    columns: dict[str, list[Any]] = {"prompt": [], "response": [], "reward": [], "id": [], "sampled": []}
    for dialogue in dialogues:
        episode = dialogue.episode
        texts = [message.content for message in messages_of(dialogue.preamble, episode)]
        columns["prompt"].append([before_prompt + text + after_prompt for text in texts[::2]])
        columns["response"].append([before_response + text + after_response for text in texts[1::2]])
        columns["reward"].append([0.0] * bool(dialogue.preamble) + episode.step_rewards)
        columns["id"].append(episode.task)
        columns["sampled"].append(extras(episode).get("sampled"))
    return columns


def is_training_file(value: dict[str, Any]) -> bool:
    return all(isinstance(value.get(key), list) for key in ("prompt", "response", "reward"))


def read_training_file(path: Path) -> list[Episode]:
    """Read the episodes of the manual's training file, in which one record may hold them all."""
    return [episode for episodes in read_records(path, training_episodes, longest=math.inf) for episode in episodes]


def training_episodes(value: dict[str, Any]) -> list[Episode]:
    if is_training_file(value) and all(isinstance(text, str) for text in value["prompt"]):
        # SPA-RL also has a flattened layout, with a record for each episode.
        value = {key: [column] for key, column in value.items()}
    data = _TrainingFile.model_validate(value)
    nothing = [None] * len(data.prompt)
    columns = (data.prompt, data.response, data.reward, data.id or nothing, data.sampled or nothing)
    if len(set(map(len, columns))) > 1:
        raise ValueError("its arrays differ in length")
    episodes = []
    for number, (prompts, responses, rewards, task, sampled) in enumerate(zip(*columns, strict=True), 1):
        place = f"episode {number}"
        if not len(prompts) == len(responses) == len(rewards):
            raise ValueError(f"{place} needs one response and one reward for each prompt")
        messages = [message.model_dump() for message in _without_markup(prompts, responses, place)]
        dialogue = _dialogue(Record.model_validate({"id": task, "messages": messages, "sampled": sampled}))
        if not dialogue.episode.turns:
            raise ValueError(f"{place} has no action")
        episodes.append(dialogue.episode.with_turn_values(reward=rewards[dialogue.n_earlier :]))
    return episodes


def _without_markup(prompts: list[str], responses: list[str], place: str) -> list[Message]:
    for before_prompt, after_prompt, before_response, after_response in _MARKUP.values():
        pages = [_between(before_prompt, text.removesuffix(_LLAMA3_CUE), after_prompt) for text in prompts]
        replies = [_between(before_response, text, after_response) for text in responses]
        if None not in pages + replies:
            pairs = zip(pages, replies, strict=True)
            return [
                Message(role=role, content=text or "")
                for pair in pairs
                for role, text in zip(_SPEAKERS, pair, strict=True)
            ]
    raise ValueError(f"{place} has a turn that is not in the qwen3 or llama3 template")


def _between(before: str, text: str, after: str) -> str | None:
    return text[len(before) : -len(after)] if text.startswith(before) and text.endswith(after) else None


def read_any_evaluation(folder: Path) -> Evaluation:
    """Read an evaluation that spa-rl or the manual's own code wrote."""
    if (folder / EPISODES_FILE).exists() or not any(path.stem.isdecimal() for path in folder.glob("*.json")):
        return Evaluation.read(folder)
    episodes = read_evaluation(folder)
    warn(f"{folder} was written by the manual's own code. Its episodes with no purchase count as 0.")
    return Evaluation(folder, metrics_with_sources(episodes, in_shop=True), episodes, identified=False)
