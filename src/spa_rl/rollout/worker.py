"""The rollout loop: a policy samples many episodes at once, for exploration, PPO and evaluation."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.episode import Ending, Episode, Turn
from spa_rl.data.images import images_in
from spa_rl.envs.protocol import Env, TaskSet
from spa_rl.envs.replies import Reply
from spa_rl.rollout.engine import Answer, Codec, Completion, ContextFull, Engine, Request
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.secrets import hide
from spa_rl.runtime.seeds import derive_seed

_ATTEMPTS = 3


@dataclass(eq=False)
class _Rollout:
    """An episode in flight. The object itself is the episode's key in the engine."""

    start: Episode
    attempt: int = 1
    started: float = 0.0
    shown: float = 0.0
    env: Env | None = None
    observation: str = ""
    context_ids: list[int] = field(default_factory=list)
    over: bool = False

    def __post_init__(self) -> None:
        start = self.start
        self.episode = Episode(
            task=start.task, rollout=start.rollout, temperature=start.temperature, policy_version=start.policy_version
        )

    def end(self, ending: Ending) -> None:
        """What the environment has paid so far is kept, however the episode ends."""
        self.episode.ending = ending
        if ending != "harness_error":
            self.episode.outcome = math.fsum(turn.env_reward for turn in self.episode.turns)
        self.episode.seconds = time.monotonic() - self.started
        self.over = True
        if self.env:
            self.env.close()

    def abandon(self, *_: object) -> None:
        if self.env and not self.over:
            self.env.close()

    def fail(self, error: OSError) -> None:
        self.episode.error = hide(repr(error))
        self.end("harness_error")


class _AtOnce(Executor):
    """For steps that are quicker than a hand-over to a thread."""

    def submit(self, work: Callable[..., Any], /, *inputs: Any, **options: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(work(*inputs, **options))
        return done


@dataclass
class RolloutWorker:
    engine: Engine
    renderer: Codec
    tasks: TaskSet
    settings: RolloutConfig
    max_context: int
    top_p: float = 1.0
    top_k: int | None = None
    # Spent in environments. With threads, the steps' times add up to more than the clock's.
    environment_seconds: float = 0.0

    def rollout(self, starts: Iterable[Episode], seed: int) -> Generator[Episode, None, None]:
        """Take each episode to its end, and yield them as they end. The turns that one has already are replayed."""
        waiting = deque(_Rollout(start) for start in starts)
        threads = ThreadPoolExecutor(self.engine.capacity) if self.tasks.waits else _AtOnce()
        running: set[_Rollout] = set()
        stepping: dict[Future[None], _Rollout] = {}
        try:
            yield from self._run_all(waiting, running, stepping, seed, threads)
        except GeneratorExit:
            self._abandon(running, stepping)
            raise
        except BaseException:
            threads.shutdown(cancel_futures=True)
            for rollout in running:
                with suppress(UserError):
                    rollout.abandon()
            raise
        finally:
            threads.shutdown(wait=bool(stepping))

    def _abandon(self, running: set[_Rollout], stepping: dict[Future[None], _Rollout]) -> None:
        """The caller has enough. A slow step is not waited for, and its environment is closed when it returns."""
        while self.engine.collect():
            pass
        steps = {rollout: step for step, rollout in stepping.items()}
        stepping.clear()
        for rollout in running:
            self.engine.release(rollout)
            if rollout in steps:
                steps[rollout].add_done_callback(rollout.abandon)
            else:
                rollout.abandon()

    def _run_all(
        self,
        waiting: deque[_Rollout],
        running: set[_Rollout],
        stepping: dict[Future[None], _Rollout],
        seed: int,
        threads: Executor,
    ) -> Iterator[Episode]:
        """Each episode in flight is with its environment, ready for the engine, or in it."""
        ready: list[_Rollout] = []
        while waiting or running:
            while waiting and len(running) < self.engine.capacity:
                running.add(rollout := waiting.popleft())
                stepping[threads.submit(self._begin, rollout)] = rollout
            for step in [step for step in stepping if step.done()]:
                step.result()
                if not (rollout := stepping.pop(step)).over:
                    ready.append(rollout)
                    continue
                running.remove(rollout)
                self.engine.release(rollout)
                if rollout.episode.ending == "harness_error" and rollout.attempt < _ATTEMPTS:
                    waiting.append(_Rollout(rollout.start, rollout.attempt + 1))
                else:
                    yield rollout.episode
            if waiting and len(running) < self.engine.capacity:
                continue
            for rollout in ready:
                self.engine.submit(self._request(rollout, seed))
            ready = []
            completions = self.engine.collect()
            if not completions:
                wait(stepping, return_when=FIRST_COMPLETED)
            for key, completion in completions.items():
                assert isinstance(key, _Rollout)
                stepping[threads.submit(self._advance, key, completion)] = key

    def _begin(self, rollout: _Rollout) -> None:
        assert rollout.episode.task is not None
        rollout.started = time.monotonic()
        try:
            rollout.env = self.tasks.open(rollout.episode.task)
            rollout.episode.source = rollout.env.source
            rollout.episode.preamble = list(rollout.env.preamble)
            rollout.episode.tools = list(getattr(rollout.env, "tools", ()))
            observation = rollout.env.reset()
            self.environment_seconds += time.monotonic() - rollout.started
            self._show(rollout, observation)
        except OSError as error:
            rollout.fail(error)
        for turn in rollout.start.turns:
            if rollout.over:
                return
            if turn.observation != rollout.observation:
                raise UserError(
                    f"Task {rollout.start.task} answered the same replies in two ways. Seed it with the task."
                )
            self._advance(rollout, Completion(turn.reply_ids, turn.logprobs))

    def _show(self, rollout: _Rollout, observation: str) -> None:
        episode = rollout.episode
        episode.images.update(getattr(observation, "images", {}))
        rollout.observation = observation
        rollout.shown = time.monotonic()
        rollout.context_ids = self.renderer.context_ids(
            episode.turns, observation, episode.preamble, episode.images, episode.tools
        )
        if episode.images and not getattr(self.engine, "sees_images", False):
            raise UserError("The tasks have images, and the engine does not say `sees_images = True`.")
        if (length := episode.n_tokens + len(rollout.context_ids)) < self.max_context:
            return
        if episode.turns:
            rollout.end("context_full")
        else:
            # The agent has had no turn, so a score of 0 would not be its own.
            limit = f"model.max_context ({self.max_context})"
            rollout.fail(OSError(f"The prompt of task {episode.task} has {length} tokens, and fills {limit}. Raise it"))

    def _request(self, rollout: _Rollout, seed: int) -> Request:
        episode = rollout.episode
        prompt_ids = self.renderer.input_ids(episode) + rollout.context_ids
        return Request(
            key=rollout,
            prompt_ids=prompt_ids,
            max_tokens=min(self.settings.max_reply_tokens, self.max_context - len(prompt_ids)),
            stop_ids=self.renderer.stop_ids,
            temperature=episode.temperature,
            seed=derive_seed(seed, episode.task, episode.rollout, len(episode.turns)),
            top_p=self.top_p,
            top_k=self.top_k,
            images=images_in([*episode.texts_shown, rollout.observation], episode.images) if episode.images else (),
        )

    def _advance(self, rollout: _Rollout, completion: Answer) -> None:
        assert rollout.env
        if isinstance(completion, ContextFull) and rollout.episode.turns:
            return rollout.end("context_full")
        if isinstance(completion, OSError):
            return rollout.fail(completion)
        token_ids, logprobs = completion
        reply = self.renderer.reply_text(token_ids)
        started = time.monotonic()
        try:
            state = rollout.env.state
            step = rollout.env.step(Reply(self.renderer.reply_opening + reply, token_ids))
        except OSError as error:
            rollout.fail(error)
            return
        self.environment_seconds += time.monotonic() - started
        rollout.episode.turns.append(
            Turn(
                observation=rollout.observation,
                reply=reply,
                tool_results=list(getattr(rollout.observation, "tool_results", ())),
                state=state,
                context_ids=rollout.context_ids,
                reply_ids=token_ids,
                logprobs=logprobs,
                cut_off=token_ids[-1] not in self.renderer.stop_ids,
                seconds=time.monotonic() - rollout.shown,
                grounding=step.grounding,
                env_reward=step.reward,
            )
        )
        rollout.episode.last_observation = str(step.observation)
        rollout.episode.images.update(getattr(step.observation, "images", {}))
        rollout.episode.metrics |= step.metrics
        if step.success is not None:
            rollout.episode.success = step.success
        if step.done:
            rollout.episode.shortfalls = list(step.shortfalls)
            rollout.end("finished")
        elif len(rollout.episode.turns) == self.settings.max_turns:
            rollout.end("max_turns")
        else:
            self._show(rollout, step.observation)


def new_episodes(tasks: Iterable[int], temperature: float, policy_version: int = 0) -> list[Episode]:
    """One with no turns for each entry. A repeated task gets the next rollout number."""
    counts: Counter[int] = Counter()
    episodes = []
    for task in tasks:
        episodes.append(
            Episode(task=task, rollout=counts[task], temperature=temperature, policy_version=policy_version)
        )
        counts[task] += 1
    return episodes


def in_task_order(episodes: Iterable[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: (episode.task, episode.rollout))


def count_mishaps(episodes: Sequence[Episode]) -> Metrics:
    """How the episodes ended and what went wrong in them, with a warning where the user can act."""
    endings = dict(Counter(episode.ending for episode in episodes))
    turns = [turn for episode in episodes for turn in episode.turns]
    no_action = sum(turn.grounding.action is None for turn in turns if turn.grounding)
    cut_off = sum(turn.cut_off for turn in turns)
    if count := endings.get("context_full"):
        warn(f"{count} episodes outgrew model.max_context. Each ended there, with what it had earned so far.")
    if errors := [episode.error for episode in episodes if episode.error]:
        warn(f"{len(errors)} episodes failed {_ATTEMPTS} times in the harness and have no reward. First: {errors[0]}")
    if not any(episode.outcome for episode in episodes):
        warn(
            f"No episode earned a reward. Endings: {endings}. Of {len(turns)} replies, {no_action} held no action "
            f"and {cut_off} were cut off by rollout.max_reply_tokens or model.max_context."
        )
    return {"endings": endings, "replies": len(turns), "replies_without_action": no_action, "replies_cut_off": cut_off}
