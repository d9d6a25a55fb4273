"""Rollouts over all ranks, on the recipe's engine: one on every rank, or one that rank 0 leads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import takewhile
from pathlib import Path

from spa_rl.config.rollout import EvalConfig
from spa_rl.data.episode import Episode, write_episodes
from spa_rl.rollout.journal import Journal
from spa_rl.rollout.timing import measure_completion_time
from spa_rl.rollout.weight_sync import Capture, nothing_to_capture
from spa_rl.rollout.worker import RolloutWorker, in_task_order, new_episodes
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import say, track
from spa_rl.runtime.log import Metrics

# Every rank calls it once, and gets all the episodes.
Pending = Callable[[], list[Episode]]
TakeTurn = Callable[[], AbstractContextManager[None]]


class Sampler:
    """Every rank makes the same calls. With servers, only rank 0 has a worker."""

    def __init__(
        self,
        worker: RolloutWorker | None,
        shared: bool,
        capture: Capture = nothing_to_capture,
        overlap: bool = False,
        turn: TakeTurn = nullcontext,
    ) -> None:
        # On shared devices the trainer's model is away inside it. Samplings that follow each other may share one.
        self.turn = turn
        self._worker = worker
        self._shared = shared
        self._capture = capture
        # One thread, so that samplings take turns at the engine and each has one version.
        self._background = ThreadPoolExecutor(1) if overlap else None
        self._closed = threading.Event()

    @property
    def environment_seconds(self) -> float:
        return self._worker.environment_seconds if self._worker else 0.0

    def limit_to_likeliest(self, top_p: float, top_k: int | None) -> None:
        if self._worker:
            self._worker.top_p = top_p
            self._worker.top_k = top_k

    def rollout(self, tasks: Sequence[int], temperature: float, seed: int, version: int = 0) -> list[Episode]:
        return self.start(new_episodes(tasks, temperature, version), seed)()

    def continue_from(
        self, starts: Sequence[tuple[Episode, int]], temperature: float, seed: int, version: int = 0
    ) -> list[Episode]:
        """For each episode and turn number: the turns before that one, and then new ones. The order is kept."""
        settings = {"temperature": temperature, "policy_version": version}
        branches = [
            episode.model_copy(update={**settings, "turns": episode.turns[:turn], "rollout": number})
            for number, (episode, turn) in enumerate(starts)
        ]
        return sorted(self.start(branches, seed)(), key=lambda episode: episode.rollout) if branches else []

    def rollout_into(self, out: Path, tasks: Sequence[int], temperature: float, seed: int, label: str) -> list[Episode]:
        """Write the stage's episodes. Those that an interrupted attempt finished are not sampled again."""
        journal = Journal(out)
        kept = ranks.run_on_rank_zero(journal.read)
        if kept:
            say(f"  {len(kept)} episodes are finished already.")
        done = {(episode.task, episode.rollout) for episode in kept}
        own = [
            start for start in self._own(new_episodes(tasks, temperature)) if (start.task, start.rollout) not in done
        ]

        def sample() -> list[Episode]:
            sampled = self._worker.rollout(own, seed) if self._worker else ()
            return list(track(journal.keep(sampled), label, len(own)))

        episodes = in_task_order(kept + self._from_all_ranks(sample))
        ranks.run_on_rank_zero(lambda: write_episodes(out, episodes))
        return episodes

    def time_alone(self, episodes: Sequence[Episode], settings: EvalConfig, seed: int) -> Metrics:
        """The mean completion time of these episodes. Rank 0 measures it, while the other ranks wait."""

        def measure() -> Metrics:
            assert self._worker
            return measure_completion_time(self._worker, episodes, settings, seed)

        return ranks.run_on_rank_zero(measure)

    def start(self, starts: Sequence[Episode], seed: int, group_size: int = 1, spare_groups: int = 0) -> Pending:
        """With overlap, the policy as it now stands samples while the caller trains on.

        With `spare_groups`, that many of the slowest groups are given up, and the others come whole.
        """
        install = self._capture(starts[0].policy_version)

        def sample() -> list[Episode]:
            if self._worker is None:
                return []
            install()
            own = self._own(starts)
            n_groups = len(own) // group_size - spare_groups * len(own) // len(starts)
            with closing(self._worker.rollout(own, seed)) as ending:
                episodes = takewhile(lambda _: not self._closed.is_set(), ending)
                return first_groups(episodes, group_size, n_groups) if spare_groups else list(episodes)

        result = self._background.submit(sample).result if self._background else sample

        def pending() -> list[Episode]:
            with self.turn():
                return in_task_order(self._from_all_ranks(result))

        return pending

    def _own(self, starts: Sequence[Episode]) -> Sequence[Episode]:
        """A task's rollouts stay together, so that their common start is computed once."""
        tasks = list(dict.fromkeys(start.task for start in starts))
        own = set(tasks[world.RANK :: world.SIZE] if self._shared else tasks)
        return [start for start in starts if start.task in own]

    def _from_all_ranks(self, sample: Pending) -> list[Episode]:
        if self._shared:
            return [episode for episodes in ranks.gather(sample()) for episode in episodes]
        return ranks.run_on_rank_zero(sample)

    def close(self) -> None:
        self._closed.set()
        if self._background:
            self._background.shutdown(cancel_futures=True)


def first_groups(episodes: Iterable[Episode], size: int, count: int) -> list[Episode]:
    """The episodes of the first `count` groups that are whole. It takes no more than it needs."""
    groups: dict[object, list[Episode]] = defaultdict(list)
    whole: list[Episode] = []
    for episode in episodes:
        group = groups[episode.task, episode.rollout // size]
        group.append(episode)
        whole += group if len(group) == size else []
        if len(whole) == count * size:
            break
    return whole
