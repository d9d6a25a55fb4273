"""Training on stored episodes, then on live ones. The checkpoint that does best on dev is kept."""

import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import set_seed

from spa_rl.algorithms.shaping import idling_pays
from spa_rl.credit.online import LiveRewards
from spa_rl.data.episode import Episode, append_episodes, by_task, read_episodes
from spa_rl.models.batches import count_batches
from spa_rl.models.loading import compute_dtype, load_model, prepare_for_training
from spa_rl.models.policy import Policy
from spa_rl.optim.checkpoints import Checkpoints
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.experts import load_renderer
from spa_rl.rollout.sampler import Sampler, policy_sampler
from spa_rl.rollout.worker import count_mishaps
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import progress, warn
from spa_rl.runtime.folders import RESUME
from spa_rl.runtime.log import log_metrics
from spa_rl.trainers.rl.dev_checks import DevChecks
from spa_rl.trainers.rl.guards import Guards
from spa_rl.trainers.rl.learner import PpoTrainer
from spa_rl.trainers.rl.rounds import OnlineRounds, Round, stored_rounds, task_pool


def train_ppo(run: Run, out: Path) -> Metrics:
    return fit_policy(run, out, read_episodes(run.path("rewards")) if run.recipe.ppo.stored_epochs else [])


def fit_policy(
    run: Run, out: Path, stored: list[Episode], has_tasks: bool = True, copy_every: int | None = None
) -> Metrics:
    """`out` gets the best policy on dev or, with no tasks, the last. Every `copy_every` rounds, a copy is kept too."""
    settings = run.recipe.ppo
    if settings.live_rounds and idling_pays(run.recipe.rewards):
        warn("These rewards pay for any valid step, so live rounds learn to idle. Set rewards.grounding_baseline=1.")
    pool = ranks.run_on_rank_zero(lambda: task_pool(run)) if settings.live_rounds else []
    set_seed(run.seed("ppo"))
    model = load_model(run.baseline_model, compute_dtype(run.recipe.model))
    prepare_for_training(model, run.recipe.model)
    policy = Policy(model, settings.lora)
    checkpoints = Checkpoints(out, settings.checkpoint_minutes)

    with policy_sampler(run, policy.adapted, out) if has_tasks else nullcontext() as sampler:
        training = _Training(run, out, policy, sampler, stored_rounds(stored, settings, run.rng("ppo")), pool)
        if checkpoints.latest:
            training.load(checkpoints.latest, checkpoints.state)
        elif sampler:
            log_metrics(out, round=0, live_episodes=0, **training.dev.check(0))
        with checkpoints, progress("PPO episodes", training.n_episodes) as reach:
            while training.next_round():
                reach(training.n_seen)
                for name in training.copies_due(copy_every) if copy_every else ():
                    training.save_policy(out / name)
                checkpoints.after(training.number, training.save)
        return training.conclude()


class _Training:
    def __init__(
        self, run: Run, out: Path, policy: Policy, sampler: Sampler | None, stored: list[Round], pool: Sequence[int]
    ) -> None:
        self._run = run
        self._settings = run.recipe.ppo
        self._out = out
        self._policy = policy
        self._stored = stored
        settings = run.recipe.ppo
        self._best = out / RESUME / "best"
        self._rng = random.Random()
        self._renderer = load_renderer(run, run.baseline_model)
        sizes = [*(len(batch.sampled) for batch in stored), *[settings.episodes_per_round] * settings.live_rounds]
        total_steps = sum(count_batches(size, settings.batch_size, settings.passes) for size in sizes)
        self._trainer = PpoTrainer(policy, settings, total_steps, self._rng)
        self._live = OnlineRounds(run, sampler, pool) if sampler and settings.live_rounds else None
        self._rewards = LiveRewards(run, self._rng) if self._live else None
        self._guards = Guards(run.recipe.guards)
        self.dev = DevChecks(run, sampler, lambda: self.save_policy(self._best), run.recipe.eval.temperature)
        self.n_episodes = sum(sizes)
        self.number = 0
        self.n_seen = 0
        self._n_live = 0

    def next_round(self) -> bool:
        """False when there is none left."""
        settings = self._settings
        optimizer = self._trainer.optimizer
        if self.n_seen == self.n_episodes or self._stopped:
            return False
        self._rng.seed(self._run.seed(f"round {self.number}"))
        batch, metrics = self._draw()
        # The schedule follows the episodes spent, however many of them dynamic sampling drops.
        optimizer.steps = max(optimizer.steps, self.n_seen * settings.passes // settings.batch_size)
        if batch.kept:
            metrics |= self._trainer.train_round(batch.kept, batch.live, stale=bool(metrics.get("staleness")))
        share = metrics.pop("groups_with_gradient", 0) / len(by_task(batch.sampled))
        metrics |= {"gradient_share": share, "sampled": len(batch.sampled), "trained_on": len(batch.kept)}
        self.number += 1
        self.n_seen += len(batch.sampled)
        self._n_live += len(batch.sampled) * batch.live

        tripped = self._guards.check(metrics, [one for one in batch.sampled if batch.live and one.trainable])
        for message in tripped.values():
            warn(f"Round {self.number}: {message}")
        if self._stopped:
            warn(f"guards.stop is set, so training ends at round {self.number}.")
        if self.number % settings.dev_every == 0 or self.n_seen == self.n_episodes or self._stopped:
            metrics |= self.dev.check(self.number, share)
            if world.IS_MAIN:
                append_episodes(self._out, batch.sampled)
        log_metrics(self._out, round=self.number, live_episodes=self._n_live, **metrics, guards=list(tripped))
        return True

    @property
    def _stopped(self) -> bool:
        return self._run.recipe.guards.stop and bool(self._guards.tripped)

    def _draw(self) -> tuple[Round, Metrics]:
        """The round with its step rewards, and what is known of it before training."""
        metrics: Metrics
        if self.number < len(self._stored):
            batch = self._stored[self.number]
            usable = batch.sampled
            metrics = {"source": "stored"}
        else:
            assert self._live and self._rewards, "live rounds need tasks"
            batch = self._live.draw(version=self.number)
            usable = [episode for episode in batch.sampled if episode.trainable]
            staleness = self.number - min(episode.policy_version for episode in usable)
            metrics = {"source": "live", **self._rewards.add_to(usable), **count_mishaps(batch.sampled)}
            metrics |= {"staleness": staleness}
        outcomes = [episode.outcome for episode in batch.sampled if episode.outcome is not None]
        metrics |= {"training_return": fmean(sum(episode.step_rewards) for episode in usable)}
        return batch, metrics | ({"outcome": fmean(outcomes)} if outcomes else {})

    def copies_due(self, every: int) -> Iterator[str]:
        if self.number % every == 0:
            yield f"batch-{self.number}"
        epochs, rest = divmod(self.number * self._settings.stored_epochs, len(self._stored) or 1)
        if self.number <= len(self._stored) and not rest:
            yield f"epoch-{epochs - 1}"

    def save_policy(self, folder: Path) -> None:
        self._policy.save(folder)
        ranks.run_on_rank_zero(lambda: self._renderer.save(folder))

    def save(self, folder: Path) -> dict[str, Any]:
        self._trainer.optimizer.save(folder)
        if self._rewards:
            self._rewards.save(folder / "estimator")
        _copy(self._best, folder / "best")
        return {
            "counts": [self.number, self.n_seen, self._n_live],
            "kl_weight": self._trainer.kl_weight,
            "dev": list(self.dev.scores.items()),
            "dev_temperature": self.dev.temperature,
            "guards": self._guards.history.model_dump(),
            "live": self._live and self._live.state(),
        }

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self._trainer.optimizer.load(folder)
        if self._live and self._rewards:
            self._rewards.load(folder / "estimator")
            self._live.restore(state["live"])
        _copy(folder / "best", self._best)
        self.number, self.n_seen, self._n_live = state["counts"]
        self._trainer.kl_weight = state["kl_weight"]
        self.dev.scores = dict(state["dev"])
        self.dev.temperature = state.get("dev_temperature", self.dev.temperature)
        self._guards.history = self._guards.history.model_validate(state["guards"])

    def conclude(self) -> Metrics:
        if self.dev.sampler:
            _copy(self._best, self._out)
        else:
            self.save_policy(self._out)
        n_stored = min(self.number, len(self._stored))
        counts = {"stored_rounds": n_stored, "live_rounds": self.number - n_stored, "live_episodes": self._n_live}
        return self.dev.conclude() | counts | {"guards": list(self._guards.tripped), **self._trainer.optimizer.summary}


def _copy(source: Path, target: Path) -> None:
    if world.IS_MAIN and source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
