"""The rollout loop: a policy plays many episodes at once, for exploration, PPO and evaluation."""

import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from spa_rl.config.recipe import RolloutConfig
from spa_rl.data.episode import Ending, Episode, Turn
from spa_rl.envs.protocol import Env, TaskSet
from spa_rl.envs.replies import Reply
from spa_rl.pipeline.run import Metrics, derive_seed
from spa_rl.rollout.engine import Codec, Completion, Engine, Request
from spa_rl.runtime.console import warn

_ATTEMPTS = 3


@dataclass(eq=False)
class _Rollout:
    """An episode in flight. The object itself is the episode's key in the engine."""

    episode: Episode
    attempt: int = 1
    started: float = 0.0
    shown: float = 0.0
    env: Env | None = None
    observation: str = ""
    context_ids: list[int] = field(default_factory=list)
    over: bool = False

    def end(self, ending: Ending, outcome: float | None) -> None:
        self.episode.ending = ending
        self.episode.outcome = outcome
        self.episode.seconds = time.monotonic() - self.started
        self.over = True
        if self.env:
            self.env.close()

    def fail(self, error: OSError) -> None:
        self.episode.error = repr(error)
        self.end("harness_error", None)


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

    def play(
        self,
        tasks: Iterable[int],
        temperature: float,
        seed: int,
        policy_version: int = 0,
        done: Container[tuple[int | None, int]] = (),
    ) -> Iterator[Episode]:
        """Yield one episode for each entry, as they end. A repeated task gets the next rollout number.

        Those whose task and rollout are `done` are passed over.
        """
        waiting: deque[_Rollout] = deque()
        rollouts: Counter[int] = Counter()
        for task in tasks:
            episode = Episode(task=task, rollout=rollouts[task], temperature=temperature, policy_version=policy_version)
            if (task, episode.rollout) not in done:
                waiting.append(_Rollout(episode))
            rollouts[task] += 1

        with ThreadPoolExecutor(self.engine.capacity) if self.tasks.waits else _AtOnce() as threads:
            yield from self._run_all(waiting, seed, threads)

    def _run_all(self, waiting: deque[_Rollout], seed: int, threads: Executor) -> Iterator[Episode]:
        """Each episode in flight is with its environment, ready for the engine, or in it."""
        stepping: dict[Future[None], _Rollout] = {}
        ready: list[_Rollout] = []
        n_playing = 0
        while waiting or n_playing:
            while waiting and n_playing < self.engine.capacity:
                play = waiting.popleft()
                n_playing = n_playing + 1
                stepping[threads.submit(self._begin, play)] = play
            for step in [step for step in stepping if step.done()]:
                step.result()
                if not (play := stepping.pop(step)).over:
                    ready.append(play)
                    continue
                n_playing -= 1
                self.engine.release(play)
                if play.episode.ending == "harness_error" and play.attempt < _ATTEMPTS:
                    afresh = play.episode.model_copy(update={"turns": [], "error": None})
                    waiting.append(_Rollout(afresh, play.attempt + 1))
                else:
                    yield play.episode
            if waiting and n_playing < self.engine.capacity:
                continue
            for play in ready:
                self.engine.submit(self._request(play, seed))
            ready = []
            samples = self.engine.collect()
            if not samples:
                wait(stepping, return_when=FIRST_COMPLETED)
            for key, sample in samples.items():
                assert isinstance(key, _Rollout)
                stepping[threads.submit(self._advance, key, sample)] = key

    def _begin(self, play: _Rollout) -> None:
        assert play.episode.task is not None
        play.started = time.monotonic()
        try:
            play.env = self.tasks.open(play.episode.task)
            play.episode.source = play.env.source
            play.episode.preamble = list(play.env.preamble)
            self._show(play, play.env.reset())
        except OSError as error:
            play.fail(error)

    def _show(self, play: _Rollout, observation: str) -> None:
        play.observation = observation
        play.shown = time.monotonic()
        play.context_ids = self.renderer.context_ids(play.episode.turns, observation, play.episode.preamble)
        if play.episode.n_tokens + len(play.context_ids) >= self.max_context:
            play.end("context_full", 0.0)

    def _request(self, play: _Rollout, seed: int) -> Request:
        episode = play.episode
        prompt_ids = episode.token_ids + play.context_ids
        return Request(
            key=play,
            prompt_ids=prompt_ids,
            max_tokens=min(self.settings.max_reply_tokens, self.max_context - len(prompt_ids)),
            stop_ids=self.renderer.stop_ids,
            temperature=episode.temperature,
            seed=derive_seed(seed, episode.task, episode.rollout, len(episode.turns)),
        )

    def _advance(self, play: _Rollout, sample: Completion) -> None:
        assert play.env
        reply = self.renderer.reply_text(sample.token_ids)
        try:
            state = play.env.state
            step = play.env.step(Reply(self.renderer.reply_opening + reply, sample.token_ids))
        except OSError as error:
            play.fail(error)
            return
        play.episode.turns.append(
            Turn(
                observation=play.observation,
                reply=reply,
                state=state,
                context_ids=play.context_ids,
                reply_ids=sample.token_ids,
                logprobs=sample.logprobs,
                cut_off=sample.token_ids[-1] not in self.renderer.stop_ids,
                seconds=time.monotonic() - play.shown,
                grounding=step.grounding,
            )
        )
        play.episode.last_observation = step.observation
        if step.done:
            play.episode.shortfalls = list(step.shortfalls)
            play.episode.success = step.success
            play.end("finished", step.reward)
        elif len(play.episode.turns) == self.settings.max_turns:
            play.end("max_turns", 0.0)
        else:
            self._show(play, step.observation)


def in_task_order(episodes: Iterable[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: (episode.task, episode.rollout))


def count_mishaps(episodes: Sequence[Episode]) -> Metrics:
    """How the episodes ended and what went wrong in them, with a warning where the user can act."""
    endings = dict(Counter(episode.ending for episode in episodes))
    turns = [turn for episode in episodes for turn in episode.turns]
    no_action = sum(turn.grounding.action is None for turn in turns if turn.grounding)
    cut_off = sum(turn.cut_off for turn in turns)
    if count := endings.get("context_full"):
        warn(f"{count} episodes outgrew model.max_context. Each ended there, with reward 0.")
    if errors := [episode.error for episode in episodes if episode.error]:
        warn(f"{len(errors)} episodes failed {_ATTEMPTS} times in the harness and have no reward. First: {errors[0]}")
    if not any(episode.outcome for episode in episodes):
        warn(
            f"No episode earned a reward. Endings: {endings}. Of {len(turns)} replies, {no_action} held no action "
            f"and {cut_off} were cut off by rollout.max_reply_tokens or model.max_context."
        )
    return {"endings": endings, "replies": len(turns), "replies_without_action": no_action, "replies_cut_off": cut_off}
