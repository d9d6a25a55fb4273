"""Rollouts over several ranks: each rank has a worker, or rank 0 has the only one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spa_rl.config.rollout import EvalConfig
from spa_rl.data.episode import Episode
from spa_rl.rollout.journal import Journal
from spa_rl.rollout.timing import measure_completion_time
from spa_rl.rollout.worker import Job, RolloutWorker, Worker, in_task_order, new_episodes
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import say, track
from spa_rl.runtime.errors import STOP_ASKED
from spa_rl.runtime.log import Metrics


@dataclass
class WorkerPool:
    """Plays episodes with a model that does not change. Every rank makes the same calls, and gets all the episodes."""

    # None on the other ranks, where rank 0 has the only worker.
    worker: Worker | None
    on_every_rank: bool

    def set_top_p_and_k(self, top_p: float, top_k: int | None) -> None:
        if self.worker:
            self.worker.top_p = top_p
            self.worker.top_k = top_k

    def play(self, starts: Sequence[Episode], seed: int) -> list[Episode]:
        own = self._own(starts)
        return in_task_order(self._gather(lambda worker: list(worker.rollout(own, seed))))

    def play_with_journal(
        self, out: Path, tasks: Sequence[int], temperature: float, seed: int, label: str
    ) -> list[Episode]:
        """Play a stage's episodes. Those that an interrupted attempt has finished in `out` are not played again."""
        journal = Journal(out)
        kept = ranks.run_on_rank_zero(journal.read)
        if kept:
            say(f"  {len(kept)} episodes are finished already.")
        done = {(episode.task, episode.rollout) for episode in kept}
        own = self._own(new_episodes(tasks, temperature))
        missing = [start for start in own if (start.task, start.rollout) not in done]

        def play(worker: Worker) -> list[Episode]:
            return list(track(journal.keep(worker.rollout(missing, seed)), label, len(missing)))

        return in_task_order(kept + self._gather(play))

    def time_alone(self, episodes: Sequence[Episode], settings: EvalConfig, seed: int) -> Metrics:
        """Return the mean completion time of these episodes. Rank 0 measures it, while the other ranks wait."""

        def measure() -> Metrics:
            assert self.worker
            return measure_completion_time(self.worker, episodes, settings, seed)

        return ranks.run_on_rank_zero(measure)

    def _own(self, starts: Sequence[Episode]) -> Sequence[Episode]:
        tasks = _own_tasks(starts)
        return [start for start in starts if start.task in tasks] if self.on_every_rank else starts

    def _gather(self, play: Callable[[Worker], list[Episode]]) -> list[Episode]:
        def play_own() -> list[Episode]:
            assert self.worker
            return play(self.worker)

        if self.on_every_rank:
            return [episode for episodes in ranks.gather(play_own()) for episode in episodes]
        return ranks.run_on_rank_zero(play_own)


class WorkerOnEveryRank(RolloutWorker):
    """Makes the ranks' workers look like one, for synchronous training. Every rank makes the same calls."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shared_jobs: list[Job] = []
        # A dev check must end even after a signal, since the checkpoint holds its score.
        self._must_finish = False

    def is_asked_to_stop(self) -> bool:
        return any(ranks.gather(STOP_ASKED.is_set()))

    def start(self, job: Job, first: bool = False) -> None:
        self._shared_jobs.append(job)
        self._must_finish = first

    def advance(self) -> None:
        """Play this rank's share of all the jobs to the end, and then take the other ranks' episodes."""
        jobs = self._shared_jobs
        self._shared_jobs = []
        tasks = _own_tasks([start for job in jobs for start in job.starts])
        shares = [Job([start for start in job.starts if start.task in tasks], job.seed) for job in jobs]
        for share in shares:
            super().start(share)
        while not all(share.is_done for share in shares) and (self._must_finish or not STOP_ASKED.is_set()):
            super().advance()
        for of_a_rank in ranks.gather([share.episodes for share in shares]):
            for job, episodes in zip(jobs, of_a_rank, strict=True):
                job.episodes += episodes


def _own_tasks(starts: Sequence[Episode]) -> set[int | None]:
    """A task's rollouts stay on one rank, so that their common start is computed once."""
    tasks = list(dict.fromkeys(start.task for start in starts))
    return set(tasks[world.RANK :: world.SIZE])
