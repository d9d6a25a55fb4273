"""Evaluating a model on the test tasks."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, read_episodes, write_episodes
from spa_rl.eval.metrics import headline, write_metrics
from spa_rl.pipeline.rendering import build_prompt, rollouts_of
from spa_rl.pipeline.run import Run
from spa_rl.rollout.journal import Journal
from spa_rl.rollout.pool import WorkerPool
from spa_rl.rollout.scoring import Scorer
from spa_rl.rollout.worker import RolloutWorker, ending_metrics
from spa_rl.runtime import ranks
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.seeds import derive_seed

# In `run.places`: a finished evaluation, of which only the episodes that met a harness error are played again.
PLAYED_BEFORE = "played_before"


def evaluate_baseline(run: Run, out: Path) -> Metrics:
    # SFT uses the recipe's prompt. The model before SFT must get it too, even if it has saved another.
    return _evaluate_model(run, run.baseline_model, out, build_prompt(run) if run.recipe.stop_after_sft else None)


def evaluate_final(run: Run, out: Path) -> Metrics:
    return _evaluate_model(run, run.path("merged"), out)


def _evaluate_model(run: Run, model: Path, out: Path, prompt: Prompt | None = None) -> Metrics:
    rollouts = replace(rollouts_of(run, model, prompt), recipe=run.recipe.for_evaluation())
    with rollouts.workers(out) as workers:
        return _evaluate(run, out, workers, run.model_label or _label(run, model), rollouts.renderer.prompt)


def _label(run: Run, model: Path) -> str:
    """A run's own model goes by its stage, which holds wherever the run is moved."""
    if model.is_relative_to(run.folder):
        return str(model.relative_to(run.folder))
    return str(model) if run.recipe.starts_from_sft else run.base_model


def _evaluate(run: Run, out: Path, workers: WorkerPool, model: str, prompt: Prompt, has_tokens: bool = True) -> Metrics:
    recipe = run.recipe
    settings = recipe.eval
    seed = recipe.seed if settings.seed is None else settings.seed
    tasks = [task for task in run.eval_tasks for _ in range(settings.rollouts)]
    workers.set_top_p_and_k(settings.top_p, settings.top_k)
    if PLAYED_BEFORE in run.places:
        ranks.run_on_rank_zero(lambda: Journal(out).add(read_episodes(run.path(PLAYED_BEFORE))))
    episodes = workers.play_with_journal(out, tasks, settings.temperature, derive_seed(seed, "eval"), "evaluating")
    if all(episode.outcome is None for episode in episodes):
        raise UserError(
            f"All {len(episodes)} episodes met a harness error, so there is no score. The first: {episodes[0].error}. "
            "Fix that, and run the same command again."
        )
    if recipe.agent.crash_reward is None and all(episode.crash for episode in episodes if episode.outcome is not None):
        ranks.run_on_rank_zero(lambda: Journal(out).clear())
        raise UserError(
            "The agent crashed in every episode. Correct it or, if the model's replies are the cause, state the score "
            f"of a crash with agent.crash_reward=0. {next(episode.crash for episode in episodes if episode.crash)}"
        )
    # An endpoint bills each reply, so it gets the fewest replays.
    timed = settings if has_tokens else settings.model_copy(update={"timing_seconds": 0})
    timing = workers.time_alone(episodes, timed, derive_seed(seed, "eval"))
    if not has_tokens:
        # An endpoint's ids stand for whole messages. So it has no count of tokens, and no time for each.
        timing["timing"].pop("model_seconds_a_token", None)
        episodes = [_without_token_ids(episode) for episode in episodes]
    episodes = [_as_evaluated(run, episode) for episode in episodes]
    ranks.run_on_rank_zero(lambda: write_episodes(out, episodes))
    ranks.run_on_rank_zero(lambda: run.source.write_beside(out, episodes, model))
    mishaps = ending_metrics(episodes)
    sampling = settings.model_dump(include={"temperature", "top_p", "top_k", "rollouts"}) | {"seed": seed}
    sampling |= recipe.rollout.model_dump(include={"max_reply_tokens", "engine", "history_turns"})
    sampling |= {"max_turns": run.source.turn_limit, "max_context": recipe.model.max_context}
    sampling["prompt"] = f"{derive_seed(prompt.model_dump(exclude={'rules_in_episodes'})):08x}"
    sampling |= recipe.model.model_dump(
        include={"min_pixels", "max_pixels", "processor_options"}, exclude_defaults=True
    )
    notes = timing | {"model": model, "split": settings.split, "sampling": sampling}
    if recipe.judge.url:
        rubric = derive_seed(recipe.judge.rubric, recipe.judge.request_options)
        notes["judge"] = f"{recipe.judge.model}, rubric {rubric:08x}, share {recipe.judge.share:g}"
    metrics = ranks.run_on_rank_zero(lambda: write_metrics(out, episodes, mishaps | run.source.result_labels | notes))
    return headline(metrics) | mishaps


def _without_token_ids(episode: Episode) -> Episode:
    return episode.changed(turns=[turn.changed(context_ids=[], reply_ids=[]) for turn in episode.turns])


def _as_evaluated(run: Run, episode: Episode) -> Episode:
    """Return the episodes as an evaluation stores them.

    The rewards are those that the environment paid, so that they depend on no setting of training.
    """
    assert episode.task is not None
    paid = [turn.env_reward for turn in episode.turns]
    return episode.with_turn_values(progress=paid, reward=paid).changed(cluster=run.source.cluster_of(episode.task))


def evaluate_endpoint(url: str, model: str, run: Run, out: Path) -> Metrics:
    from spa_rl.rollout.endpoint import ChatEndpoint  # Its client takes a second to import.

    with closing(ChatEndpoint(url, model, build_prompt(run), run.recipe.rollout.batch_size)) as chat:
        # The endpoint counts tokens, so the context has no limit of ours.
        scorer = Scorer(run.recipe.for_evaluation(), run.source.tasks, chat.reply_opening)
        worker = RolloutWorker(chat, chat, run.source.tasks, run.recipe.rollout, 1 << 60, scorer)
        return _evaluate(run, out, WorkerPool(worker, on_every_rank=False), model, build_prompt(run), has_tokens=False)
