"""A study's file, and the runs that it asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

from spa_rl.config.layers import Layer, flatten
from spa_rl.config.loading import (
    known_layer,
    override_layer,
    read_layers,
    read_toml,
    resolve,
    resolve_for_training,
)
from spa_rl.config.presets import ALGORITHM_KEY
from spa_rl.config.recipe import Recipe
from spa_rl.config.section import Share
from spa_rl.pipeline.run import Run
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import validate
from spa_rl.study.folder_names import folder_name

SHARED_STAGES = ("shop", "experts", "base", "sft", "sft_merged", "eval_baseline", "explore", "reference")
ESTIMATOR_STAGES = ("prm", "audit")
_STUDIES = Path(__file__).parents[1] / "studies"
# What comes after exploration.
_VARIABLE = (ALGORITHM_KEY, "prm.", "rewards.", "ppo.", "guards.", "explore.used_episodes", "teacher.model")
# A variant that sets one of these has its own SFT and exploration.
_OF_SFT = ("sft.", "stop_after_sft")
_BEFORE_SFT = ("shop", "base", "eval_baseline", "reference")

Settings = dict[str, Any]


class Variant(BaseModel):
    model_config = ConfigDict(extra="forbid")

    settings: Settings = {}
    # Each is tried on the tuning seed, and the best on dev goes on.
    candidates: Annotated[list[Settings], Field(min_length=1)] = [{}]
    # For distillation: the name of another variant. Its first candidate, trained on the tuning seed, is the teacher.
    teacher: str | None = None


class Design(BaseModel):
    model_config = ConfigDict(extra="forbid")

    recipe: str
    settings: Settings = {}
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0, 1, 2]
    tuning_seed: NonNegativeInt = 100
    targets: list[Share] = [0.9]
    variants: Annotated[dict[Annotated[str, Field(pattern=r"^\w[\w.+-]*$")], Variant], Field(min_length=1)]

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is listed twice")
        return seeds


@dataclass(frozen=True)
class Study:
    design: Design
    # The settings that all variants share.
    layers: Sequence[Layer]
    folder: Path

    @classmethod
    def load(cls, name_or_path: str, overrides: Sequence[str], folder: Path) -> "Study":
        names = sorted(path.stem for path in _STUDIES.glob("*.toml"))
        path = _STUDIES / f"{name_or_path}.toml" if name_or_path in names else Path(name_or_path)
        if not path.is_file():
            raise UserError(f"There is no study {name_or_path}. Give a TOML file or one of: {', '.join(names)}.")
        design = validate(Design, read_toml(path), str(path))
        layers = [*read_layers(design.recipe), known_layer(design.settings, str(path)), override_layer(overrides)]
        study = cls(design, layers, folder)
        for name, variant in design.variants.items():
            if variant.teacher and (variant.teacher not in design.variants or design.variants[variant.teacher].teacher):
                raise UserError(f"{path}: the teacher of {name} must be another variant, with no teacher of its own.")
            for candidate in variant.candidates:
                own = [known_layer(settings, f"{path}, variant {name},") for settings in (variant.settings, candidate)]
                if shared := [key for layer in own for key, _ in layer if not key.startswith(_VARIABLE + _OF_SFT)]:
                    raise UserError(
                        f"{path}: {shared[0]} affects a stage that all variants share. Move it to [settings]."
                    )
                study.run_of(name, candidate, study.recipe.seed)  # A bad variant is refused before any work.
        return study

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe of the shared stages."""
        return resolve(self.layers, f"Recipe {self.design.recipe}").changed({"stop_after_sft": None})

    @property
    def shared(self) -> Run:
        return Run(self.recipe, self.folder / "shared")

    def run_of(self, name: str, candidate: Settings, seed: int) -> Run:
        """Folders are named by their settings, so a changed study redoes only what is new."""
        own = [flatten(self.design.variants[name].settings), flatten(candidate), {"seed": seed}]
        teacher = self.teacher_of(name)
        if teacher:
            own.append({"teacher.model": str(teacher.path("merged"))})
        recipe = resolve_for_training([*self.layers, *(list(layer.items()) for layer in own)], f"The variant {name}")
        # A teacher is named without the study's folder, so that the study can move.
        named = recipe.changed({"teacher.model": teacher.folder.name}) if teacher else recipe
        if recipe.stop_after_sft or recipe.sft != self.recipe.sft:
            folder = self.folder / "variants" / name / folder_name(named, _VARIABLE + _OF_SFT)
            return Run(recipe, folder, {stage: self.shared.path(stage) for stage in _BEFORE_SFT})
        # The usual estimator's folder is named without the credit method.
        method = () if recipe.rewards.credit == "progress" else ("rewards.credit",)
        estimator = self.folder / "estimators" / folder_name(recipe, ("prm.", "explore.used", *method))
        places = {stage: self.shared.path(stage) for stage in SHARED_STAGES}
        places |= {stage: estimator / stage for stage in ESTIMATOR_STAGES}
        return Run(recipe, self.folder / "variants" / name / folder_name(named, _VARIABLE), places)

    def teacher_of(self, name: str) -> Run | None:
        teacher = self.design.variants[name].teacher
        if not teacher:
            return None
        return self.run_of(teacher, self.design.variants[teacher].candidates[0], self.design.tuning_seed)
