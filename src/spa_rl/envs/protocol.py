"""The protocols through which the rollout loop and the trainers use tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from spa_rl.data.episode import Grounding, Message, Turn


@dataclass(frozen=True)
class Step:
    observation: str
    grounding: Grounding | None = None
    # For this step. An episode's outcome is their sum.
    reward: float = 0.0
    done: bool = False
    # Why an episode that is done earned less than it could.
    shortfalls: Sequence[str] = ()
    # Whether it reached the goal, where the reward does not tell.
    success: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)


class Env(Protocol):
    """An environment plays one episode: `reset` gives the first observation, and `step` answers each reply.

    It raises `OSError` for a failure that is not the agent's.

    It may have `tools`, a list of schemas for the chat template to show, and `max_turns`, a limit of its own.
    It may have a `hint`, which is read after each step, and is never shown to the policy.
    """

    @property
    def state(self) -> str:
        """Equal for two episodes of a task that stand at the same point."""

    @property
    def source(self) -> str | None:
        """The data set that the task is from, if there are several."""

    @property
    def preamble(self) -> Sequence[Message]:
        """The task's own messages before the first observation."""

    def reset(self) -> str: ...

    def step(self, reply: str) -> Step: ...

    def close(self) -> None:
        """Called once, however the episode ended. It does not raise."""


class TaskSet(Protocol):
    """A task set holds tasks that are numbered from 0. `open(task)` makes the environment for one episode.

    If only some of its tasks wait, it has a method `waits_on(task)` that says which.
    If an agent program plays its tasks, it has `start_agent(task)`, which the rollout loop calls in place of `open`.
    If a one-turn task's reward is slow, `grades_later(task)` returns "singly" or "groups". Its `step` then pays 0, and
    `grade_replies(task, replies)` is called afterwards, from another thread.
    """

    @property
    def identity(self) -> dict[str, str]:
        """Return the values that must be equal for two results to be comparable."""

    @property
    def rules(self) -> str:
        """The first user message, unless the recipe has its own. It may be empty."""

    @property
    def stock_phrases(self) -> Sequence[str]:
        """Fixed text of pages and replies. A tokenizer built for these tasks keeps each whole."""

    @property
    def passage_patterns(self) -> Sequence[str]:
        """Regular expressions for text that recurs word for word, and that such a tokenizer may make one token."""

    @property
    def waits(self) -> bool:
        """Whether a step waits for something outside this process. Steps then run in threads, beside the sampling."""

    def __len__(self) -> int: ...

    def open(self, task: int) -> Env: ...

    def read_dialogue(self, messages: list[Message]) -> list[Turn]:
        """A recorded dialogue's real turns, in the live form. `ValueError` if it has none."""

    def tasks_matching(self, first_observation: str) -> Sequence[int] | None:
        """The tasks that a recorded dialogue with this opening could belong to. None if an opening does not tell."""
