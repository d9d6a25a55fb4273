"""The stages that fit the credit method, audit it, and give episodes their credit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from statistics import fmean

from spa_rl.algorithms.shaping import sample_for_ppo
from spa_rl.credit.assigner import CreditAssigner
from spa_rl.credit.audit import audit
from spa_rl.credit.context import CreditContext
from spa_rl.credit.policies import Baseline
from spa_rl.credit.validation import split_by_task
from spa_rl.data.episode import read_episodes, write_episodes
from spa_rl.eval.metrics import mean_of_known
from spa_rl.pipeline.rendering import load_renderer, rollouts_of
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.runtime import ranks, world
from spa_rl.runtime.console import say
from spa_rl.runtime.files import read_json, write_json
from spa_rl.runtime.log import Metrics

VALIDATION_TASKS_FILE = "validation_tasks.json"


@contextmanager
def open_credit(run: Run, out: Path, fitted: Path | None = None) -> Iterator[CreditAssigner]:
    """The recipe's method, with the baseline as its policy. `out` is for the logs of any server."""
    with ExitStack() as stack:
        policy = Baseline(cache(lambda: rollouts_of(run, run.baseline_model)), out, stack)
        folder = fitted or run.path("prm")
        yield CreditAssigner(CreditContext(run.recipe, folder, run.baseline_model, run.recipe.rng("prm"), policy))


def fit_credit(run: Run, out: Path) -> Metrics:
    with open_credit(run, out, fitted=out) as credit:
        context = credit.context
        training = explored_episodes(run)
        if "held_out" in run.places:
            context.held_out = read_episodes(run.path("held_out"))
        else:
            training, context.held_out = split_by_task(training, run.recipe.prm.validation_share, context.rng)
        metrics = credit.fit(training)
    if world.IS_MAIN:
        write_json(out / VALIDATION_TASKS_FILE, list(dict.fromkeys(episode.task for episode in context.held_out)))
        if (out / "config.json").is_file():  # A model needs its tokenizer.
            load_renderer(run, run.baseline_model).save(out)
    return {"training_episodes": len(training), "validation_episodes": len(context.held_out), **metrics}


def audit_credit(run: Run, out: Path) -> Metrics:
    held_out = set(read_json(run.path("prm") / VALIDATION_TASKS_FILE))
    episodes = [episode for episode in explored_episodes(run) if episode.task in held_out]
    with open_credit(run, out) as credit:
        episodes = credit.with_credit(episodes)
    truth = run.source.true_progress(episodes)
    if truth is None:
        say("  These tasks do not tell what each turn was worth, so the audit leaves that part out.")
    name = run.recipe.rewards.credit
    findings = audit(name, episodes, truth, credit.context)
    if world.IS_MAIN:
        write_json(out / "audit.json", {"version": 1} | findings)
    return {key: findings[key] for key in ("episodes", "r2", "calibration_error")} | findings["placement"].get(name, {})


def reward_exploration(run: Run, out: Path) -> Metrics:
    explored = explored_episodes(run)
    episodes = sample_for_ppo(explored, run.recipe)
    with open_credit(run, out) as credit:
        episodes, metrics = credit.with_rewards(episodes)
    ranks.run_on_rank_zero(lambda: write_episodes(out, episodes))
    checks = [turn.grounding for episode in episodes for turn in episode.turns if turn.grounding]
    return {
        "episodes": len(episodes),
        "left_out_by_max_episodes": len(explored) - len(episodes),
        "mean_return": fmean(sum(episode.step_rewards) for episode in episodes),
        "valid_actions": mean_of_known(check.valid for check in checks),
        **metrics,
    }


def credit_test_episodes(run: Run, out: Path) -> Metrics:
    """Give both evaluations' episodes the credit and rewards that training would, for the report alone."""
    credits = {}
    with open_credit(run, out) as credit:
        for stage in ("eval_baseline", "eval"):
            episodes, _ = credit.with_rewards(read_episodes(run.path(stage)))
            (out / stage).mkdir()
            write_episodes(out / stage, episodes)
            credits[stage] = [[turn.credit for turn in episode.turns] for episode in episodes]
    write_json(out / "progress.json", {"version": 1, **credits}, indent=None)
    return {}
