"""An attempt at an episode, with its environment and the turns that it has so far."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass

from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.context import Codec, next_context
from spa_rl.data.episode import Ending, Episode, Turn
from spa_rl.data.images import images_in
from spa_rl.data.tool_formats import HERMES
from spa_rl.envs.protocol import Env, TaskSet
from spa_rl.envs.replies import Reply
from spa_rl.rollout.engine import Answer, Completion, ContextFull, Request
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.secrets import hide
from spa_rl.runtime.seeds import derive_seed


@dataclass
class RolloutSetup:
    """The objects that all the attempts of a worker share."""

    renderer: Codec
    tasks: TaskSet
    settings: RolloutConfig
    max_context: int


class Attempt:
    """`begin` and `step` call the environment, and may run in any thread. Only one of them runs at a time."""

    def __init__(self, setup: RolloutSetup, start: Episode, seed: int, version: int) -> None:
        """The turns that `start` has already are replayed."""
        self._setup = setup
        self._start = start
        self._seed = seed
        self._env: Env | None = None
        self._prompt_ids: list[int] = []
        self._max_reply_tokens = setup.settings.max_reply_tokens
        self.episode = Episode(
            task=start.task, rollout=start.rollout, temperature=start.temperature, policy_version=version
        )
        self.is_over = False
        self.environment_seconds = 0.0

    @property
    def starts_a_row(self) -> bool:
        """Whether the next prompt does not extend the last one."""
        return self._context.parent is None

    def begin(self) -> None:
        assert self.episode.task is not None
        self._started = time.monotonic()
        try:
            env = self._env = self._setup.tasks.open(self.episode.task)
            tools = list(getattr(env, "tools", ()))
            self.episode = self.episode.changed(source=env.source, preamble=list(env.preamble), tools=tools)
            observation = env.reset()
            self.environment_seconds += time.monotonic() - self._started
            self._show(observation)
        except OSError as error:
            self._fail(error)
        for turn in self._start.turns:
            if self.is_over:
                return
            if turn.observation != self._observation:
                raise UserError(
                    f"Task {self._start.task} gave different results for the same replies. "
                    "Seed the environment's randomness with the task."
                )
            self.step(Completion(turn.reply_ids, turn.logprobs), turn.policy_version)

    def request(self, key: object, top_p: float, top_k: int | None) -> Request:
        """Return the request for the next reply."""
        episode = self.episode
        setup = self._setup
        images = []
        if episode.images:
            waiting = Turn(observation=self._observation, reply="", **self._context._asdict())
            row = episode.changed(turns=[*episode.turns, waiting]).rows[-1]
            images = images_in(row.texts_shown, episode.images)
        return Request(
            key=key,
            prompt_ids=self._prompt_ids,
            max_tokens=min(self._max_reply_tokens, setup.max_context - len(self._prompt_ids)),
            stop_ids=setup.renderer.stop_ids,
            temperature=episode.temperature,
            seed=derive_seed(self._seed, episode.task, episode.rollout, len(episode.turns)),
            top_p=top_p,
            top_k=top_k,
            images=images,
        )

    def step(self, answer: Answer, version: int | None) -> None:
        """Play the engine's answer, which that version of the policy has sampled."""
        assert self._env
        if isinstance(answer, ContextFull) and self.episode.turns:
            return self._end("context_full")
        if isinstance(answer, OSError):
            return self._fail(answer)
        renderer = self._setup.renderer
        token_ids, logprobs = answer
        reply = renderer.reply_text(token_ids)
        tool_format = renderer.tool_format if self.episode.tools else HERMES
        started = time.monotonic()
        try:
            state = self._env.state
            step = self._env.step(Reply(renderer.reply_opening + reply, token_ids, tool_format))
        except OSError as error:
            return self._fail(error)
        self.environment_seconds += time.monotonic() - started
        turn = Turn(
            observation=self._observation,
            reply=reply,
            tool_results=list(getattr(self._observation, "tool_results", ())),
            state=state,
            **self._context._asdict(),
            reply_ids=token_ids,
            logprobs=logprobs,
            policy_version=version,
            cut_off=token_ids[-1] not in renderer.stop_ids,
            seconds=time.monotonic() - self._shown_at,
            grounding=step.grounding,
            env_reward=step.reward,
        )
        episode = self.episode
        is_first_sampled = len(episode.turns) == len(self._start.turns)
        self.episode = episode.changed(
            turns=[*episode.turns, turn],
            policy_version=version if is_first_sampled else episode.policy_version,
            last_observation=str(step.observation),
            images=episode.images | getattr(step.observation, "images", {}),
            metrics=episode.metrics | dict(step.metrics),
            success=episode.success if step.success is None else step.success,
            shortfalls=list(step.shortfalls) if step.done else [],
        )
        try:
            self.episode = self.episode.changed(hint=getattr(self._env, "hint", None))
        except OSError as error:
            return self._fail(error)
        if step.done:
            self._end("finished")
        elif len(self.episode.turns) == getattr(self._env, "max_turns", self._setup.settings.max_turns):
            self._end("max_turns")
        else:
            self._prompt_ids = self._prompt_ids + renderer.as_input(token_ids)
            self._show(step.observation)

    def interrupt(self) -> None:
        """Make a `begin` or `step` that waits in another thread return soon, if that is possible."""

    def abandon(self) -> None:
        """Close the environment of an attempt that will not be finished."""
        if not self.is_over:
            self.is_over = True
            with suppress(UserError):
                self._close()

    def _close(self) -> None:
        if self._env:
            self._env.close()

    def _show(self, observation: str) -> None:
        setup = self._setup
        if images := getattr(observation, "images", None):
            self.episode = self.episode.changed(images=self.episode.images | images)
        self._observation = observation
        self._shown_at = time.monotonic()
        self._context = next_context(setup.renderer, self.episode, observation, setup.settings.history_turns)
        self._prompt_ids = ([] if self.starts_a_row else self._prompt_ids) + self._context.context_ids
        length = len(self._prompt_ids)
        if length < setup.max_context:
            return
        if self.episode.turns:
            self._end("context_full")
        else:
            # The agent has had no turn, so a score of 0 would not be its own.
            limit = f"model.max_context ({setup.max_context})"
            task = self.episode.task
            self._fail(OSError(f"The prompt of task {task} has {length} tokens, and fills {limit}. Raise it"))

    def _fail(self, error: OSError) -> None:
        self.episode = self.episode.changed(error=hide(repr(error)))
        self._end("harness_error")

    def _end(self, ending: Ending) -> None:
        """End the episode, and keep what the environment has paid so far."""
        outcome = None if ending == "harness_error" else math.fsum(turn.env_reward for turn in self.episode.turns)
        self.episode = self.episode.changed(ending=ending, outcome=outcome, seconds=time.monotonic() - self._started)
        self.is_over = True
        self._close()
