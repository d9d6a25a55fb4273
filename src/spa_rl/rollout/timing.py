"""How long a task takes when the agent has the machine to itself.

An episode's own wall time will not do. It holds the wait for the other episodes of its batch, and for cold caches.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean

from spa_rl.config.rollout import EvalConfig
from spa_rl.data.episode import Episode
from spa_rl.rollout.worker import Worker
from spa_rl.runtime.log import Metrics

_FEWEST_PASSES = 3
# No new replay starts after this, so long episodes add little to an evaluation's cost.
_BUDGET_SECONDS = 20


@dataclass(frozen=True)
class _Replay:
    tokens: int
    turns: int
    model_seconds: float
    environment_seconds: float

    @property
    def seconds_a_token(self) -> float:
        return (self.model_seconds + self.environment_seconds) / self.tokens


def measure_completion_time(worker: Worker, episodes: Sequence[Episode], settings: EvalConfig, seed: int) -> Metrics:
    """Play some of the finished episodes again, one at a time, and apply their speed to all that finished."""
    finished = [episode for episode in episodes if episode.ending == "finished" and episode.n_reply_tokens]
    count = min(settings.timed_episodes, len(finished))
    chosen = [finished[number * len(finished) // count] for number in range(count)]
    replays = _quickest_replays(worker, chosen, settings.timing_seconds, seed)
    if not replays:
        return {"avg_task_duration_sec": None, "timing": {"episodes": 0}}
    a_token = sum(one.model_seconds for one in replays) / sum(one.tokens for one in replays)
    a_turn = sum(one.environment_seconds for one in replays) / sum(one.turns for one in replays)
    return {
        "avg_task_duration_sec": fmean(one.n_reply_tokens * a_token + len(one.turns) * a_turn for one in finished),
        "timing": {"episodes": len(replays), "model_seconds_a_token": a_token, "environment_seconds_a_turn": a_turn},
    }


def _quickest_replays(worker: Worker, episodes: Sequence[Episode], seconds: float, seed: int) -> list[_Replay]:
    """Replay the episodes to time them.

    A cold cache or another program can only add time, so each episode's quickest pass is the truest.
    """
    started = time.monotonic()
    replays: dict[int, list[_Replay]] = {}
    for n_played, number in enumerate(cycle(range(len(episodes)))):
        # A machine can be slow for seconds on end, so quick episodes are repeated for longer than that.
        enough = seconds if n_played >= _FEWEST_PASSES * len(episodes) else max(seconds, _BUDGET_SECONDS)
        if time.monotonic() - started >= enough:
            break
        if replay := _replay(worker, episodes[number], seed):
            replays.setdefault(number, []).append(replay)
    return [min(own, key=lambda replay: replay.seconds_a_token) for own in replays.values()]


def _replay(worker: Worker, episode: Episode, seed: int) -> _Replay | None:
    start = Episode(task=episode.task, rollout=episode.rollout, temperature=episode.temperature)
    before = worker.environment_seconds
    [again] = worker.rollout([start], seed)
    if again.ending == "harness_error":
        return None
    in_environment = min(worker.environment_seconds - before, again.seconds)
    return _Replay(again.n_reply_tokens, len(again.turns), again.seconds - in_environment, in_environment)
