"""Where a round's episodes come from: offline ones from exploration, and then the policy's own."""

import base64
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.config.rl import PpoConfig
from spa_rl.data.episode import Episode, by_task, with_images
from spa_rl.data.images import Image
from spa_rl.models.batches import shuffled_batches
from spa_rl.rollout.sampler import Pending, Sampler, first_groups
from spa_rl.rollout.worker import count_mishaps, new_episodes
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

_PASS_RATES = (0.1, 0.9)


@dataclass(frozen=True)
class Round:
    sampled: Sequence[Episode]
    # Those to train on.
    kept: Sequence[Episode]
    online: bool
    # Spare ones that were too slow.
    groups_given_up: int = 0


def offline_rounds(offline: list[Episode], settings: PpoConfig, rng: random.Random) -> list[Round]:
    """A group advantage needs all of a task's episodes in one round."""
    if not offline:
        return []
    groups = list(by_task(offline).values()) if settings.needs_groups else [[episode] for episode in offline]
    if settings.needs_groups and len(groups) == len(offline):
        raise UserError(
            f"{settings.advantage} compares the episodes of a task, and each stored task has one. "
            "Raise explore.rollouts, or set ppo.stored_epochs=0."
        )
    groups_per_round = max(settings.episodes_per_round * len(groups) // len(offline), 1)
    batches = shuffled_batches(groups, groups_per_round, settings.stored_epochs, rng)
    rounds = ([episode for group in batch for episode in group] for batch in batches)
    return [Round(episodes, episodes, online=False) for episodes in rounds]


def pass_rate_pool(explored: Sequence[Episode]) -> list[int]:
    """The tasks that are neither too easy nor too hard to give a gradient."""
    groups = by_task(explored)
    (low, high) = _PASS_RATES
    pool = [
        group[0].task
        for group in groups.values()
        if group[0].task is not None and low <= fmean(episode.succeeded for episode in group) <= high
    ]
    if not pool:
        raise UserError(
            f"None of the {len(groups)} explored tasks has a pass rate from {low} to {high}. "
            "Raise explore.rollouts, or set ppo.task_pool=all."
        )
    return pool


class OnlineRounds:
    """Spends `live_rounds * episodes_per_round` episodes. Dynamic sampling spends them in fewer rounds."""

    def __init__(self, recipe: Recipe, sampler: Sampler, pool: Sequence[int]) -> None:
        self._recipe = recipe
        self._settings = recipe.ppo
        self._sampler = sampler
        self._pool = pool
        self._n_samplings = 0
        self._budget = self._unspent = self._settings.live_rounds * self._settings.episodes_per_round
        self._ahead: deque[Pending] = deque()
        if len(pool) < self._settings.episodes_per_round // self._settings.rollouts_per_task:
            warn(f"The pool has only {len(pool)} tasks, so a round will repeat some.")

    def draw(self, version: int) -> Round:
        """A sampling that starts now is drawn at most `staleness` rounds later, so none grows too old to use."""
        settings = self._settings
        size = self._settings.episodes_per_round
        with self._sampler.turn():
            while self._unspent and len(self._ahead) <= settings.staleness:
                self._ahead.append(self._start(size, version))
            sampled = self._ahead.popleft()()
            n_samplings = 1
            for _ in range(settings.most_samplings - 1 if settings.dynamic_sampling else 0):
                if (missing := min(size - len(self._kept(sampled)), self._unspent)) < settings.rollouts_per_task:
                    break
                sampled += self._start(missing, version)()
                n_samplings += 1
        require_trainable(sampled)
        return Round(sampled, self._kept(sampled), online=True, groups_given_up=n_samplings * settings.spare_groups)

    def state(self) -> dict[str, Any]:
        """It waits for the samplings under way, whose policies are not kept."""
        ahead = [pending() for pending in self._ahead]
        self._ahead = deque(partial(list, episodes) for episodes in ahead)
        written = [[episode.model_dump() for episode in episodes] for episodes in ahead]
        images = {image for episodes in ahead for episode in episodes for image in episode.images.values()}
        return {
            "budget": self._budget,
            "unspent": self._unspent,
            "samplings": self._n_samplings,
            "ahead": written,
            "images": [base64.b64encode(image.data).decode() for image in images],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._unspent = state["unspent"] + self._budget - state["budget"]
        self._n_samplings = state["samplings"]
        images = {image.hash: image for image in map(Image.of, map(base64.b64decode, state["images"]))}
        ahead = (with_images(list(map(Episode.model_validate, episodes)), images) for episodes in state["ahead"])
        self._ahead = deque(partial(list, episodes) for episodes in ahead)

    def _start(self, n_episodes: int, version: int) -> Pending:
        per_task = self._settings.rollouts_per_task
        pool = self._pool
        n_tasks = min(n_episodes, self._unspent) // per_task
        seed = self._recipe.seed_for(f"live {self._n_samplings}")
        rng = random.Random(seed)
        spare = self._settings.spare_groups
        n_started = n_tasks + spare
        tasks = rng.sample(pool, n_started) if n_started <= len(pool) else rng.choices(pool, k=n_started)
        self._unspent = self._unspent - n_tasks * per_task
        self._n_samplings = self._n_samplings + 1
        repeated = [task for task in tasks for _ in range(per_task)]
        pending = self._sampler.start(
            new_episodes(repeated, self._settings.temperature, version), seed, per_task, spare
        )
        # Ranks round their shares of the spare groups down, and so may bring too many.
        return (lambda: first_groups(pending(), per_task, n_tasks)) if spare else pending

    def _kept(self, sampled: Sequence[Episode]) -> list[Episode]:
        usable = [episode for episode in sampled if episode.trainable]
        if not self._settings.dynamic_sampling:
            return usable
        mixed = (group for group in by_task(usable).values() if len({episode.outcome for episode in group}) > 1)
        return [episode for group in mixed for episode in group]


def require_trainable(episodes: Sequence[Episode]) -> None:
    if not any(episode.trainable for episode in episodes):
        raise UserError(f"No episode of a PPO round could be sampled: {count_mishaps(episodes)['endings']}.")
