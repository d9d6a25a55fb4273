"""All that a stage's result depends on, as its `stage.json` records it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spa_rl.algorithms.shaping import samples_groups
from spa_rl.config.fingerprints import BY_GROUP, MODEL_FILES, USER_MODULES
from spa_rl.data.records import files_in
from spa_rl.pipeline.plan import Stage
from spa_rl.pipeline.run import Run
from spa_rl.runtime.files import digest
from spa_rl.runtime.user_code import modules_beside


def stage_inputs(stage: Stage, run: Run, stage_ids: Mapping[str, str]) -> dict[str, Any]:
    earlier_stages = {f"the {name} stage": stage_ids[name] for name in stage.needs}
    inputs = _settings_of(stage, run) | earlier_stages
    if "model.name" in stage.settings:
        inputs[MODEL_FILES] = run.model_digest
    if "inputs" in stage.settings:
        inputs[USER_MODULES] = _user_modules(run)
    if stage.name == "rewards":
        inputs[BY_GROUP] = samples_groups(run.recipe)
    return inputs


def _settings_of(stage: Stage, run: Run) -> dict[str, Any]:
    values = run.recipe.fingerprint()
    # Input files count by their content, so they may move but not change.
    del values["sft.data"]
    if "inputs" in stage.settings:
        values |= {f"inputs.{key}": value for key, value in run.identity.items()}
        if run.recipe.reads_expert_file:
            values["inputs.experts"] = digest(*files_in(run.expert_file))
        if train := run.recipe.tasks.train:
            values["inputs.train"] = digest(*(file for path in train for file in files_in(path)))
        for name, path in (("test_ids", run.recipe.shop.test_ids), ("train_ids", run.recipe.shop.train_ids)):
            values[f"inputs.{name}"] = path and digest(path)
    sections = tuple(f"{name}." for name in stage.settings)
    return {key: value for key, value in values.items() if f"{key}.".startswith(sections)}


def _user_modules(run: Run) -> str | None:
    settings = run.recipe.tasks
    named = [settings.environment or "", *(rule.partition("=")[2] for rule in settings.rewards)]
    # A reward that no task uses is never opened, and need not exist.
    references = [name for name in named if ".py:" in name and Path(name.rpartition(":")[0]).is_file()]
    modules = [module for reference in references for module in modules_beside(reference)]
    return digest(*modules) if modules else None
