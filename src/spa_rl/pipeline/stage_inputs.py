"""The inputs that a stage's result depends on, as its `stage.json` records them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spa_rl.algorithms.shaping import samples_groups
from spa_rl.data.records import files_in
from spa_rl.models.hubs import model_digest
from spa_rl.pipeline.plan import Stage
from spa_rl.pipeline.run import Run
from spa_rl.runtime.files import digest
from spa_rl.runtime.migrations import BY_GROUP, MODEL_FILES, USER_MODULES


def stage_fingerprint(stage: Stage, run: Run, stage_ids: Mapping[str, str]) -> dict[str, Any]:
    earlier_stages = {f"the {name} stage": stage_ids[name] for name in stage.needs}
    inputs = _settings_of(stage, run) | earlier_stages
    if "model.name" in stage.settings:
        inputs[MODEL_FILES] = run.model_digest
    if "prompt" in stage.settings and (template := run.recipe.prompt.chat_template_file):
        inputs["the chat template"] = digest(template)
    if "inputs" in stage.settings:
        inputs[USER_MODULES] = run.source.modules_digest
    for part in run.recipe.parts:
        if part.is_users and part.key in inputs:
            inputs[f"the code of {part.key}"] = part.code_digest()
    teacher = run.recipe.teacher.model
    if "teacher.model" in inputs and teacher and Path(teacher).is_dir():
        inputs["teacher.model"] = model_digest(Path(teacher))
    if stage.name == "rewards":
        inputs[BY_GROUP] = samples_groups(run.recipe)
    return inputs


def _settings_of(stage: Stage, run: Run) -> dict[str, Any]:
    values = run.recipe.fingerprint()
    # Input files count by their content, so they may move but not change.
    del values["sft.data"]
    if "inputs" in stage.settings:
        values |= {f"inputs.{key}": value for key, value in (run.source.input_digests() | run.source.identity).items()}
        if run.recipe.reads_expert_file:
            values["inputs.experts"] = digest(*files_in(run.source.expert_file))
    sections = tuple(f"{name}." for name in stage.settings)
    return {key: value for key, value in values.items() if f"{key}.".startswith(sections)}
