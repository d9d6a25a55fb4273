"""A new recipe key must cost a user nothing: no checkpoint, no finished stage and no study's folder."""

from pathlib import Path

import pytest

from spa_rl.config.fingerprints import changed_keys
from spa_rl.config.recipe import Recipe
from spa_rl.config.rl import PpoConfig
from spa_rl.pipeline.resuming import resumable_folder
from spa_rl.runtime.folders import RESUME
from spa_rl.study.design import Study
from spa_rl.study.folder_names import folder_name


def interrupt(folder, made_from):
    """Returns whether an earlier attempt's checkpoint was there."""
    with pytest.raises(KeyboardInterrupt), resumable_folder(folder, made_from, overwrite=True) as scratch:
        found = (scratch / RESUME / "step-1").exists()
        (scratch / RESUME / "step-1").mkdir(exist_ok=True)
        raise KeyboardInterrupt
    return found


@pytest.mark.parametrize(("passes", "kept"), [(1, True), (2, False)])
def test_a_checkpoint_that_is_older_than_a_key_is_kept_while_the_key_is_at_its_default(tmp_path, passes, kept):
    older = {"ppo.learning_rate": 0.01, "the sft stage": "a"}
    assert not interrupt(tmp_path / "ppo", older)
    assert interrupt(tmp_path / "ppo", older | {"ppo.passes": passes}) == kept


def test_a_return_to_the_default_is_a_change():
    assert changed_keys({"ppo.passes": 2}, {"ppo.passes": 1}) == changed_keys({"ppo.passes": 2}, {}) == "ppo.passes"
    assert changed_keys({"ppo.passes": 1, "the sft stage": "a"}, {"the sft stage": "b"}) == "the sft stage"


def test_an_adapter_outlives_a_change_of_sfts_sharding_and_a_checkpoint_does_not(tmp_path):
    assert not changed_keys({"sft.zero_stage": 3}, {"sft.zero_stage": 0})
    interrupt(tmp_path / "sft", {"sft.zero_stage": 3})
    assert not interrupt(tmp_path / "sft", {"sft.zero_stage": 0})


def test_a_studys_folders_have_the_names_that_they_were_released_with():
    study = Study.load("credit", [], Path())
    run = study.run_of("spa", study.design.variants["spa"].candidates[0], 1)
    assert (run.folder.name, run.path("prm").parent.name) == ("8e1dcac1-seed-1", "73cd01bf-seed-1")


def test_a_new_key_renames_a_studys_folder_only_when_it_is_set(monkeypatch):
    class LaterPpo(PpoConfig):
        novelty: float = 0.5

    class LaterRecipe(Recipe):
        ppo: LaterPpo = LaterPpo()

    today = folder_name(Recipe(), ("ppo.",))
    monkeypatch.setattr("spa_rl.config.fingerprints.Recipe", LaterRecipe)
    assert folder_name(LaterRecipe(), ("ppo.",)) == today
    assert folder_name(LaterRecipe(ppo=LaterPpo(novelty=0)), ("ppo.",)) != today
