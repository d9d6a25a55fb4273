"""The RL loop: take groups, assign credit, update the policy, and publish it.

It trains on offline episodes first, and then on online ones. The checkpoint that does best on dev is kept.
"""

import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import set_seed

from spa_rl.config.recipe import Recipe
from spa_rl.credit.assigner import CreditAssigner
from spa_rl.credit.context import CreditContext
from spa_rl.credit.policies import Learning
from spa_rl.data.episode import EXPERT_ROLLOUT, Episode
from spa_rl.data.group import Group, episodes_in, with_episodes
from spa_rl.envs.task_pool import TaskPool
from spa_rl.models.batches import count_batches
from spa_rl.models.policy import Policy, load_policy
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.optim.sharding import loading_in_shards
from spa_rl.rollout.demonstrations import Demonstrations
from spa_rl.rollout.factory import RolloutFactory
from spa_rl.rollout.producer import ProducerLink
from spa_rl.rollout.queue import GroupQueue
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import progress, warn
from spa_rl.runtime.errors import StopAsked
from spa_rl.runtime.folders import RESUME
from spa_rl.runtime.log import LATEST_ROUND, Metrics, apart_from_ours
from spa_rl.runtime.migrations import upgrade_rl_state
from spa_rl.trainers.rl.dev_checks import DevChecks, require_trainable
from spa_rl.trainers.rl.guards import Guards
from spa_rl.trainers.rl.learner import Learner, Update
from spa_rl.trainers.rl.offline import offline_rounds
from spa_rl.trainers.rl.round_log import (
    RoundClock,
    RoundLog,
    announce_round,
    episode_metrics,
    staleness_metrics,
    write_round,
)
from spa_rl.trainers.rl.teacher import open_teacher


@dataclass(frozen=True)
class RlInputs:
    recipe: Recipe
    # Its model is the one that training starts from, which is also the reference.
    rollouts: RolloutFactory
    # These have their step rewards.
    offline: list[Episode]
    # The tasks that online rounds draw from.
    pool: TaskPool
    # With no dev tasks, nothing is sampled, and the last policy is kept.
    dev_tasks: Sequence[int]
    # What the credit method's `fit` wrote.
    credit_folder: Path
    # With `ppo.add_experts`.
    experts: Demonstrations | None = None


def train_rl(inputs: RlInputs, out: Path) -> Metrics:
    recipe = inputs.recipe
    set_seed(recipe.seed_for("ppo"))
    with loading_in_shards(recipe.ppo, recipe.model):
        policy = load_policy(inputs.rollouts.model, recipe)
    checkpoints = Checkpoints(out, recipe.ppo.checkpoint_minutes)
    offline = offline_rounds(inputs.offline, recipe.ppo, recipe.rng("ppo"))
    queue = GroupQueue(recipe, inputs.pool, first_round=len(offline))

    with inputs.rollouts.producer(policy, queue, out) if inputs.dev_tasks else nullcontext() as link:
        training = _Training(inputs, out, policy, offline, link)
        if checkpoints.latest:
            training.load(checkpoints.latest, checkpoints.state, queue)
        else:
            training.check_baseline()
        with checkpoints, progress("RL episodes", training.n_episodes, training.n_seen, logs=False) as reach:
            while not training.is_over:
                clock = RoundClock(link)
                try:
                    with clock.sampling():
                        groups = training.take_groups()
                except StopAsked:
                    training.flush_log()
                    checkpoints.save_and_stop(training.number, training.save)
                groups, credit_metrics = training.assign_credit(groups)
                with clock.training():
                    update = training.update(groups)
                training.publish()
                reach(training.n_seen)
                training.review(groups, credit_metrics, update, clock)
                checkpoints.after(training.number, training.save, prepare=training.flush_log)
        training.flush_log()
        checkpoints.keep_last(training.number, training.save)
        return training.conclude()


class _Training:
    """The steps of a round, and the state that lasts from one round to the next."""

    def __init__(
        self, inputs: RlInputs, out: Path, policy: Policy, offline: list[list[Group]], link: ProducerLink | None
    ) -> None:
        recipe = self._recipe = inputs.recipe
        settings = self._settings = recipe.ppo
        self._out = out
        self._best = out / RESUME / "best"
        self._policy = policy
        self._renderer = inputs.rollouts.renderer
        self._offline = offline
        self._link = link
        self._rng = random.Random()
        sizes = [len(episodes_in(groups)) for groups in offline] + [settings.episodes_per_round] * settings.live_rounds
        total_steps = sum(count_batches(size, settings.batch_size, settings.passes) for size in sizes)
        self._learner = Learner(policy, settings, total_steps, self._rng)
        if recipe.teacher.model:
            self._learner.teacher = open_teacher(recipe, self._renderer, policy, self._learner.optimizer)
        self._experts = inputs.experts
        self._credit = None
        if link and settings.live_rounds:
            access = Learning(policy, self._learner.optimizer, link, settings)
            context = CreditContext(recipe, inputs.credit_folder, inputs.rollouts.model, self._rng, access, online=True)
            self._credit = CreditAssigner(context)
            self._credit.set_up()
        self._guards = Guards(recipe.guards)
        self._dev = DevChecks(recipe, link, inputs.dev_tasks, self._best, self._save_policy) if link else None
        self._log = RoundLog(out, self._dev)
        self._n_rounds_lost = 0
        self.n_episodes = sum(sizes)
        # The rounds that are finished, which is also the policy's version.
        self.number = 0
        self.n_seen = self._n_online = 0

    @property
    def is_over(self) -> bool:
        return self.n_seen == self.n_episodes or self._is_stopped

    @property
    def _is_stopped(self) -> bool:
        return self._recipe.guards.stop and bool(self._guards.tripped)

    @property
    def _is_online(self) -> bool:
        """Whether the coming round trains on the policy's own episodes."""
        return self.number >= len(self._offline)

    def check_baseline(self) -> None:
        if self._dev:
            self._dev.start(0)
            self._log.add({"round": 0, "live_episodes": 0})

    def take_groups(self) -> list[Group]:
        self._rng.seed(self._recipe.seed_for(f"round {self.number}"))
        if not self._is_online:
            return self._offline[self.number]
        assert self._link, "online rounds need tasks"
        self._link.publish(self.number)
        groups = self._link.next_batch()
        # Groups that fail end first. So with staleness, one batch may hold nothing else by chance.
        self._n_rounds_lost = 0 if episodes_in(groups) else self._n_rounds_lost + 1
        if self._n_rounds_lost > self._settings.staleness:
            require_trainable([episode for group in groups for episode in group.lost])
        return groups

    def assign_credit(self, groups: list[Group]) -> tuple[list[Group], Metrics]:
        """Give online episodes their step rewards. Offline ones have them already."""
        if not (self._is_online and self._credit and episodes_in(groups)):
            return groups, {}
        episodes, metrics = self._credit.with_rewards(episodes_in(groups))
        return with_episodes(groups, episodes), apart_from_ours(metrics, "credit")

    def update(self, groups: list[Group]) -> Update:
        settings = self._settings
        optimizer = self._learner.optimizer
        # The schedule follows the episodes spent, however many of them dynamic sampling drops.
        spent = self.n_seen * settings.passes // settings.batch_size
        optimizer.steps = spent if self._experts else max(optimizer.steps, spent)
        kept = [group for group in groups if group.episodes and not group.is_dropped]
        is_stale = self._is_online and any(episode.policy_version < self.number for episode in episodes_in(kept))
        update = self._learner.train_round(self._with_experts(kept), self._is_online, is_stale)
        n_sampled = sum(len(group.sampled) for group in groups)
        self.n_seen += n_sampled
        self._n_online += n_sampled if self._is_online else 0
        self.number += 1
        return update

    def _with_experts(self, groups: list[Group]) -> list[Group]:
        if not self._experts:
            return groups
        find = self._experts.best_for
        experts = ranks.run_on_rank_zero(lambda: [find(group.task) for group in groups])
        return [
            replace(group, episodes=[expert, *group.episodes]) if expert else group
            for group, expert in zip(groups, experts, strict=True)
        ]

    def publish(self) -> None:
        if self._link and self._is_online and not self.is_over:
            self._link.publish(self.number)

    def review(self, groups: list[Group], credit_metrics: Metrics, update: Update, clock: RoundClock) -> None:
        """Follow up the round that has just ended: the guards, the dev check, the log and copies of the policy."""
        was_online = self.number > len(self._offline)
        trained = update.trained
        metrics = credit_metrics | episode_metrics(groups, was_online, bool(self._recipe.environments)) | update.metrics
        metrics |= {"gradient_share": update.n_groups_with_gradient / len(groups), "trained_on": len(trained)}
        if was_online:
            own = [episode for episode in trained if episode.rollout != EXPERT_ROLLOUT]
            metrics |= staleness_metrics(own, self.number - 1)

        complete_version = self.number - 1 - self._settings.staleness
        tripped = self._guards.check(metrics, episodes_in(groups) if was_online else [], complete_version)
        for message in tripped.values():
            warn(f"Round {self.number}: {message}")
        if self._is_stopped:
            warn(f"guards.stop is set, so training ends at round {self.number}.")

        checks_dev = self.number % self._settings.dev_every == 0 or self.is_over
        metrics["episodes_kept"] = checks_dev or bool(tripped)
        with_advantages = {group.id: group for group in update.groups}
        episodes = [episode for group in groups for episode in with_advantages.get(group.id, group).sampled]
        write_round(self._out, self.number, episodes, keep=bool(metrics["episodes_kept"]))
        announce_round({"round": self.number, **metrics})
        if checks_dev:
            with clock.sampling():
                self._check_on_dev()
        metrics |= clock.metrics(self._policy.language_model, trained, self._settings.passes)
        self._log.add({"round": self.number, "live_episodes": self._n_online, **metrics, "guards": list(tripped)})
        if self.is_over:
            self._learner.optimizer.require_a_finite_step()
        for name in self._copies_due():
            self._save_policy(self._out / name)

    def _check_on_dev(self) -> None:
        if self._dev:
            self._log.flush()  # This ends any check that is still under way.
            self._dev.start(self.number)
            if not self._dev.must_wait():
                self._log.finish_dev_check()

    def _copies_due(self) -> Iterator[str]:
        if not self._settings.keep_every:
            return
        if self.number % self._settings.keep_every == 0:
            yield f"batch-{self.number}"
        epochs, rest = divmod(self.number * self._settings.stored_epochs, len(self._offline) or 1)
        if self.number <= len(self._offline) and not rest:
            yield f"epoch-{epochs - 1}"

    def _save_policy(self, folder: Path) -> None:
        self._policy.save(folder)
        ranks.run_on_rank_zero(lambda: self._renderer.save(folder))

    def flush_log(self) -> None:
        self._log.flush()

    def save(self, folder: Path) -> dict[str, Any]:
        self._learner.optimizer.save(folder)
        if self._credit:
            self._credit.save(folder / "estimator")
        _copy(self._best, folder / "best")
        self._save_policy(folder)  # So that a checkpoint can be evaluated and merged.
        return {
            "counts": [self.number, self.n_seen, self._n_online],
            "kl_weight": self._learner.kl_weight,
            "dev": list(self._dev.scores.items()) if self._dev else [],
            "dev_temperature": self._dev.temperature if self._dev else self._recipe.eval.temperature,
            "guards": self._guards.history.model_dump(),
            "live": self._link.queue_state() if self._link and self._credit else None,
        }

    def load(self, folder: Path, state: dict[str, Any], queue: GroupQueue) -> None:
        settings = self._settings
        budget = settings.live_rounds * settings.episodes_per_round
        state = upgrade_rl_state(state, self._recipe.eval.temperature, budget, settings.rollouts_per_task)
        self.number, self.n_seen, self._n_online = state["counts"]
        self._learner.optimizer.load(folder)
        self._learner.kl_weight = state["kl_weight"]
        if self._credit and state["live"]:
            self._credit.load(folder / "estimator")
            queue.restore(state["live"], next_round=self.number)
        _copy(folder / "best", self._best)
        if self._dev:
            self._dev.scores = dict(state["dev"])
            self._dev.temperature = state["dev_temperature"]
        self._guards.history = self._guards.history.model_validate(state["guards"])

    def conclude(self) -> Metrics:
        if world.IS_MAIN:
            shutil.rmtree(self._out / LATEST_ROUND, ignore_errors=True)  # The last round's episodes are kept anyway.
        if self._dev:
            _copy(self._best, self._out)
        else:
            self._save_policy(self._out)
        n_offline = min(self.number, len(self._offline))
        counts = {"stored_rounds": n_offline, "live_rounds": self.number - n_offline, "live_episodes": self._n_online}
        of_dev = self._dev.conclude() if self._dev else {}
        return of_dev | counts | {"guards": list(self._guards.tripped), **self._learner.optimizer.summary}


def _copy(source: Path, target: Path) -> None:
    if world.IS_MAIN and source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
