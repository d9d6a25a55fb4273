"""Training on stored episodes, then on live ones. The checkpoint that does best on dev is kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import fmean

from transformers import set_seed

from spa_rl.console import progress, say, warn
from spa_rl.episode import Episode, read_episodes
from spa_rl.exploration.rollouts import count_mishaps
from spa_rl.exploration.sampler import Sampler, policy_sampler
from spa_rl.ppo.guards import Guards
from spa_rl.ppo.policy import Policy
from spa_rl.ppo.rounds import LiveRounds, Round, by_task, require_playable, stored_rounds, task_pool
from spa_rl.ppo.trainer import PpoTrainer
from spa_rl.prm.live import LiveRewards
from spa_rl.prm.rewards import idling_pays
from spa_rl.run import Run, Summary
from spa_rl.training import ranks
from spa_rl.training.batches import count_batches
from spa_rl.training.experts import load_renderer
from spa_rl.training.log import log_figures
from spa_rl.training.models import compute_dtype, load_model, prepare_for_training


def train_ppo(run: Run, out: Path) -> Summary:
    return fit_policy(run, out, read_episodes(run.path("rewards")) if run.recipe.ppo.stored_epochs else [])


def fit_policy(
    run: Run, out: Path, stored: list[Episode], has_shop: bool = True, checkpoint_every: int | None = None
) -> Summary:
    """`out` gets the best policy on dev or, with no shop, the last. `checkpoint_every` rounds, a copy is kept too."""
    settings, rng = run.recipe.ppo, run.rng("ppo")
    if settings.live_rounds and idling_pays(run.recipe.rewards):
        warn("These rewards pay for any valid step, so live rounds learn to idle. Set rewards.grounding_baseline=1.")
    pool = ranks.on_main(lambda: task_pool(run)) if settings.live_rounds else []
    renderer = load_renderer(run, run.path("sft_merged"))
    set_seed(run.seed("ppo"))
    model = load_model(run.path("sft_merged"), compute_dtype(run.recipe.model))
    prepare_for_training(model, run.recipe.model)
    policy = Policy(model, settings.lora)

    first_rounds = stored_rounds(stored, settings, rng)
    sizes = [*(len(batch.sampled) for batch in first_rounds), *[settings.episodes_per_round] * settings.live_rounds]
    total_steps = sum(count_batches(size, settings.batch_size, settings.passes) for size in sizes)
    guards, n_seen, number = Guards(run.recipe.guards), 0, 0

    def save(folder: Path) -> None:
        policy.save(folder)
        ranks.on_main(lambda: renderer.save(folder))

    with (
        policy_sampler(run, policy.adapted, out) if has_shop else nullcontext() as sampler,
        progress("PPO episodes", sum(sizes)) as reach,
    ):
        trainer = PpoTrainer(policy, settings, total_steps, rng)
        dev = _DevChecks(run, sampler, lambda: save(out))
        if sampler:
            log_figures(out, round=0, live_episodes=0, **dev.check(0))
        n_live = 0
        for number, (batch, figures) in enumerate(_rounds(run, sampler, first_rounds, pool), 1):
            # The schedule follows the episodes spent, however many of them dynamic sampling drops.
            trainer.optimiser.steps = max(trainer.optimiser.steps, n_seen * settings.passes // settings.batch_size)
            figures |= _train(trainer, batch)
            n_seen, n_live = n_seen + len(batch.sampled), n_live + len(batch.sampled) * batch.live
            reach(n_seen)
            tripped = guards.check(figures, [episode for episode in batch.sampled if batch.live and episode.trainable])
            for message in tripped.values():
                warn(f"Round {number}: {message}")
            stopping = bool(tripped) and run.recipe.guards.stop
            if number % settings.dev_every == 0 or n_seen == sum(sizes) or stopping:
                figures |= dev.check(number, figures["gradient_share"])
            log_figures(out, round=number, live_episodes=n_live, **figures, guards=list(tripped))
            if checkpoint_every:
                for name in _checkpoint_names(number, checkpoint_every, len(first_rounds), settings.stored_epochs):
                    save(out / name)
            if stopping:
                warn(f"guards.stop is set, so training ends at round {number}.")
                break

    if not sampler:
        save(out)
    n_stored = min(number, len(first_rounds))
    counts = {"stored_rounds": n_stored, "live_rounds": number - n_stored, "live_episodes": n_live}
    return dev.conclude() | counts | {"guards": list(guards.tripped), **trainer.optimiser.summary}


@dataclass
class _DevChecks:
    """Where there is no sampler, they do nothing."""

    run: Run
    sampler: Sampler | None
    keep_policy: Callable[[], None]
    scores: dict[int, float] = field(default_factory=dict)

    def check(self, number: int, gradient_share: float | None = None) -> Summary:
        if self.sampler is None:
            return {}
        run = self.run
        episodes = self.sampler.play(
            ranks.on_main(lambda: run.dev_tasks), run.recipe.eval.temperature, run.seed("dev"), number
        )
        require_playable(episodes)
        self.scores[number] = score = fmean(_outcomes(episodes))
        groups = "" if gradient_share is None else f", and {gradient_share:.0%} of groups gave a gradient"
        say(f"  round {number}: dev score {score:.3f}{groups}")
        if score == max(self.scores.values()):
            self.keep_policy()
        return {"dev_score": score, "dev_success": fmean(outcome == 1 for outcome in _outcomes(episodes))}

    def conclude(self) -> Summary:
        if not self.scores:
            return {}
        best = max(reversed(self.scores), key=self.scores.__getitem__)
        if best == 0:
            warn("Every PPO checkpoint did worse on dev than the SFT model, so the final model is the SFT model.")
        return {"best_round": best, "dev_score_before": self.scores[0], "dev_score": self.scores[best]}


def _rounds(
    run: Run, sampler: Sampler | None, first_rounds: list[Round], pool: Sequence[int]
) -> Iterator[tuple[Round, Summary]]:
    """Each round with its step rewards, and what is known of it before training."""
    for batch in first_rounds:
        yield batch, {"source": "stored", "training_return": _mean_return(batch.sampled)}
    if not run.recipe.ppo.live_rounds:
        return
    assert sampler, "live rounds need a shop"
    live, rewards = LiveRounds(run, sampler, pool), LiveRewards(run)
    for version in count(len(first_rounds)):
        if (drawn := live.draw(version)) is None:
            return
        usable = [episode for episode in drawn.sampled if episode.trainable]
        figures = {"source": "live", **rewards.add_to(usable), "training_return": _mean_return(usable)}
        figures["outcome"] = fmean(_outcomes(drawn.sampled))
        figures["staleness"] = version - min(episode.policy_version for episode in usable)
        yield drawn, figures | count_mishaps(drawn.sampled)


def _train(trainer: PpoTrainer, batch: Round) -> Summary:
    figures = trainer.train_round(batch.kept, batch.live) if batch.kept else {}
    share = figures.pop("groups_with_gradient", 0) / len(by_task(batch.sampled))
    return figures | {"gradient_share": share, "sampled": len(batch.sampled), "trained_on": len(batch.kept)}


def _checkpoint_names(number: int, every: int, n_stored_rounds: int, n_epochs: int) -> Iterator[str]:
    if number % every == 0:
        yield f"batch-{number}"
    if number <= n_stored_rounds and number * n_epochs % n_stored_rounds == 0:
        yield f"epoch-{number * n_epochs // n_stored_rounds - 1}"


def _mean_return(episodes: Sequence[Episode]) -> float:
    return fmean(sum(episode.step_rewards) for episode in episodes)


def _outcomes(episodes: Sequence[Episode]) -> list[float]:
    return [episode.outcome for episode in episodes if episode.outcome is not None]
