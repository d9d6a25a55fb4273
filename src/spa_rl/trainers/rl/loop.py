"""Training on offline episodes, then on online ones. The checkpoint that does best on dev is kept."""

import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import set_seed

from spa_rl.config.recipe import Recipe
from spa_rl.credit.assigner import CreditAssigner
from spa_rl.credit.context import CreditContext
from spa_rl.credit.policies import Learning
from spa_rl.data.episode import Episode, append_episodes, by_task
from spa_rl.eval.metrics import environment_metrics, means_of
from spa_rl.models.batches import count_batches
from spa_rl.models.policy import Policy, load_policy
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.rollout.opening import Samplers
from spa_rl.rollout.sampler import Sampler
from spa_rl.rollout.worker import count_mishaps
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import progress, warn
from spa_rl.runtime.folders import RESUME
from spa_rl.runtime.log import Metrics, apart_from_ours, log_metrics
from spa_rl.runtime.migrations import upgrade_rl_state
from spa_rl.trainers.rl.clock import RoundClock
from spa_rl.trainers.rl.dev_checks import DevChecks
from spa_rl.trainers.rl.guards import Guards
from spa_rl.trainers.rl.learner import Learner
from spa_rl.trainers.rl.rounds import OnlineRounds, Round, offline_rounds


@dataclass(frozen=True)
class RlInputs:
    recipe: Recipe
    # The model that training starts from, which is also the reference.
    samplers: Samplers
    # With their step rewards.
    offline: list[Episode]
    # The tasks that online rounds draw from.
    pool: Sequence[int]
    # With none, nothing is sampled, and the last policy is kept.
    dev_tasks: Sequence[int]
    # What the credit method's `fit` wrote.
    credit_folder: Path


def train_rl(inputs: RlInputs, out: Path) -> Metrics:
    recipe = inputs.recipe
    set_seed(recipe.seed_for("ppo"))
    policy = load_policy(inputs.samplers.model, recipe)
    checkpoints = Checkpoints(out, recipe.ppo.checkpoint_minutes)

    with inputs.samplers.of_policy(policy, out) if inputs.dev_tasks else nullcontext() as sampler:
        training = _Training(inputs, out, policy, sampler)
        if checkpoints.latest:
            training.load(checkpoints.latest, checkpoints.state)
        elif sampler:
            log_metrics(out, round=0, live_episodes=0, **training.dev.check(0))
        with checkpoints, progress("PPO episodes", training.n_episodes) as reach:
            while not training.is_over:
                training.next_round()
                reach(training.n_seen)
                checkpoints.after(training.number, training.save)
        checkpoints.keep_last(training.number, training.save)
        return training.conclude()


class _Training:
    def __init__(self, inputs: RlInputs, out: Path, policy: Policy, sampler: Sampler | None) -> None:
        recipe = self._recipe = inputs.recipe
        settings = self._settings = recipe.ppo
        self._out = out
        self._best = out / RESUME / "best"
        self._policy = policy
        self._renderer = inputs.samplers.renderer
        self._rng = random.Random()
        self._offline = offline_rounds(inputs.offline, settings, recipe.rng("ppo"))
        sizes = [len(batch.sampled) for batch in self._offline] + [settings.episodes_per_round] * settings.live_rounds
        total_steps = sum(count_batches(size, settings.batch_size, settings.passes) for size in sizes)
        self._learner = Learner(policy, settings, total_steps, self._rng)
        self._online = self._credit = None
        if sampler and settings.live_rounds:
            self._online = OnlineRounds(recipe, sampler, inputs.pool)
            access = Learning(policy, self._learner.optimizer, sampler, settings, lambda: self.number)
            context = CreditContext(recipe, inputs.credit_folder, inputs.samplers.model, self._rng, access, online=True)
            self._credit = CreditAssigner(context)
            self._credit.set_up()
        self._guards = Guards(recipe.guards)
        keep_best = partial(self._save_policy, self._best)
        self.dev = DevChecks(sampler, inputs.dev_tasks, recipe.seed_for("dev"), keep_best, recipe.eval.temperature)
        self.n_episodes = sum(sizes)
        self.number = self.n_seen = self._n_online = 0

    @property
    def is_over(self) -> bool:
        return self.n_seen == self.n_episodes or self._stopped

    def next_round(self) -> None:
        settings = self._settings
        optimizer = self._learner.optimizer
        self._rng.seed(self._recipe.seed_for(f"round {self.number}"))
        clock = RoundClock(self.dev.sampler)
        batch, metrics = self._draw(clock)
        # The schedule follows the episodes spent, however many of them dynamic sampling drops.
        optimizer.steps = max(optimizer.steps, self.n_seen * settings.passes // settings.batch_size)
        if batch.kept:
            with clock.timing("training"):
                metrics |= self._learner.train_round(batch.kept, batch.online, stale=bool(metrics.get("staleness")))
        share = metrics.pop("groups_with_gradient", 0) / len(by_task(batch.sampled))
        metrics |= {"gradient_share": share, "sampled": len(batch.sampled), "trained_on": len(batch.kept)}
        self.number += 1
        self.n_seen += len(batch.sampled)
        self._n_online += len(batch.sampled) * batch.online

        tripped = self._guards.check(metrics, [one for one in batch.sampled if batch.online and one.trainable])
        for message in tripped.values():
            warn(f"Round {self.number}: {message}")
        if self._stopped:
            warn(f"guards.stop is set, so training ends at round {self.number}.")
        if self.number % settings.dev_every == 0 or self.is_over:
            with clock.timing("sampling"):
                metrics |= self.dev.check(self.number, share)
            if world.IS_MAIN:
                append_episodes(self._out, batch.sampled)
        metrics |= clock.metrics(self._policy.language_model, batch.kept, settings.passes)
        log_metrics(
            self._out, **{"round": self.number, "live_episodes": self._n_online, **metrics, "guards": list(tripped)}
        )
        if self.is_over:
            optimizer.require_a_finite_step()
        for name in self._copies_due():
            self._save_policy(self._out / name)

    @property
    def _stopped(self) -> bool:
        return self._recipe.guards.stop and bool(self._guards.tripped)

    def _draw(self, clock: RoundClock) -> tuple[Round, Metrics]:
        """The round with its step rewards, and what is known of it before training."""
        metrics: Metrics
        if self.number < len(self._offline):
            batch = self._offline[self.number]
            usable = batch.sampled
            metrics = {"source": "stored"}
        else:
            assert self._online and self._credit, "online rounds need tasks"
            # With staleness, the sampling runs beside the training, which only waits for what is left of it.
            with clock.timing("waiting" if self._settings.staleness else "sampling"):
                batch = self._online.draw(version=self.number)
            usable = [episode for episode in batch.sampled if episode.trainable]
            of_credit = apart_from_ours(self._credit.add_rewards(usable), "credit")
            metrics = {**of_credit, "source": "live", **count_mishaps(batch.sampled)}
            if batch.groups_given_up:
                metrics["groups_given_up"] = batch.groups_given_up
            metrics["staleness"] = self.number - min(episode.policy_version for episode in usable)
        outcomes = [episode.outcome for episode in batch.sampled if episode.outcome is not None]
        metrics["training_return"] = fmean(sum(episode.step_rewards) for episode in usable)
        metrics["reply_tokens"] = fmean(len(turn.reply_ids) for episode in usable for turn in episode.turns)
        metrics |= means_of(environment_metrics(usable), usable)
        return batch, metrics | ({"outcome": fmean(outcomes)} if outcomes else {})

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

    def save(self, folder: Path) -> dict[str, Any]:
        self._learner.optimizer.save(folder)
        if self._credit:
            self._credit.save(folder / "estimator")
        _copy(self._best, folder / "best")
        self._save_policy(folder)  # So that a checkpoint can be evaluated and merged.
        return {
            "counts": [self.number, self.n_seen, self._n_online],
            "kl_weight": self._learner.kl_weight,
            "dev": list(self.dev.scores.items()),
            "dev_temperature": self.dev.temperature,
            "guards": self._guards.history.model_dump(),
            "live": self._online and self._online.state(),
        }

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        budget = self._settings.live_rounds * self._settings.episodes_per_round
        state = upgrade_rl_state(state, self.dev.temperature, budget)
        self._learner.optimizer.load(folder)
        if self._online and self._credit and state["live"]:
            self._credit.load(folder / "estimator")
            self._online.restore(state["live"])
        _copy(folder / "best", self._best)
        self.number, self.n_seen, self._n_online = state["counts"]
        self._learner.kl_weight = state["kl_weight"]
        self.dev.scores = dict(state["dev"])
        self.dev.temperature = state["dev_temperature"]
        self._guards.history = self._guards.history.model_validate(state["guards"])

    def conclude(self) -> Metrics:
        if self.dev.sampler:
            _copy(self._best, self._out)
        else:
            self._save_policy(self._out)
        n_offline = min(self.number, len(self._offline))
        counts = {"stored_rounds": n_offline, "live_rounds": self.number - n_offline, "live_episodes": self._n_online}
        return self.dev.conclude() | counts | {"guards": list(self._guards.tripped), **self._learner.optimizer.summary}


def _copy(source: Path, target: Path) -> None:
    if world.IS_MAIN and source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
