"""The stages in order: what each reads, which settings shape it, and the code that does it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spa_rl.config import Recipe
from spa_rl.envs.webshop.generator import generate_shop
from spa_rl.eval.stage import evaluate
from spa_rl.exploration.stage import explore
from spa_rl.ppo.stage import train_ppo
from spa_rl.pretrain.stage import pretrain
from spa_rl.prm.rewards import reward_exploration
from spa_rl.prm.stage import train_estimator
from spa_rl.run import Run, Summary
from spa_rl.sft.stage import train_sft
from spa_rl.training.experts import select_experts
from spa_rl.training.models import check_model, merge


@dataclass(frozen=True)
class Stage:
    # Also its folder in the run.
    name: str
    # The `spa-rl` command that runs it alone.
    command: str
    work: Callable[[Run, Path], Summary]
    needs: tuple[str, ...]
    # Recipe keys, or whole sections. Those of the stages that it needs count through them.
    settings: tuple[str, ...] = ()
    # Finds in seconds the mistakes that would stop this stage or a later one, hours in.
    check: Callable[[Run], object] = lambda run: None


def plan(recipe: Recipe) -> list[Stage]:
    """A recipe that brings its own shop or model has no stage to make one."""
    shop = () if recipe.shop.path else ("shop",)
    base = () if recipe.model.name else ("base",)
    stored = ("rewards",) if recipe.ppo.stored_epochs else ()
    rendering = ("seed", "prompt", "model.name", "model.max_context")
    evaluation = ("eval", "rollout")
    stages = [
        Stage("shop", "sft", _generate_shop, (), ("shop.products", "shop.seed")),
        Stage("experts", "sft", select_experts, shop, ("shop.test_tasks", "shop.dev_tasks", "inputs"), _check_tasks),
        Stage("base", "sft", pretrain, ("experts",), ("pretrain", *rendering)),
        Stage("sft", "sft", train_sft, ("experts", *base), ("sft", *rendering), _check_model),
        Stage("sft_merged", "merge", _merge_sft, ("sft",)),
        Stage("eval_baseline", "eval", partial(evaluate, model="sft_merged"), ("sft_merged",), evaluation),
        Stage("explore", "explore", explore, ("sft_merged",), ("explore", "rollout")),
        Stage("prm", "prm", train_estimator, ("explore",), ("prm",)),
        Stage("rewards", "rewards", reward_exploration, ("prm",), ("rewards",)),
        Stage("ppo", "ppo", train_ppo, ("prm", *stored), ("ppo", "rewards", "eval.temperature")),
        Stage("merged", "merge", _merge_ppo, ("ppo",)),
        Stage("eval", "eval", partial(evaluate, model="merged"), ("merged",), evaluation),
    ]
    brought = {"shop", "base"} - {*shop, *base}
    return [stage for stage in stages if stage.name not in brought]


def _check_tasks(run: Run) -> object:
    return run.test_tasks, run.dev_tasks, run.exploration_tasks, run.expert_file


def _check_model(run: Run) -> None:
    check_model(run.base_model, run.recipe)


def _generate_shop(run: Run, out: Path) -> Summary:
    return generate_shop(out, run.recipe.shop.products, run.recipe.shop.seed)


def _merge_sft(run: Run, out: Path) -> Summary:
    merge(run.base_model, run.folder / "sft", out)
    return {}


def _merge_ppo(run: Run, out: Path) -> Summary:
    merge(run.folder / "sft_merged", run.folder / "ppo", out)
    return {}
