"""Treating any model as the final model of a run, so that it can be evaluated or sampled in the same way."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.loading import load_for_evaluation
from spa_rl.config.recipe import Recipe
from spa_rl.data.stage_records import read_record, stage_folders
from spa_rl.models.adapters import ADAPTER_CONFIG, base_of
from spa_rl.models.hubs import fetch_model
from spa_rl.pipeline.execution import RECIPE_FILE
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.resuming import begun_with
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.pipeline.stages.training import merge_adapter
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.folders import atomic_folder
from spa_rl.runtime.processes import scratch_folder

_DEEPEST = 4


def open_run(folder: Path) -> Run:
    """A run as it stands on disk. Its parts are not loaded, since only training needs them."""
    if not (folder / RECIPE_FILE).is_file():
        raise UserError(f"{folder} is not a run's folder: it has no {RECIPE_FILE}.")
    if read_record(folder):  # A merged model has a copy of the recipe.
        raise UserError(f"{folder} is not a run's folder, but one of its stages. Name the run.")
    return Run(load_for_evaluation(folder / RECIPE_FILE), folder, stage_folders(folder))


def enclosing_run(model: str | Path) -> Run | None:
    """The run that this path is, or whose stage it lies in."""
    path = Path(model).absolute()
    for folder in (path, *path.parents[:_DEEPEST]) if path.is_dir() else ():
        if (folder / RECIPE_FILE).is_file() and any(folder.glob("*/stage.json")):
            return open_run(folder)
    return None


@contextmanager
def as_run(model: str | Path, recipe: Recipe, beside: Path | None = None, with_tasks: bool = True) -> Iterator[Run]:
    """Yield a run for the model.

    A merged model or tasks that must be made go in a scratch folder, and nothing else is written.
    """
    home = enclosing_run(model)
    with scratch_folder(beside) as scratch:
        run = Run(recipe.on_one_node(), scratch, model_label=str(model))
        if with_tasks:
            provide_tasks(run, home)
        if home and home.folder == Path(model).absolute():
            model = _latest_model(home)
        if (Path(model) / ADAPTER_CONFIG).is_file():
            with atomic_folder(run.path("merged")) as out:
                merge_adapter(run, _base_of(Path(model), home), Path(model), Path(model).name, out)
        else:
            run.places["merged"] = fetch_model(str(model))
        yield run


def provide_tasks(run: Run, home: Run | None, may_take_long: bool = True) -> bool:
    """Give the run its tasks.

    Where a run must build them, those of `home` serve if they were made alike. Returns whether it has them.
    """
    if not run.source.build_stage:
        return True
    stage = stage_named(run.recipe, run.source.build_stage[0])
    record = home and read_record(home.path(stage.name))
    if home and record and not changed_keys(record.made_from, stage_fingerprint(stage, run, {})):
        run.places[stage.name] = home.path(stage.name)
    elif may_take_long or run.source.builds_in_seconds:
        with atomic_folder(run.path(stage.name)) as out:
            stage.work(run, out)
    return run.source.is_built


def _latest_model(run: Run) -> Path:
    if run.recipe.stop_after_sft:
        return run.path("merged" if read_record(run.path("merged")) else "sft")
    ppo = read_record(run.path("ppo"))
    if not ppo:
        raise UserError(f"{run.folder} has not finished RL. Name one of its models, such as {run.path('sft_merged')}.")
    merged = read_record(run.path("merged"))
    return run.path("merged" if merged and merged.made_from.get("the ppo stage") == ppo.id else "ppo")


def _base_of(adapter: Path, home: Run | None) -> Path:
    """Find an adapter's base model from its place in a run. An older adapter records a path that may have moved."""
    if home:
        _require_its_base(adapter, home)
        is_sft = adapter.resolve().is_relative_to(home.path("sft").resolve())
        return fetch_model(home.base_model) if is_sft else home.baseline_model
    return fetch_model(base_of(adapter))


def _require_its_base(adapter: Path, home: Run) -> None:
    for stage, base in (("sft", "base"), ("ppo", "sft_merged")):
        folder = home.path(stage)
        if adapter.resolve().is_relative_to(folder.resolve()):
            made_from = record.made_from if (record := read_record(folder)) else {}
        elif f"{stage}.partial" in adapter.resolve().parts:
            made_from = begun_with(folder) or {}
        else:
            continue
        now = read_record(home.path(base))
        if now and made_from.get(f"the {base} stage", now.id) != now.id:
            raise UserError(
                f"{adapter} was trained on an earlier {home.path(base)}, which has been replaced since. "
                "Finish the run with `spa-rl run` and --overwrite, which trains it again."
            )
