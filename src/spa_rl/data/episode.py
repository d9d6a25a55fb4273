"""Turn and Episode: the one record that every stage reads and writes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, Field, InstanceOf

from spa_rl.data.chat import ChatMessage
from spa_rl.data.images import MARK, Image, Images, images_in, store_images, stored_images
from spa_rl.data.records import EPISODES_FILE, read_records
from spa_rl.data.tool_calls import Schema
from spa_rl.runtime.files import checked, write_records

Ending = Literal["finished", "max_turns", "context_full", "harness_error"]
PREVIOUS: Final = "previous"
# The turn before, an earlier turn by its number, or None.
Parent = Literal["previous"] | int | None
# The `rollout` of an expert's episode that joins a group.
EXPERT_ROLLOUT = -1
# 1, less the rounding in a sum such as ten times 0.1.
_FULL_REWARD = 1 - 1e-9


class Message(BaseModel, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Grounding(BaseModel):
    """How well one action fitted the page it was taken on. None means "does not apply"."""

    action: str | None
    action_type: str | None = None
    argument: str | None = None
    parseable: bool
    element_exists: bool | None = None
    button_clickable: bool | None = None
    page_loaded: bool | None = None
    state_changed: bool | None = None
    valid: bool
    score: float
    reason: str


class _Frozen(BaseModel, frozen=True):
    def changed(self, **fields: Any) -> Self:
        """Return a copy that has other values in these fields."""
        return self.model_copy(update=fields)


class Turn(_Frozen, frozen=True):
    """A turn is one observation and the model's reply to it, with the reply's tokens and its rewards.

    A turn is frozen. `turn.changed(reward=1.0)` returns a copy with another value.
    """

    observation: str
    reply: str
    # If the observation answers tool calls, its part for each. The model is shown them as the tool's messages.
    tool_results: list[str] = []
    # In a recorded dialogue: what the user said after those results. It is the end of the observation.
    after_results: str = ""
    # Equal for two turns of a task that start from the same state. The observation may hide part of that.
    state: str | None = None
    # The turn whose tokens this one extends. With no parent, it starts a new token sequence, which is called a row.
    parent: Parent = PREVIOUS
    # With no parent: the numbers of the earlier turns whose observations its context shows again.
    recalled: list[int] = []
    # For an agent program's call: the messages after the parent's reply, or all of them if there is no parent.
    messages: list[ChatMessage] = []
    # The tools of that call, if they are not the episode's.
    tools: list[Schema] | None = None
    # Why that call does not extend the one before it, if it does not.
    new_row: str = ""
    # Every token between the parent's reply and this one, the template's included.
    context_ids: list[int] = []
    # Exactly as sampled: with the end marker, unless the reply was cut off.
    reply_ids: list[int] = []
    # Empty where the sampler gave none that hold at its temperature. PPO then works them out.
    logprobs: list[float] = []
    # The RL rounds that the policy had trained for when it sampled this reply. None stands for the episode's version.
    policy_version: int | None = None
    cut_off: bool = False
    # False for an expert's reply that is only context, and for a reply that never reached the agent program.
    trained: bool = True
    # From showing the observation to the environment's answer.
    seconds: float = 0.0
    grounding: Grounding | None = None
    # What the environment paid for this step.
    env_reward: float = 0.0
    # The turn's credit, by whichever method.
    progress: float | None = None
    # What training sees: the credit, shaped by grounding.
    reward: float | None = None
    # The critic's, where the advantage has one.
    value: float | None = None
    # None if the episode was left out of the update. Where each token has its own advantage, this is their mean.
    advantage: float | None = None
    token_advantages: list[float] = []
    # In a run that has a teacher, for each token of the reply. The student's are the trainer's own, from the start of
    # the round, so that a sampler's rounding or age is not taken for a gap between the two.
    teacher_logprobs: list[float] = []
    student_logprobs: list[float] = []

    @property
    def credit(self) -> float | None:
        """The turn's part of the outcome. Files store it as `progress`."""
        return self.progress


class Episode(_Frozen, frozen=True):
    """An episode is one attempt at one task: a list of `turns`, and the `outcome` that the environment paid.

    The episode is the unit of reward, however many token sequences (rows) its turns make.
    It is frozen. `episode.changed(outcome=1.0)` returns a copy with another value.
    """

    version: Literal[1] = 1
    task: int | None
    rollout: int = 0
    # Which data set the task is from, where a run mixes several.
    source: str | None = None
    # Only in an evaluation: a name that alike tasks share, such as their product. Intervals resample whole clusters.
    cluster: str | None = None
    # The task's own messages before the first observation. They follow the recipe's.
    preamble: list[Message] = []
    # The schemas that the chat template shows.
    tools: list[Schema] = []
    turns: list[Turn] = []
    # What the last reply led to. No turn answers it.
    last_observation: str | None = None
    ending: Ending = "finished"
    # The sum of the environment's rewards. None for a harness error, and for an expert record.
    outcome: float | None = None
    # Whether it reached the goal, if the environment said so.
    success: bool | None = None
    # Why a finished episode earned less than it could, in the environment's words.
    shortfalls: list[str] = []
    # The environment's own, each as it last gave it.
    metrics: dict[str, float] = {}
    # What the environment keeps from the policy, and shows to a judge or to the teacher of self-distillation.
    hint: str | None = None
    # The judge's reason for its score.
    judgement: str | None = None
    error: str | None = None
    # An agent program's traceback or last output, if it crashed after a reply. The outcome is then a fixed one.
    crash: str | None = None
    temperature: float = 0.0
    # The RL rounds that the policy had trained for at the first turn. 0 is the SFT model.
    policy_version: int = 0
    seconds: float = 0.0
    # Those that its texts' marks name, by hash. A file of episodes has them in a folder beside it.
    images: dict[str, InstanceOf[Image]] = Field(default={}, exclude=True)

    def with_turn_values(self, **columns: Sequence[Any]) -> Self:
        """Return a copy whose turns have other values. Each keyword is a field, with a value for each turn."""
        by_turn = zip(self.turns, *columns.values(), strict=True)
        return self.changed(turns=[turn.changed(**dict(zip(columns, own, strict=True))) for turn, *own in by_turn])

    @property
    def rows(self) -> list[Self]:
        """Split the episode into token sequences, each as an episode of its own. Every turn is in exactly one."""
        starts = [number for number in range(len(self.turns)) if not number or self.parent_of(number) != number - 1]
        if len(starts) <= 1:
            return [self]
        return [self._row(start, end) for start, end in pairwise([*starts, len(self.turns)])]

    def parent_of(self, number: int) -> int | None:
        parent = self.turns[number].parent
        if parent == PREVIOUS:
            return number - 1 if number else None
        return parent

    def _row(self, start: int, end: int) -> Self:
        """The tokens of the first turn's ancestors become part of its context, so that they are not trained again."""
        path = [start]
        while (parent := self.parent_of(path[0])) is not None:
            path.insert(0, parent)
        ancestors = [self.turns[number] for number in path[:-1]]
        prefix = [token for turn in ancestors for token in turn.context_ids + turn.reply_ids]
        first = self.turns[start].changed(
            parent=PREVIOUS, recalled=[], context_ids=prefix + self.turns[start].context_ids
        )
        # The preamble gets the earlier observations, so that the row knows all the images that its tokens show.
        shown = [self.turns[number] for number in self.turns[path[0]].recalled] + ancestors
        preamble = self.preamble + [Message(role="user", content=turn.observation) for turn in shown]
        return self.changed(turns=[first, *self.turns[start + 1 : end]], preamble=preamble)

    @property
    def longest_row(self) -> int:
        """The most tokens that the model reads at once."""
        return max(row.n_tokens for row in self.rows)

    @property
    def turn_versions(self) -> list[int]:
        return [self.policy_version if turn.policy_version is None else turn.policy_version for turn in self.turns]

    @property
    def texts_shown(self) -> list[str]:
        return [*(message.content for message in self.preamble), *(turn.observation for turn in self.turns)]

    @property
    def images_shown(self) -> list[Image]:
        """The episode's images, in the order of their tokens."""
        return images_in(self.texts_shown, self.images)

    @property
    def token_ids(self) -> list[int]:
        """The tokens of all turns, joined. For an episode of one row, this is what the model saw."""
        return [token for turn in self.turns for token in turn.context_ids + turn.reply_ids]

    @property
    def logprobs(self) -> list[float]:
        """The log-probability of every reply token, under the policy that sampled it."""
        return [logprob for turn in self.turns for logprob in turn.logprobs]

    @property
    def reply_spans(self) -> list[range]:
        """Where each reply lies in `token_ids`."""
        spans = []
        end = 0
        for turn in self.turns:
            start = end + len(turn.context_ids)
            end = start + len(turn.reply_ids)
            spans.append(range(start, end))
        return spans

    @property
    def trained_spans(self) -> list[range]:
        return [span for span, turn in zip(self.reply_spans, self.turns, strict=True) if turn.trained]

    @property
    def n_tokens(self) -> int:
        return sum(len(turn.context_ids) + len(turn.reply_ids) for turn in self.turns)

    @property
    def n_reply_tokens(self) -> int:
        return sum(len(turn.reply_ids) for turn in self.turns)

    @property
    def step_rewards(self) -> list[float]:
        """The `reward` of each turn. These exist once credit has been assigned."""
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        assert len(rewards) == len(self.turns), "this episode has no credit yet"
        return rewards

    @property
    def task_key(self) -> Hashable:
        """The key by which episodes are grouped. A record with no id is known by its first page."""
        return self.turns[0].observation if self.task is None else self.task

    @property
    def succeeded(self) -> bool:
        """The environment's word or, without one, whether it finished with an outcome of 1 or more."""
        if self.success is not None:
            return self.success
        return self.ending == "finished" and (self.outcome or 0) >= _FULL_REWARD

    @property
    def trainable(self) -> bool:
        """False for a harness error, and for an episode with no turn."""
        return self.outcome is not None and bool(self.turns)


def rows_of(episodes: Iterable[Episode]) -> list[Episode]:
    return [row for episode in episodes for row in episode.rows]


def by_task(episodes: Iterable[Episode]) -> dict[Hashable, list[Episode]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.task_key].append(episode)
    return groups


def read_episodes(path: str | Path) -> list[Episode]:
    """Read the episodes of a stage's folder, such as a run's `eval`, or of a file in the same format."""
    file = Path(path) if Path(path).is_file() else Path(path) / EPISODES_FILE
    return with_images(list(read_records(file, partial(checked, Episode))), stored_images(file.parent))


def with_images(episodes: list[Episode], stored: Images) -> list[Episode]:
    """Give each episode those of the stored images that it shows."""

    def with_own(episode: Episode) -> Episode:
        hashes = MARK.findall("".join([*episode.texts_shown, episode.last_observation or ""]))
        return episode.changed(images={found: stored[found] for found in hashes if found in stored})

    return [with_own(episode) for episode in episodes] if stored else episodes


def _storing_images(folder: Path, episodes: Iterable[Episode]) -> Iterator[Episode]:
    for episode in episodes:
        store_images(folder, episode.images)
        yield episode


def write_episodes(folder: Path, episodes: Iterable[Episode]) -> None:
    write_records(folder / EPISODES_FILE, _storing_images(folder, episodes))


def append_episodes(folder: Path, episodes: Iterable[Episode]) -> None:
    write_records(folder / EPISODES_FILE, _storing_images(folder, episodes), "a")
