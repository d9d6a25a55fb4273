"""PPO on stored episodes, then on live ones. The checkpoint that does best on dev is kept."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from transformers import set_seed

from spa_rl.chat import Renderer
from spa_rl.console import say, track, warn
from spa_rl.episode import Episode, read_episodes
from spa_rl.errors import UserError
from spa_rl.exploration.rollouts import Player, count_mishaps
from spa_rl.ppo.policy import Policy
from spa_rl.ppo.trainer import PpoTrainer
from spa_rl.prm.estimator import load_estimator
from spa_rl.prm.rewards import add_rewards
from spa_rl.run import Run, Summary
from spa_rl.training.batches import count_batches, micro_batches, shuffled_batches
from spa_rl.training.log import log_figures
from spa_rl.training.models import load_model, prepare_for_training


def train_ppo(run: Run, out: Path) -> Summary:
    settings, rng = run.recipe.ppo, run.rng("ppo")
    set_seed(run.seed("ppo"))
    model, renderer = load_model(run.folder / "sft_merged"), Renderer.load(run.folder / "sft_merged")
    prepare_for_training(model, run.recipe.model)
    policy = Policy(model, settings.lora)
    player = Player.of(run, policy.language_model, renderer)

    stored = read_episodes(run.folder / "rewards") if settings.stored_epochs else []
    stored_rounds = list(shuffled_batches(stored, settings.episodes_per_round, settings.stored_epochs, rng))
    sizes = [*map(len, stored_rounds), *[settings.episodes_per_round] * settings.live_rounds]
    total_steps = sum(count_batches(size, settings.batch_size, settings.passes) for size in sizes)
    trainer = PpoTrainer(policy, settings, total_steps, rng)

    dev_scores: dict[int, float] = {}

    def check_on_dev(number: int) -> None:
        score = _mean_outcome(list(player.play(run.dev_tasks, run.recipe.eval.temperature, run.seed("dev"), number)))
        say(f"  round {number}: dev score {score:.3f}")
        log_figures(out, round=number, dev_score=score)
        dev_scores[number] = score
        if score == max(dev_scores.values()):
            policy.save(out)

    check_on_dev(0)
    for number, episodes in enumerate(track(_rounds(run, player, stored_rounds), "PPO rounds", len(sizes)), 1):
        usable = [episode for episode in episodes if episode.trainable]
        log_figures(
            out,
            round=number,
            source="stored" if number <= len(stored_rounds) else "live",
            outcome=_mean_outcome(episodes),
            training_return=fmean(sum(episode.step_rewards) for episode in usable),
            untrainable=len(episodes) - len(usable),
            **trainer.train_round(usable),
            **count_mishaps(episodes),
        )
        if number % settings.dev_every == 0 or number == len(sizes):
            check_on_dev(number)

    renderer.save(out)
    best = max(reversed(dev_scores), key=dev_scores.__getitem__)
    if best == 0:
        warn("Every PPO checkpoint did worse on dev than the SFT model, so the final model is the SFT model.")
    return {
        "stored_rounds": len(stored_rounds),
        "live_rounds": settings.live_rounds,
        "best_round": best,
        "dev_score_before": dev_scores[0],
        "dev_score": dev_scores[best],
        "skipped_steps": trainer.optimiser.skipped_steps,
    }


def _rounds(run: Run, player: Player, stored_rounds: list[Sequence[Episode]]) -> Iterator[Sequence[Episode]]:
    """A live round is sampled only when asked for, by the policy as it then stands."""
    yield from stored_rounds
    settings, rng = run.recipe.ppo, run.rng("live tasks")
    if not settings.live_rounds:
        return
    estimator = load_estimator(run.folder / "prm")
    for version in range(len(stored_rounds), len(stored_rounds) + settings.live_rounds):
        tasks = rng.choices(run.splits.train, k=settings.episodes_per_round)
        episodes = list(player.play(tasks, settings.temperature, run.seed(f"live {version}"), version))
        usable = [episode for episode in episodes if episode.trainable]
        add_rewards(estimator, micro_batches(usable, run.recipe.prm.micro_batch_size), run.recipe.rewards)
        yield episodes


def _mean_outcome(episodes: Sequence[Episode]) -> float:
    if not any(episode.trainable for episode in episodes):
        raise UserError(f"No episode of a PPO round could be played: {count_mishaps(episodes)['endings']}.")
    return fmean(episode.outcome for episode in episodes if episode.outcome is not None)
