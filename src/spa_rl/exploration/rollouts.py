"""The rollout loop: a policy plays many episodes at once, for exploration, PPO and evaluation."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from spa_rl.chat import Renderer
from spa_rl.config import RolloutSettings
from spa_rl.console import warn
from spa_rl.envs.protocol import Env, TaskSet
from spa_rl.episode import Ending, Episode, Turn
from spa_rl.exploration.engine import Engine, Request, Sample
from spa_rl.run import Summary, derive_seed

_ATTEMPTS = 3


@dataclass(eq=False)
class _Play:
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
        self.episode.ending, self.episode.outcome = ending, outcome
        self.episode.seconds = time.monotonic() - self.started
        self.over = True
        if self.env:
            self.env.close()

    def fail(self, error: OSError) -> None:
        self.episode.error = repr(error)
        self.end("harness_error", None)


@dataclass
class Player:
    engine: Engine
    renderer: Renderer
    tasks: TaskSet
    settings: RolloutSettings
    max_context: int

    def play(self, tasks: Iterable[int], temperature: float, seed: int, policy_version: int = 0) -> Iterator[Episode]:
        """Yield one episode for each entry, as they end. A repeated task gets the next rollout number."""
        waiting: deque[_Play] = deque()
        rollouts: Counter[int] = Counter()
        for task in tasks:
            episode = Episode(task=task, rollout=rollouts[task], temperature=temperature, policy_version=policy_version)
            waiting.append(_Play(episode))
            rollouts[task] += 1

        playing: list[_Play] = []
        moved: list[_Play] = []
        while waiting or playing:
            while waiting and len(playing) < self.engine.capacity:
                playing.append(self._begin(waiting.popleft()))
                moved.append(playing[-1])
            for play in moved:
                if not play.over:
                    self.engine.submit(self._request(play, seed))
            samples = self.engine.collect()
            moved = [play for play in playing if play in samples]
            for play in moved:
                self._advance(play, samples[play])
            for play in [play for play in playing if play.over]:
                playing.remove(play)
                self.engine.release(play)
                if play.episode.ending == "harness_error" and play.attempt < _ATTEMPTS:
                    waiting.append(
                        _Play(play.episode.model_copy(update={"turns": [], "error": None}), play.attempt + 1)
                    )
                else:
                    yield play.episode

    def _begin(self, play: _Play) -> _Play:
        assert play.episode.task is not None
        play.started = time.monotonic()
        try:
            play.env = self.tasks.open(play.episode.task)
            self._show(play, play.env.reset())
        except OSError as error:
            play.fail(error)
        return play

    def _show(self, play: _Play, observation: str) -> None:
        play.observation, play.shown = observation, time.monotonic()
        play.context_ids = self.renderer.context_ids(play.episode.turns, observation)
        if play.episode.n_tokens + len(play.context_ids) >= self.max_context:
            play.end("context_full", 0.0)

    def _request(self, play: _Play, seed: int) -> Request:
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

    def _advance(self, play: _Play, sample: Sample) -> None:
        assert play.env
        state, reply = play.env.state, self.renderer.reply_text(sample.token_ids)
        try:
            step = play.env.step(reply)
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
            play.end("finished", step.reward)
        elif len(play.episode.turns) == self.settings.max_turns:
            play.end("max_turns", 0.0)
        else:
            self._show(play, step.observation)


def in_task_order(episodes: Iterable[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: (episode.task, episode.rollout))


def count_mishaps(episodes: Sequence[Episode]) -> Summary:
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
