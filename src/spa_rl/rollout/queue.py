"""The queue of groups between the producer and the trainer. It decides which groups start, and which make a batch.

A version of the policy is the number of rounds that it was trained for. A group that starts under version `v` must be
trained on by round `v + ppo.staleness`. So a group starts only if one of the batches until then has room for it, and a
batch is handed over only if every group that stays behind can still meet its own limit. No group is thrown away.
"""

import base64
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode, with_images
from spa_rl.data.group import Group
from spa_rl.data.images import Image
from spa_rl.envs.task_pool import TaskPool
from spa_rl.rollout.worker import Job, in_task_order


class _Order(NamedTuple):
    """Everything that is needed to sample a group, also after a resume."""

    id: int
    task: int
    # A task that is drawn twice in one sampling numbers its rollouts on, so that they get other seeds.
    first_rollout: int
    seed: int
    # The group must be in the batch of this round, or of an earlier one.
    last_round: int
    # 1, plus the number of dropped groups whose place it has taken.
    attempt: int


@dataclass(eq=False)
class _Entry:
    order: _Order
    # Both are None until the group starts. The group is None until its last episode ends.
    job: Job | None = None
    group: Group | None = None


class GroupQueue:
    """Spends `live_rounds * episodes_per_round` episodes. Dynamic sampling spends them in fewer rounds."""

    def __init__(self, recipe: Recipe, pool: TaskPool, first_round: int) -> None:
        settings = self._settings = recipe.ppo
        self._recipe = recipe
        self._pool = pool
        self._group_size = settings.rollouts_per_task
        self._groups_per_round = settings.episodes_per_round // self._group_size
        self._budget = self._unspent = settings.live_rounds * settings.episodes_per_round
        self._round = first_round
        self._n_samplings = 0
        self._n_groups = 0
        # Each of these has a place in one of the coming batches.
        self._entries: list[_Entry] = []
        # Dropped groups whose places have gone to others. They go with the next batch, to be counted and logged.
        self._replaced: list[_Entry] = []

    def admit(self, version: int) -> list[Job]:
        """Return the groups that may start, now that the engine has this version."""
        for entry in self._entries:
            if entry.job and entry.job.is_done and not entry.group:
                entry.group = self._group_of(entry.order, entry.job.episodes)
        # Synchronous training is reproducible because a sampling starts only when the last one has ended.
        if self._settings.staleness or all(entry.group for entry in self._entries):
            last_round = version + self._settings.staleness
            self._replace_dropped_groups(last_round)
            self._fill_places(last_round)
        jobs = []
        for entry in self._entries:
            if not entry.job and not entry.group:
                entry.job = self._job_for(entry.order)
                jobs.append(entry.job)
        return jobs

    def take_batch(self) -> list[Group] | None:
        """Return the next round's groups, or None if the trainer must wait."""
        size = self._groups_per_round if self._unspent else min(self._groups_per_round, len(self._entries))
        finished = [entry for entry in self._entries if entry.group and not self._may_be_replaced(entry)]
        taken = sorted(finished, key=lambda entry: entry.order.last_round)[:size]
        if not taken or len(taken) < size:
            return None
        remaining = [entry for entry in self._entries if entry not in taken]
        for position, last_round in enumerate(sorted(entry.order.last_round for entry in remaining)):
            if last_round < self._round + 1 + position // self._groups_per_round:
                return None
        groups = [entry.group for entry in self._replaced + taken if entry.group]
        self._entries = remaining
        self._replaced = []
        self._round += 1
        return sorted(groups, key=lambda group: group.id)

    def state(self) -> dict[str, Any]:
        """Return the state for a checkpoint. A group that is unfinished will start again from its first turn."""
        images: set[Image] = set()

        def stored(entry: _Entry) -> dict[str, Any]:
            episodes = entry.group.sampled if entry.group else []
            images.update(image for episode in episodes for image in episode.images.values())
            return {"order": entry.order._asdict(), "episodes": [episode.model_dump() for episode in episodes]}

        return {
            "budget": self._budget,
            "unspent": self._unspent,
            "samplings": self._n_samplings,
            "n_groups": self._n_groups,
            "groups": [stored(entry) for entry in self._entries],
            "replaced": [stored(entry) for entry in self._replaced],
            "images": [base64.b64encode(image.data).decode() for image in images],
        }

    def restore(self, state: dict[str, Any], next_round: int) -> None:
        images = {image.hash: image for image in map(Image.of, map(base64.b64decode, state["images"]))}

        def restored(stored: dict[str, Any]) -> _Entry:
            order = _Order(**stored["order"])
            episodes = with_images([Episode.model_validate(one) for one in stored["episodes"]], images)
            return _Entry(order, group=self._group_of(order, episodes) if episodes else None)

        self._round = max(self._round, next_round)
        # The budget is larger now if the user has asked for more rounds.
        self._unspent = state["unspent"] + self._budget - state["budget"]
        self._n_samplings = state["samplings"]
        self._n_groups = state["n_groups"]
        self._entries = [restored(stored) for stored in state["groups"]]
        self._replaced = [restored(stored) for stored in state["replaced"]]

    def _may_be_replaced(self, entry: _Entry) -> bool:
        is_dropped = entry.group is not None and entry.group.is_dropped
        return is_dropped and entry.order.attempt < self._settings.most_samplings and self._unspent > 0

    def _replace_dropped_groups(self, last_round: int) -> None:
        dropped = [entry for entry in self._entries if self._may_be_replaced(entry)]
        dropped = dropped[: self._unspent // self._group_size]
        if dropped:
            self._entries = [entry for entry in self._entries if entry not in dropped]
            self._replaced += dropped
            self._order_groups([entry.order.attempt + 1 for entry in dropped], last_round)

    def _fill_places(self, last_round: int) -> None:
        n_places = (last_round - self._round + 1) * self._groups_per_round
        while self._unspent and len(self._entries) < n_places:
            count = min(n_places - len(self._entries), self._groups_per_round, self._unspent // self._group_size)
            self._order_groups([1] * count, last_round)

    def _order_groups(self, attempts: list[int], last_round: int) -> None:
        """Draw the tasks of one sampling. The groups start in the order of the draw, and are numbered by task."""
        seed = self._recipe.seed_for(f"live {self._n_samplings}")
        tasks = self._pool.draw(len(attempts), random.Random(seed), n_before=self._n_groups)
        for position, (task, attempt) in enumerate(zip(tasks, attempts, strict=True)):
            n_repeats = tasks[:position].count(task)
            group_id = self._n_groups + sum(other < task for other in tasks) + n_repeats
            order = _Order(group_id, task, n_repeats * self._group_size, seed, last_round, attempt)
            self._entries.append(_Entry(order))
        self._n_samplings += 1
        self._n_groups += len(tasks)
        self._unspent -= len(tasks) * self._group_size

    def _job_for(self, order: _Order) -> Job:
        numbers = range(order.first_rollout, order.first_rollout + self._group_size)
        temperature = self._settings.temperature
        return Job(
            [Episode(task=order.task, rollout=number, temperature=temperature) for number in numbers], order.seed
        )

    def _group_of(self, order: _Order, sampled: list[Episode]) -> Group:
        episodes = in_task_order(episode for episode in sampled if episode.trainable)
        lost = in_task_order(episode for episode in sampled if not episode.trainable)
        scored_alike = len({episode.outcome for episode in episodes}) < 2
        return Group(order.id, order.task, episodes, lost, is_dropped=self._settings.dynamic_sampling and scored_alike)
