import dataclasses
import re
import runpy
from pathlib import Path

import pytest

from spa_rl.config.loading import known_keys, load_recipe, recipe_names
from spa_rl.config.other_libraries import COUNTERPARTS
from spa_rl.runtime.errors import UserError
from spa_rl.study.design import Study


@pytest.mark.parametrize("name", recipe_names())
def test_every_shipped_recipe_loads_and_survives_being_written_out(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "recipe.toml").write_text(recipe.as_toml(), encoding="utf-8-sig")
    assert load_recipe(str(tmp_path / "recipe.toml")) == recipe


def test_overrides_take_the_type_of_their_key():
    overrides = ["seed=3", "model.name=2024", "prompt.thinking=true", 'sft.lora.modules=["q_proj"]', "eval.tasks="]
    recipe = load_recipe("smoke", overrides)
    assert (recipe.seed, recipe.model.name, recipe.prompt.thinking) == (3, "2024", True)
    assert (recipe.sft.lora.modules, recipe.eval.tasks) == (["q_proj"], None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ppo.lerning_rate=1", "unknown recipe key, ppo.lerning_rate. Did you mean ppo.learning_rate?"),
        ("seed", "Write it as key=value"),
        ("seed=many", "seed: Input should be a valid integer"),
        ("sft.learning_rate=nan", "sft.learning_rate"),
        ("ppo.batch_size=3", "Set episodes_per_round to 6 or 9, or batch_size to 2"),
        ("ppo.episodes_per_round=10", "Set episodes_per_round to 8 or 12, or batch_size to 2"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(refused, tmp_path, override, message):
    assert message in refused("run", "smoke", "--out", tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


def test_a_bad_recipe_file_is_named(refused, tmp_path):
    path = tmp_path / "mine.toml"
    assert "There is no recipe" in refused("run", path)
    path.write_text("[sft]\nepoch = 2\n")
    assert "mine.toml has an unknown recipe key, sft.epoch." in refused("run", path)
    path.write_text("[sft]\nepochs = \n")
    assert "line 2" in refused("run", path)


def test_a_recipe_that_is_based_on_another_is_that_one_with_overrides(refused, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('based_on = "gsm8k-grpo"\nalgorithm = "gspo"\nppo.lora.rank = 4\n')
    assert load_recipe(path) == load_recipe("gsm8k-grpo", ["algorithm=gspo", "ppo.lora.rank=4"])
    path.write_text('based_on = "mine.toml"\n')
    assert "based_on must name a built-in recipe" in refused("run", path)


def test_a_key_that_is_gone_names_its_successor(refused):
    assert "Set ppo.staleness" in refused("run", "qwen3-8b-fast", "ppo.spare_groups=1", "--dry-run")


def test_the_docs_name_every_key():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "settings_reference.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "Run `make docs`."
    assert set(known_keys()) - set(re.findall(r"(?m)^\| `([\w.]+)` \| .+ \| \S.* \|$", page)) == {"algorithm"}


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("actor_rollout_ref.rollout.n", "ppo.group_size"),
        ("+trainer.n_gpus_per_node", "hardware.devices"),
        ("beta", "ppo.kl_weight"),
        ("ppo.num_generations", "ppo.group_size"),
        ("ppo.lr", "ppo.learning_rate"),
    ],
)
def test_a_setting_of_verl_or_trl_is_answered_with_ours(typed, ours):
    with pytest.raises(UserError, match=f"Did you mean {ours}"):
        load_recipe("smoke", [f"{typed}=1"])


def test_the_table_of_other_libraries_names_real_keys():
    from trl import GRPOConfig, ModelConfig

    of_trl = {field.name for config in (GRPOConfig, ModelConfig) for field in dataclasses.fields(config)}
    assert {one.trl for one in COUNTERPARTS} - of_trl == {"", "reward_funcs"}  # That is an argument of the trainer.
    assert {one.ours for one in COUNTERPARTS} <= set(known_keys())


@pytest.mark.parametrize(("name", "budget"), [("long-tasks", 3840), ("real-products", 25600)])
def test_a_study_gives_each_variant_the_same_episodes_and_as_many_candidates(name, budget):
    study = Study.load(name, [], Path())
    variants = study.design.variants
    assert len({len(variant.candidates) for variant in variants.values()}) == 1
    for own, variant in variants.items():
        for candidate in variant.candidates:
            recipe = study.run_of(own, candidate, 0).recipe
            explored = recipe.explore.tasks * recipe.explore.rollouts if recipe.fits_credit else 0
            assert explored + recipe.ppo.live_rounds * recipe.ppo.episodes_per_round == budget
