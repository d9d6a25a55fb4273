"""The stages in order: what each reads, which settings shape it, and the code that does it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from spa_rl.config.model import IMAGE_KEYS
from spa_rl.config.recipe import Recipe
from spa_rl.envs.registry import open_source
from spa_rl.models.checks import check_model, require_sight
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.credit import audit_credit, credit_test_episodes, fit_credit, reward_exploration
from spa_rl.pipeline.stages.evaluate import evaluate_baseline, evaluate_final
from spa_rl.pipeline.stages.experts import select_experts
from spa_rl.pipeline.stages.explore import explore
from spa_rl.pipeline.stages.reference import evaluate_references
from spa_rl.pipeline.stages.training import fine_tune, merge_ppo, merge_sft, pretrain_base, reinforce
from spa_rl.runtime.log import Metrics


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
    """Return the stages of a recipe.

    A recipe has no stage to make tasks or a model that it brings, nor one whose result it does not use.
    """
    return [stage for stage, is_used in _every_stage(recipe) if is_used]


def stage_named(recipe: Recipe, name: str) -> Stage:
    return next(stage for stage, _ in _every_stage(recipe) if stage.name == name)


def _every_stage(recipe: Recipe) -> Iterator[tuple[Stage, object]]:
    """Yield every stage, with whether the recipe uses it."""
    source = open_source(recipe, Path)
    built = (source.build_stage[0],) if source.build_stage else ()
    base = () if recipe.model.name else ("base",)
    uses_rl = not recipe.stop_after_sft
    baseline = ("sft_merged",) if recipe.starts_from_sft else ()
    explored = ("explore",) if recipe.needs_exploration else ()
    fitted = ("prm",) if recipe.fits_credit else ()
    calibrated = fitted and recipe.rewards.part("credit").says("predicts_outcome", True)
    offline = ("rewards",) if recipe.ppo.stored_epochs and uses_rl else ()
    experts = ("experts",) if recipe.ppo.add_experts else ()

    tasks = (*source.settings, "inputs", "prompt.tools")
    teacher = ("teacher.agent", "teacher.rollouts", "seed", "rollout.max_turns") if recipe.teacher_agent else ()
    rendering = (
        "seed",
        "prompt",
        "model.name",
        "model.max_context",
        "model.precision",
        "rollout.history_turns",
        *_with_options("model.family"),
        *IMAGE_KEYS,
    )
    # With no SFT, the stages that would have followed it come first.
    start = baseline or base or built
    first = () if baseline or base else tasks + rendering
    playing = ("rollout", "agent", "judge", *(f"environments.{name}.max_turns" for name in recipe.environments))
    shares = tuple(f"environments.{name}.weight" for name in recipe.environments)
    exploration = ("explore.tasks", "explore.rollouts", "explore.temperature", *playing, *shares, *first)
    fitting = ("prm", "explore.used_episodes", *_with_options("rewards.credit"))
    rewarding = ("rewards", "explore.used_episodes")
    training = ("ppo", "guards", "teacher.model", *rewarding, *playing, *shares, *first)
    evaluation = ("eval", *playing)

    if source.build_stage:
        name, keys = source.build_stage
        yield Stage(name, "sft", lambda run, out: run.source.build(out), (), keys), True
    yield (
        Stage("experts", "sft", select_experts, built, (*tasks, *teacher, "sft.min_reward"), check_tasks),
        recipe.uses_experts,
    )
    yield Stage("base", "sft", pretrain_base, ("experts",), ("pretrain", *rendering)), base
    yield Stage("sft", "sft", fine_tune, ("experts", *base), ("sft", *rendering), _check_model), recipe.uses_sft
    yield Stage("sft_merged", "merge", merge_sft, ("sft",), exact=True), baseline
    yield Stage("eval_baseline", "eval", evaluate_baseline, start, evaluation + first, _check_start), True
    yield Stage("explore", "explore", explore, start, exploration), explored
    yield Stage("prm", "prm", fit_credit, ("explore",), fitting), fitted
    yield Stage("audit", "prm", audit_credit, ("prm",)), calibrated
    yield Stage("rewards", "rewards", reward_exploration, ("explore", *fitted), rewarding), offline
    yield Stage("ppo", "ppo", reinforce, (*start, *explored, *fitted, *offline, *experts), training), uses_rl
    merge_final, trainer = (merge_ppo, "ppo") if uses_rl else (merge_sft, "sft")
    yield Stage("merged", "merge", merge_final, (trainer,), exact=True), True
    yield Stage("eval", "eval", evaluate_final, ("merged",), evaluation), True
    yield Stage("credit", "eval", credit_test_episodes, ("prm", "eval_baseline", "eval")), fitted
    yield (
        Stage(
            "reference",
            "eval",
            evaluate_references,
            ("experts",) if recipe.uses_experts else built,
            ("eval.tasks", "eval.split", "rollout.max_turns", *(() if recipe.uses_experts else first)),
        ),
        source.references and not recipe.judge.url,
    )


def _with_options(key: str) -> tuple[str, str]:
    return key, f"{key}_options"


def check_tasks(run: Run) -> object:
    return run.eval_tasks, run.dev_tasks, run.recipe.needs_exploration and run.exploration_tasks


def _check_start(run: Run) -> None:
    if not run.recipe.uses_sft:
        check_tasks(run)
        _check_model(run)


def _check_model(run: Run) -> None:
    check_model(run.base_model, run.recipe)
    if run.source.sample_images():
        require_sight(run.base_model, run.recipe)
