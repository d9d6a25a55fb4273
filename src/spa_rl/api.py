"""The functions of `import spa_rl`. `docs/python.md` is their guide.

Each raises `UserError` for a mistake in its input. torch is imported only when one of them needs it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spa_rl.config.loading import Overrides, load_for_evaluation, load_recipe, with_checked_parts
from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode, read_episodes
from spa_rl.runtime.errors import UserError

__all__ = ["assign_credit", "compare", "evaluate", "load_recipe", "read_episodes", "sample", "train"]

# A loaded recipe, a built-in one's name, or a TOML file.
AnyRecipe = Recipe | str | Path


def train(
    recipe: AnyRecipe, out: str | Path, *, overwrite: bool = False, parent: str | Path | None = None
) -> dict[str, Any]:
    """Run every stage into the folder `out`, as `spa-rl run` does. A second call resumes the run.

    With `parent`, the stages of that run which the recipe leaves valid are not run again.
    Returns the comparison of the baseline (`"a"`) with the final model (`"b"`), as in `comparison.json`.
    """
    from spa_rl.pipeline.runner import run_pipeline

    return run_pipeline(_loaded(recipe), Path(out), None, overwrite, parent=Path(parent) if parent else None) or {}


def evaluate(model: str | Path, recipe: AnyRecipe | None = None, *, out: str | Path) -> dict[str, Any]:
    """Evaluate a run's final model, a model's folder, an adapter or a hub's model, under the recipe's `[eval]`.

    A model that lies in a run needs no recipe. The metrics are returned, and written to `out` with the episodes.
    """
    from spa_rl.pipeline.requests import evaluate_model

    return evaluate_model(model, _recipe_for(model, recipe), Path(out))


def sample(
    model: str | Path,
    recipe: AnyRecipe | None = None,
    *,
    tasks: int | Sequence[int] = 8,
    rollouts: int = 1,
    temperature: float = 1.0,
    seed: int = 0,
) -> list[Episode]:
    """Let a model play some tasks, and return its episodes. It takes the same models as `evaluate`.

    `tasks` is a list of task ids, or the number of dev tasks to take. Each task is played `rollouts` times.
    """
    from spa_rl.pipeline.requests import sample_model

    return sample_model(model, _recipe_for(model, recipe), tasks, rollouts, temperature, seed)


def assign_credit(episodes: Sequence[Episode], run: str | Path, overrides: Overrides = ()) -> list[Episode]:
    """Return copies of the episodes, in which each turn has the `credit` and `reward` that the run would give it.

    `overrides` can name another method: `{"rewards.credit": "mine.py:credit"}`. Harness errors come back unchanged.
    """
    from spa_rl.pipeline.requests import credit_episodes

    return credit_episodes(episodes, Path(run), overrides)


def compare(a: str | Path, b: str | Path) -> dict[str, Any]:
    """Compare two evaluations' folders task by task, and return the contents of a `comparison.json`.

    `delta` is the mean reward of `b` minus that of `a`, and `ci_low` and `ci_high` are its 95% interval.
    """
    from spa_rl.eval.compare import compare_evaluations
    from spa_rl.manual.formats import read_any_evaluation

    return compare_evaluations(read_any_evaluation(Path(a)), read_any_evaluation(Path(b)))


def _loaded(recipe: AnyRecipe) -> Recipe:
    return with_checked_parts(recipe) if isinstance(recipe, Recipe) else load_recipe(recipe)


def _recipe_for(model: str | Path, recipe: AnyRecipe | None) -> Recipe:
    from spa_rl.pipeline.any_model import enclosing_run

    if isinstance(recipe, Recipe):
        return recipe
    if recipe is not None:
        return load_for_evaluation(recipe)
    if not (run := enclosing_run(model)):
        raise UserError(f"{model} is not inside a run's folder, so its tasks are not known. Give a recipe.")
    return run.recipe
