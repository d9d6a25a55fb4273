"""The stages in order: what each reads, which settings shape it, and the code that does it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.credit.audit import audit_estimator, credit_test_episodes
from spa_rl.credit.estimator import train_estimator
from spa_rl.envs.webshop.generator import generate_shop
from spa_rl.envs.webshop.importing import import_shop
from spa_rl.models.checks import check_model
from spa_rl.models.hubs import fetch_model
from spa_rl.models.loading import compute_dtype
from spa_rl.models.merging import merge
from spa_rl.models.model_card import write_model_card
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.credit import reward_exploration
from spa_rl.pipeline.stages.evaluate import evaluate_baseline, evaluate_final
from spa_rl.pipeline.stages.experts import load_renderer, select_experts
from spa_rl.pipeline.stages.explore import explore
from spa_rl.pipeline.stages.reference import evaluate_references
from spa_rl.trainers.pretrain.loop import pretrain
from spa_rl.trainers.rl.loop import train_ppo
from spa_rl.trainers.sft.loop import train_sft

_SHOP = ("shop.data", "shop.goals", "shop.tagger", "shop.products", "shop.adverts", "shop.seed")
_OWN_TASKS = ("tasks.test_tasks", "tasks.dev_tasks", "tasks.code_seconds", "tasks.code_memory_mb")


@dataclass(frozen=True)
class Stage:
    # Also its folder in the run.
    name: str
    # The `spa-rl` command that runs it alone.
    command: str
    work: Callable[[Run, Path], Metrics]
    needs: tuple[str, ...]
    # Recipe keys, or whole sections. Those of the stages that it needs count through them.
    settings: tuple[str, ...] = ()
    # Finds in seconds the mistakes that would stop this stage or a later one, hours in.
    check: Callable[[Run], object] = lambda run: None
    # Its inputs fix its result, so making it again outdates no later stage.
    exact: bool = False


def plan(recipe: Recipe) -> list[Stage]:
    """A recipe has no stage to make a shop or model that it brings, nor one whose result it does not use."""
    shop = ("shop",) if recipe.uses_shop and not recipe.shop.brought else ()
    base = () if recipe.model.name else ("base",)
    baseline = ("sft_merged",) if recipe.uses_sft else ()
    explored = ("explore",) if recipe.needs_exploration else ()
    estimator = ("prm",) if recipe.rewards.credit == "progress" else ()
    stored = ("rewards",) if recipe.ppo.stored_epochs else ()
    tasks = ("shop.test_tasks", "shop.dev_tasks", "inputs") + (() if recipe.uses_shop else _OWN_TASKS)
    teacher = ("teacher", "seed", "rollout.max_turns") if recipe.teacher_agent else ()
    rendering = ("seed", "prompt", "model.name", "model.max_context", "model.precision")
    # With no SFT, the stages that would have followed it come first.
    first = () if baseline else tasks + rendering
    exploration = ("explore.tasks", "explore.rollouts", "explore.temperature", "rollout", *first)
    training = ("ppo", "rewards", "guards", "explore.used_episodes", "rollout", *first)
    evaluation = ("eval", "rollout")
    stages = [
        Stage("shop", "sft", _make_shop, (), _SHOP),
        Stage("experts", "sft", select_experts, shop, tasks + teacher, _check_tasks),
        Stage("base", "sft", pretrain, ("experts",), ("pretrain", *rendering)),
        Stage("sft", "sft", train_sft, ("experts", *base), ("sft", *rendering), _check_model),
        Stage("sft_merged", "merge", _merge_sft, ("sft",), exact=True),
        Stage("eval_baseline", "eval", evaluate_baseline, baseline, evaluation + first, _check_start),
        Stage("explore", "explore", explore, baseline, exploration),
        Stage("prm", "prm", train_estimator, ("explore",), ("prm", "explore.used_episodes")),
        Stage("audit", "prm", audit_estimator, ("prm",)),
        Stage("rewards", "rewards", reward_exploration, ("explore", *estimator), ("rewards", "explore.used_episodes")),
        Stage("ppo", "ppo", train_ppo, (*baseline, *explored, *estimator, *stored), training),
        Stage("merged", "merge", _merge_ppo, ("ppo",), exact=True),
        Stage("eval", "eval", evaluate_final, ("merged",), evaluation),
        Stage("credit", "eval", credit_test_episodes, ("prm", "eval_baseline", "eval")),
        Stage("reference", "eval", evaluate_references, ("experts",), ("eval.tasks", "rollout.max_turns")),
    ]
    optional: dict[str, object] = {"shop": shop, "base": base, "explore": explored, "rewards": stored}
    optional |= dict.fromkeys(("experts", "sft", "sft_merged"), baseline)
    optional |= dict.fromkeys(("prm", "audit", "credit"), estimator)
    optional["reference"] = recipe.uses_shop and not recipe.shop.url
    return [stage for stage in stages if optional.get(stage.name, True)]


def stage_named(recipe: Recipe, name: str) -> Stage:
    return next(stage for stage in plan(recipe) if stage.name == name)


def _check_tasks(run: Run) -> object:
    return run.test_tasks, run.dev_tasks, run.recipe.needs_exploration and run.exploration_tasks


def _check_start(run: Run) -> None:
    if not run.recipe.uses_sft:
        _check_tasks(run)
        _check_model(run)


def _check_model(run: Run) -> None:
    check_model(run.base_model, run.recipe)


def _make_shop(run: Run, out: Path) -> Metrics:
    settings = run.recipe.shop
    if settings.data:
        return import_shop(settings.data, out, settings.goals, settings.tagger, settings.seed).metrics
    return generate_shop(out, settings.products, settings.seed, settings.adverts)


def _merge_sft(run: Run, out: Path) -> Metrics:
    return _merge(run, fetch_model(run.base_model), "sft", out)


def _merge_ppo(run: Run, out: Path) -> Metrics:
    return _merge(run, run.baseline_model, "ppo", out)


def _merge(run: Run, base: Path, stage: str, out: Path) -> Metrics:
    merge(base, run.path(stage), out, compute_dtype(run.recipe.model), load_renderer(run, run.path(stage)))
    write_model_card(out, run.recipe, stage.upper())
    return {}
