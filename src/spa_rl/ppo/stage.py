"""PPO on stored episodes, then on live ones. The checkpoint that does best on dev is kept."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

from transformers import set_seed

from spa_rl.console import say, track, warn
from spa_rl.episode import Episode, read_episodes
from spa_rl.errors import UserError
from spa_rl.exploration.rollouts import count_mishaps
from spa_rl.exploration.sampler import Sampler, policy_sampler
from spa_rl.ppo.policy import Policy
from spa_rl.ppo.trainer import PpoTrainer
from spa_rl.prm.estimator import load_estimator
from spa_rl.prm.rewards import add_rewards, idling_pays
from spa_rl.prm.scoring import add_progress
from spa_rl.run import Run, Summary
from spa_rl.training import ranks
from spa_rl.training.batches import count_batches, shuffled_batches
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
    renderer = load_renderer(run, run.path("sft_merged"))
    set_seed(run.seed("ppo"))
    model = load_model(run.path("sft_merged"), compute_dtype(run.recipe.model))
    prepare_for_training(model, run.recipe.model)
    policy = Policy(model, settings.lora)

    stored_rounds = list(shuffled_batches(stored, settings.episodes_per_round, settings.stored_epochs, rng))
    sizes = [*map(len, stored_rounds), *[settings.episodes_per_round] * settings.live_rounds]
    total_steps = sum(count_batches(size, settings.batch_size, settings.passes) for size in sizes)
    trainer = PpoTrainer(policy, settings, total_steps, rng)
    dev_scores: dict[int, float] = {}

    def save(folder: Path) -> None:
        policy.save(folder)
        ranks.on_main(lambda: renderer.save(folder))

    def check_on_dev(sampler: Sampler, number: int) -> None:
        tasks = ranks.on_main(lambda: run.dev_tasks)
        dev_scores[number] = _mean_outcome(sampler.play(tasks, run.recipe.eval.temperature, run.seed("dev"), number))
        say(f"  round {number}: dev score {dev_scores[number]:.3f}")
        log_figures(out, round=number, dev_score=dev_scores[number])
        if dev_scores[number] == max(dev_scores.values()):
            save(out)

    with policy_sampler(run, policy.adapted, out) if has_shop else nullcontext() as sampler:
        if sampler:
            check_on_dev(sampler, 0)
        for number, episodes in enumerate(track(_rounds(run, sampler, stored_rounds), "PPO rounds", len(sizes)), 1):
            live = number > len(stored_rounds)
            usable = [episode for episode in episodes if episode.trainable or not live]
            log_figures(
                out,
                round=number,
                source="live" if live else "stored",
                training_return=fmean(sum(episode.step_rewards) for episode in usable),
                **trainer.train_round(usable),
                **({"outcome": _mean_outcome(episodes), **count_mishaps(episodes)} if live else {}),
            )
            if sampler and (number % settings.dev_every == 0 or number == len(sizes)):
                check_on_dev(sampler, number)
            if checkpoint_every:
                for name in _checkpoint_names(number, checkpoint_every, len(stored_rounds), settings.stored_epochs):
                    save(out / name)

    summary = {"stored_rounds": len(stored_rounds), "live_rounds": settings.live_rounds, **trainer.optimiser.summary}
    if not dev_scores:
        save(out)
        return summary
    best = max(reversed(dev_scores), key=dev_scores.__getitem__)
    if best == 0:
        warn("Every PPO checkpoint did worse on dev than the SFT model, so the final model is the SFT model.")
    return {"best_round": best, "dev_score_before": dev_scores[0], "dev_score": dev_scores[best], **summary}


def _checkpoint_names(number: int, every: int, n_stored_rounds: int, n_epochs: int) -> Iterator[str]:
    if number % every == 0:
        yield f"batch-{number}"
    if number <= n_stored_rounds and number * n_epochs % n_stored_rounds == 0:
        yield f"epoch-{number * n_epochs // n_stored_rounds - 1}"


def _rounds(run: Run, sampler: Sampler | None, stored_rounds: list[Sequence[Episode]]) -> Iterator[Sequence[Episode]]:
    """A live round is sampled only when asked for, by the policy as it then stands."""
    yield from stored_rounds
    settings, rng = run.recipe.ppo, run.rng("live tasks")
    if not settings.live_rounds:
        return
    assert sampler, "live rounds need a shop"
    estimator = load_estimator(run.path("prm"), compute_dtype(run.recipe.model))
    training_tasks = ranks.on_main(lambda: run.splits.train)
    for version in range(len(stored_rounds), len(stored_rounds) + settings.live_rounds):
        tasks = rng.choices(training_tasks, k=settings.episodes_per_round)
        episodes = sampler.play(tasks, settings.temperature, run.seed(f"live {version}"), version)
        _require_playable(episodes)
        usable = [episode for episode in episodes if episode.trainable]
        add_progress(estimator, usable, run.recipe.prm.micro_batch_size)
        add_rewards(usable, run.recipe.rewards)
        yield episodes


def _require_playable(episodes: Sequence[Episode]) -> None:
    if not any(episode.trainable for episode in episodes):
        raise UserError(f"No episode of a PPO round could be played: {count_mishaps(episodes)['endings']}.")


def _mean_outcome(episodes: Sequence[Episode]) -> float:
    _require_playable(episodes)
    return fmean(episode.outcome for episode in episodes if episode.outcome is not None)
