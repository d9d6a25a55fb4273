"""The rollout loop: one engine plays many episodes at once, for exploration, RL and evaluation."""

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.context import Codec
from spa_rl.data.episode import Episode
from spa_rl.envs.protocol import TaskSet
from spa_rl.rollout.agent_attempt import AgentAttempt
from spa_rl.rollout.attempt import Attempt, RolloutSetup
from spa_rl.rollout.engine import Engine
from spa_rl.rollout.scoring import Scorer
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import STOP_ASKED, UserError
from spa_rl.runtime.log import Metrics

_MOST_ATTEMPTS = 3


@dataclass(eq=False)
class Job:
    """Episodes to play. The worker adds each one to `episodes` when it ends."""

    starts: Sequence[Episode]
    seed: int
    episodes: list[Episode] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return len(self.episodes) == len(self.starts)

    @cached_property
    def rollouts_by_task(self) -> Counter[int | None]:
        return Counter(start.task for start in self.starts)


@dataclass(eq=False)
class _Rollout:
    job: Job
    start: Episode
    n_attempts: int = 0
    attempt: Attempt = field(init=False)
    # Names the rollout in the engine. A new key tells the engine that nothing of the last prompt may be reused.
    key: Hashable = field(default_factory=object)


class Worker(ABC):
    """Plays jobs, in this process or on other nodes. One thread makes all the calls, except `wake`."""

    def __init__(self) -> None:
        self.top_p = 1.0
        self.top_k: int | None = None
        # The version of the policy that the engine has.
        self.version = 0
        # With threads, the times of the environments' steps add up to more than the clock's.
        self.environment_seconds = 0.0
        # The seconds of the idle spells that have ended, and the start of the one under way. They change together.
        self._idle: tuple[float, float | None] = 0.0, None
        self._news = threading.Event()

    @property
    def idle_seconds(self) -> float:
        """The time for which the worker has had no episode to play. Any thread may ask."""
        seconds, since = self._idle
        return seconds if since is None else seconds + time.monotonic() - since

    def rollout(self, starts: Iterable[Episode], seed: int) -> Iterator[Episode]:
        """Play each episode to its end, and yield the episodes as they end."""
        job = Job(list(starts), seed)
        self.start(job)
        try:
            for number in range(len(job.starts)):
                while len(job.episodes) <= number:
                    self.advance()
                yield job.episodes[number]
        finally:
            if not job.is_done:
                self.close()

    def is_asked_to_stop(self) -> bool:
        return STOP_ASKED.is_set()

    def wake(self) -> None:
        """Make `advance` return, if it is waiting for something to do."""
        self._news.set()

    @abstractmethod
    def start(self, job: Job, first: bool = False) -> None:
        """Add a job. With `first`, its episodes go ahead of all those that have not begun."""

    @abstractmethod
    def advance(self) -> None:
        """Do the next piece of work. If there is none yet, wait for an environment's step or for `wake`."""

    @abstractmethod
    def finish_replies(self) -> None:
        """Let the engine finish the replies that it has begun. The episodes stay in flight."""

    @abstractmethod
    def change_weights(self, version: int, load: Callable[[int], None]) -> None:
        """Give the engine new weights between turns, so that one version samples each whole reply."""

    @abstractmethod
    def close(self) -> None:
        """Give up all episodes in flight."""

    def _set_idle(self, is_idle: bool) -> None:
        self._idle = self.idle_seconds, time.monotonic() if is_idle else None


class RolloutWorker(Worker):
    """Plays in this process. Each episode in flight is with its environment, ready for the engine, or in the engine."""

    def __init__(
        self,
        engine: Engine,
        renderer: Codec,
        tasks: TaskSet,
        settings: RolloutConfig,
        max_context: int,
        scorer: Scorer | None = None,
    ) -> None:
        super().__init__()
        self.engine = engine
        self._setup = RolloutSetup(renderer, tasks, settings, max_context)
        self._new_attempt = AgentAttempt if hasattr(tasks, "start_agent") else Attempt
        self._threads = ThreadPoolExecutor(engine.capacity)
        self._waits_on = getattr(tasks, "waits_on", lambda task: tasks.waits)
        self._waiting: deque[_Rollout] = deque()
        self._running: set[_Rollout] = set()
        self._stepping: dict[Future[Any], _Rollout] = {}
        self._ready: list[_Rollout] = []
        self._in_engine: dict[Hashable, _Rollout] = {}
        self._scorer = scorer
        # Episodes that have ended, and wait for the rest of their group or for their reward.
        self._unscored: dict[tuple[Job, int | None], list[Episode]] = {}
        self._scoring: dict[Future[list[Episode]], Job] = {}

    def start(self, job: Job, first: bool = False) -> None:
        rollouts = [_Rollout(job, start) for start in job.starts]
        if first:
            self._waiting.extendleft(reversed(rollouts))
        else:
            self._waiting.extend(rollouts)

    def advance(self) -> None:
        while self._waiting and len(self._running) < self.engine.capacity:
            rollout = self._waiting.popleft()
            rollout.n_attempts += 1
            rollout.attempt = self._new_attempt(self._setup, rollout.start, rollout.job.seed, self.version)
            self._running.add(rollout)
            self._call_environment(rollout, rollout.attempt.begin)
        if self._take_finished_steps() | self._take_scores():
            return
        self._submit_requests()
        if self._in_engine:
            self._collect_replies()
            return
        self._set_idle(not (self._running or self._scoring))
        self._news.wait()
        self._news.clear()
        self._set_idle(False)

    def finish_replies(self) -> None:
        while self._in_engine:
            self._collect_replies()

    def change_weights(self, version: int, load: Callable[[int], None]) -> None:
        self.finish_replies()
        for rollout in self._running:
            self._release(rollout)  # Its cached keys and values came from the old weights.
        load(version)
        self.version = version

    def close(self) -> None:
        """Environments are closed once the steps under way have returned."""
        for rollout in self._running:
            rollout.attempt.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for rollout in self._running:
            rollout.attempt.abandon()
        self._running.clear()
        if self._scorer:
            self._scorer.close()

    def _call_environment(self, rollout: _Rollout, work: Callable[..., Any], *inputs: Any) -> None:
        if self._waits_on(rollout.start.task):
            step = self._threads.submit(work, *inputs)
        else:
            step = Future()  # Such a step is quicker than a hand-over to another thread.
            step.set_result(work(*inputs))
        self._stepping[step] = rollout
        step.add_done_callback(lambda _: self.wake())

    def _take_finished_steps(self) -> bool:
        """Returns whether any attempt has ended."""
        any_ended = False
        for step in [step for step in self._stepping if step.done()]:
            step.result()
            rollout = self._stepping.pop(step)
            if not rollout.attempt.is_over:
                self._ready.append(rollout)
                continue
            any_ended = True
            self._running.remove(rollout)
            self._release(rollout)
            self.environment_seconds += rollout.attempt.environment_seconds
            if rollout.attempt.episode.ending == "harness_error" and rollout.n_attempts < _MOST_ATTEMPTS:
                self._waiting.append(rollout)
            else:
                self._deliver(rollout.job, rollout.attempt.episode)
        return any_ended

    def _deliver(self, job: Job, episode: Episode) -> None:
        scorer = self._scorer
        task = episode.task
        if not (scorer and scorer.applies_to(task)):
            job.episodes.append(episode)
            return
        ended = self._unscored.setdefault((job, task), [])
        ended.append(episode)
        if not scorer.needs_whole_group(task) or len(ended) == job.rollouts_by_task[task]:
            scores = scorer.submit(self._unscored.pop((job, task)))
            self._scoring[scores] = job
            scores.add_done_callback(lambda _: self.wake())

    def _take_scores(self) -> bool:
        """Returns whether any episode has got its reward."""
        finished = [scores for scores in self._scoring if scores.done()]
        for scores in finished:
            self._scoring.pop(scores).episodes += scores.result()
        return bool(finished)

    def _submit_requests(self) -> None:
        # All releases come first, since the engine may fill a new prompt's cache from any other that it holds.
        for rollout in self._ready:
            if rollout.attempt.starts_a_row:
                self._release(rollout)
        for rollout in self._ready:
            if rollout.attempt.episode.images and not getattr(self.engine, "sees_images", False):
                raise UserError("The tasks have images, and the engine does not say `sees_images = True`.")
            self.engine.submit(rollout.attempt.request(rollout.key, self.top_p, self.top_k))
            self._in_engine[rollout.key] = rollout
        self._ready = []

    def _collect_replies(self) -> None:
        for key, answer in self.engine.collect().items():
            rollout = self._in_engine.pop(key)
            self._call_environment(rollout, rollout.attempt.step, answer, self.version)

    def _release(self, rollout: _Rollout) -> None:
        self.engine.release(rollout.key)
        rollout.key = object()


def new_episodes(tasks: Iterable[int], temperature: float) -> list[Episode]:
    """Make an episode with no turns for each entry. A repeated task gets the next rollout number."""
    counts: Counter[int] = Counter()
    episodes = []
    for task in tasks:
        episodes.append(Episode(task=task, rollout=counts[task], temperature=temperature))
        counts[task] += 1
    return episodes


def branches_of(starts: Sequence[tuple[Episode, int]], temperature: float) -> list[Episode]:
    """Make a start for each episode and turn number, with the turns before that turn.

    The starts are numbered in order.
    """
    return [
        episode.changed(turns=episode.turns[:turn], rollout=number, temperature=temperature)
        for number, (episode, turn) in enumerate(starts)
    ]


def in_task_order(episodes: Iterable[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: (episode.task, episode.rollout))


def ending_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Count how the episodes ended and what went wrong in them, and warn where the user can act."""
    endings = dict(Counter(episode.ending for episode in episodes))
    turns = [turn for episode in episodes for turn in episode.turns]
    no_action = sum(turn.grounding.action is None for turn in turns if turn.grounding)
    cut_off = sum(turn.cut_off for turn in turns)
    if count := endings.get("context_full"):
        warn(
            f"{count} episodes reached model.max_context. Each ended there, with the reward that it had earned so far."
        )
    if errors := [episode.error for episode in episodes if episode.error]:
        warn(f"{len(errors)} episodes met a harness error, and have no reward. First: {errors[0]}")
    n_crashes = sum(episode.crash is not None for episode in episodes)
    crashed = f", and the agent crashed in {n_crashes}" if n_crashes else ""
    if not any(episode.outcome for episode in episodes):
        warn(
            f"No episode earned a reward. Endings: {endings}{crashed}. "
            f"Of {len(turns)} replies, {no_action} held no action "
            f"and {cut_off} were cut off by rollout.max_reply_tokens or model.max_context."
        )
    counts = {"replies": len(turns), "replies_without_action": no_action, "replies_cut_off": cut_off}
    return {"endings": endings, **({"agent_crashes": n_crashes} if n_crashes else {}), **counts}
