"""The SPA-RL manual's files, in and out.

They hold text. Ours also hold what text loses, under `sampled` and `grounding_checks`, so that the next step
trains on the very tokens that were sampled. A file without those keys is read all the same.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from spa_rl.envs.webshop.dialogue import find_episode, instruction_on, spoken_texts
from spa_rl.episode import Ending, Episode, Grounding, Message, Turn
from spa_rl.errors import UserError
from spa_rl.files import read_json, stream_records, validate
from spa_rl.formats.experts import Utterance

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

    @classmethod
    def of(cls, episode: Episode) -> "Sampled | None":
        if not episode.temperature:
            return None
        ids, logprobs = [turn.reply_ids for turn in episode.turns], [turn.logprobs for turn in episode.turns]
        return cls(temperature=episode.temperature, ending=episode.ending, ids=ids, logprobs=logprobs)


class Record(_Finite):
    """An episode as steps 8 to 11 write it."""

    id: int | str | None = None
    iteration: int = 0
    conversations: list[Utterance] = []
    agent_conversations: list[Message] = []
    agent_final_reward: float | None = None
    success: bool | None = None
    path: Any = None
    turn_values: list[float] = []
    grounding_checks: list[Grounding] | None = None
    available_actions: list[str] | None = None
    sampled: Sampled | None = None

    @property
    def messages(self) -> list[Message]:
        return self.agent_conversations or [said.message for said in self.conversations]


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


def read_dialogues(path: Path) -> Iterator[Dialogue]:
    for number, record in enumerate(stream_records(path, Record), 1):
        yield _dialogue(record, f"{path}, record {number}")


def _dialogue(record: Record, place: str) -> Dialogue:
    try:
        if not record.messages:
            raise ValueError("it has neither conversations nor agent_conversations")
        pages, replies = spoken_texts(record.messages)
    except ValueError as error:
        raise UserError(f"{place}: {error}. Correct or remove it.") from error
    has_preamble = bool(replies) and replies[0].lower() in ("ok", "ok.") and instruction_on(pages[0]) is None
    start = max(find_episode(pages, replies) or 0, has_preamble)
    turns = [Turn(observation=page, reply=reply) for page, reply in zip(pages[start:], replies[start:], strict=False)]

    checks = record.grounding_checks or []
    if len(checks) in (len(turns), len(replies)):
        for turn, check in zip(reversed(turns), reversed(checks), strict=False):
            turn.grounding = check
    elif checks:
        raise UserError(f"{place} has {len(checks)} grounding_checks for {len(turns)} actions. Correct or remove them.")
    # The manual paid an unfinished episode what it might have earned. Ours pays for a purchase alone.
    outcome = 0.0 if record.success is False and record.agent_final_reward else record.agent_final_reward
    number = re.search(r"\d+$", str(record.id))
    episode = Episode(
        task=number and int(number[0]), rollout=record.iteration, turns=turns, outcome=outcome, temperature=1
    )
    # A record whose turns were edited is read from its text.
    if (sampled := record.sampled) and len(sampled.ids) == len(sampled.logprobs) == len(turns):
        episode.temperature, episode.ending = sampled.temperature, sampled.ending
        for turn, ids, logprobs in zip(turns, sampled.ids, sampled.logprobs, strict=True):
            turn.reply_ids, turn.logprobs = ids, logprobs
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


def turn_list(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"from": "human" if message.role == "user" else "gpt", "value": message.content} for message in messages]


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


def read_training_file(path: Path) -> list[Episode]:
    data = validate(_TrainingFile, read_json(path), str(path))
    nothing = [None] * len(data.prompt)
    columns = (data.prompt, data.response, data.reward, data.id or nothing, data.sampled or nothing)
    if len(set(map(len, columns))) > 1:
        raise UserError(f"The arrays of {path} differ in length. Run step 12 again.")
    episodes = []
    for number, (prompts, responses, rewards, task, sampled) in enumerate(zip(*columns, strict=True), 1):
        place = f"{path}, episode {number}"
        if not len(prompts) == len(responses) == len(rewards):
            raise UserError(f"{place} needs one response and one reward for each prompt. Run step 12 again.")
        messages = _without_markup(prompts, responses, place)
        dialogue = _dialogue(Record(id=task, agent_conversations=messages, sampled=sampled), place)
        if not dialogue.episode.turns:
            raise UserError(f"{place} has no action. Remove it.")
        for turn, reward in zip(dialogue.episode.turns, rewards[dialogue.n_earlier :], strict=True):
            turn.reward = reward
        episodes.append(dialogue.episode)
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
    raise UserError(f"{place} has a turn that is not in the qwen3 or llama3 template. Run step 12 again.")


def _between(before: str, text: str, after: str) -> str | None:
    return text[len(before) : -len(after)] if text.startswith(before) and text.endswith(after) else None
