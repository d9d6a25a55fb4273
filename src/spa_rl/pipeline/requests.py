"""Evaluations, rollouts and credit on request. They train nothing, and change no file of a run."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.loading import Overrides, with_overrides
from spa_rl.config.model import IMAGE_KEYS
from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode
from spa_rl.data.stage_records import read_record
from spa_rl.eval.compare import Evaluation
from spa_rl.models.hubs import model_digest
from spa_rl.pipeline.any_model import as_run, enclosing_run, open_run, provide_tasks
from spa_rl.pipeline.doctor.checks import check_packages
from spa_rl.pipeline.execution import StageExecutor
from spa_rl.pipeline.plan import Stage, stage_named
from spa_rl.pipeline.rendering import rollouts_of
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stage_inputs import stage_fingerprint
from spa_rl.pipeline.stages.credit import open_credit
from spa_rl.pipeline.stages.evaluate import PLAYED_BEFORE, evaluate_endpoint
from spa_rl.rollout.worker import new_episodes
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.migrations import ENDPOINT_ADDRESS
from spa_rl.runtime.seeds import derive_seed


def evaluate_model(model: str | Path, recipe: Recipe, out: Path) -> Metrics:
    _require_ours(out)
    existing = next(folder for folder in out.absolute().parents if folder.is_dir())
    with as_run(model, recipe, beside=existing) as run:
        stage = stage_named(recipe, "eval")
        rendering = ("seed", "prompt", "model.max_context", "model.precision", *IMAGE_KEYS)
        settings = (*stage.settings, *run.source.settings, *rendering)
        fingerprint = stage_fingerprint(replace(stage, needs=(), settings=settings), run, {})
        fingerprint |= run.source.measured_on | {"the model": model_digest(run.path("merged"))}
        check_packages(run, [stage.name])
        return _evaluate_into(out, StageExecutor(run), stage, fingerprint)


def evaluate_at_address(url: str, name: str, recipe: Recipe, out: Path) -> Metrics:
    _require_ours(out)
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(recipe.on_one_node(), Path(scratch))
        provide_tasks(run, enclosing_run(out.parent))
        stage = replace(stage_named(recipe, "eval"), work=partial(evaluate_endpoint, url, name))
        fingerprint = recipe.fingerprint() | run.source.measured_on | {"model": name}
        # A digest, since an address may hold a password.
        address = urlsplit(url)
        path = address.path.rstrip("/").removesuffix("/chat/completions")
        fingerprint[ENDPOINT_ADDRESS] = derive_seed(address.hostname, address.port, path)
        return _evaluate_into(out, StageExecutor(run, starts_ranks=False), stage, fingerprint)


def _require_ours(out: Path) -> None:
    if not read_record(out) and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another --out, or delete it.")


def _evaluate_into(out: Path, executor: StageExecutor, stage: Stage, fingerprint: dict[str, Any]) -> Metrics:
    """The same call again resumes, plays the episodes that met a harness error, or returns what is finished."""
    executor.run.places["eval"] = out
    if record := read_record(out):
        if changes := changed_keys(record.made_from, fingerprint):
            raise UserError(f"{out} holds an evaluation that differs in {changes}. Choose another --out.")
        metrics = Evaluation.read(out).metrics
        if not metrics.get("n_harness_errors"):
            return metrics
        executor.run.places[PLAYED_BEFORE] = out
    executor.execute(stage, fingerprint)
    return Evaluation.read(out).metrics


def sample_model(
    model: str | Path, recipe: Recipe, tasks: int | Sequence[int], rollouts: int, temperature: float, seed: int
) -> list[Episode]:
    if not 1 <= rollouts <= 4096 or not temperature >= 0:
        raise UserError("rollouts must be from 1 to 4096, and temperature 0 or more.")
    with as_run(model, recipe) as run:
        dev = run.source.splits.dev
        if isinstance(tasks, int) and not 0 < tasks <= len(dev):
            raise UserError(f"There are {len(dev)} dev tasks, and {tasks} were asked for.")
        chosen = dev[:tasks] if isinstance(tasks, int) else list(tasks)
        if not chosen or not all(task in range(len(run.source.tasks)) for task in chosen):
            raise UserError(f"Give task ids from 0 to {len(run.source.tasks) - 1}.")
        with rollouts_of(run, run.path("merged")).workers(run.folder) as workers:
            repeated = [int(task) for task in chosen for _ in range(rollouts)]
            return workers.play(new_episodes(repeated, temperature), seed)


def credit_episodes(episodes: Sequence[Episode], folder: Path, overrides: Overrides) -> list[Episode]:
    run = open_run(folder)
    fitted_for = run.recipe.rewards.credit
    run.recipe = with_overrides(run.recipe, overrides)
    method = run.recipe.rewards.part("credit")
    method.check()
    if run.recipe.fits_credit and (method.name != fitted_for or not run.path("prm").is_dir()):
        raise UserError(
            f"{method} must be fitted first, and the run {folder} has not fitted it. Train a run with that method."
        )
    with tempfile.TemporaryDirectory() as scratch, open_credit(run, Path(scratch)) as credit:
        return credit.with_rewards(episodes)[0]
