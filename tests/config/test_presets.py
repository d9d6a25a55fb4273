"""One key names a whole algorithm, with its reward."""

from pathlib import Path

import pytest

from spa_rl import load_recipe
from spa_rl.algorithms.shaping import step_rewards
from spa_rl.cli import main
from spa_rl.config.loading import read_layers, recipe_names
from spa_rl.config.presets import PRESETS
from spa_rl.config.recipe import Recipe
from spa_rl.envs.grounding import unparseable, well_formed
from spa_rl.runtime.errors import UserError
from spa_rl.study.design import Study


def differences(a, b):
    return {key for key, value in a.flat().items() if b.flat()[key] != value}


def study_recipe(tmp_path, recipe, settings, variant=""):
    (tmp_path / "study.toml").write_text(
        f'recipe = "{recipe}"\n[settings]\n{settings}\n[variants.a.settings]\n{variant}'
    )
    return Study.load(str(tmp_path / "study.toml"), [], Path()).run_of("a", {}, 0).recipe


def naming(name):
    return [f"algorithm={name}", *["teacher.model=self", "ppo.distill_weight=1"] * (name == "distill")]


@pytest.mark.parametrize("name", PRESETS)
def test_any_other_key_changes_only_itself(name):
    named = naming(name)
    base = load_recipe("webshop-1k", named)
    for key, value in {"ppo.advantage": "gigpo", "ppo.loss": "sft", "ppo.live_rounds": 3, "ppo.clip": 0.1}.items():
        for overrides in ([*named, f"{key}={value}"], [f"{key}={value}", *named]):
            changed = load_recipe("webshop-1k", overrides)
            assert differences(base, changed) <= {key} and changed.flat()[key] == value


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"distill"}))
@pytest.mark.slow
def test_an_algorithm_means_the_same_by_every_route_and_says_so(name, tmp_path, capsys):
    keys = f'algorithm = "{name}"\nppo.live_rounds = 4'
    (tmp_path / "empty.toml").touch()
    (tmp_path / "file.toml").write_text(keys)
    empty, in_file = tmp_path / "empty.toml", load_recipe(tmp_path / "file.toml")
    assert load_recipe(empty, [f"algorithm={name}", "ppo.live_rounds=4"]) == in_file
    assert load_recipe(empty, {"algorithm": name, "ppo": {"live_rounds": 4}}) == in_file
    assert study_recipe(tmp_path, empty, keys) == study_recipe(tmp_path, empty, "", keys) == in_file
    main(["run", str(tmp_path / "file.toml"), "--dry-run"])
    printed = capsys.readouterr()
    assert f"Algorithm: {name}\n" in printed.err and "Note" not in printed.err
    (tmp_path / "resolved.toml").write_text(printed.out)
    assert load_recipe(tmp_path / "resolved.toml") == in_file and not capsys.readouterr().err


def test_an_algorithm_on_the_command_line_replaces_all_of_the_files():
    for recipe in ("demo", "webshop-1k-tiny", "gsm8k-gspo"):
        values = load_recipe(recipe, "algorithm=grpo").flat()
        expected = {key: Recipe().flat()[key] if value is None else value for key, value in PRESETS["grpo"].items()}
        assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize("keys", ["ppo.live_rounds = 4", 'ppo.loss = "episode"', 'ppo.advantage = "grpo"'])
def test_a_recipe_or_a_study_whose_method_is_ambiguous_is_refused_with_the_line_to_add(keys, tmp_path, refused):
    (tmp_path / "empty.toml").touch()
    (tmp_path / "mine.toml").write_text(keys)
    assert 'algorithm = "grpo"' in refused("run", tmp_path / "mine.toml", "--dry-run")
    with pytest.raises(UserError, match="names no algorithm"):
        study_recipe(tmp_path, tmp_path / "empty.toml", "", keys)


def test_every_shipped_recipe_names_its_algorithm():
    for name in recipe_names():
        assert any(key == "algorithm" for layer in read_layers(name) for key, _ in layer), name
    assert load_recipe("webshop-1k", "ppo.loss=episode").ppo.advantage == "graphgpo"


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"spa", "sft"}))
def test_in_a_group_where_all_fail_a_well_formed_reply_has_no_advantage(name):
    settings = load_recipe("qwen3-8b", [*naming(name), "ppo.live_rounds=10"]).rewards
    good, bad = well_formed("a"), unparseable(None)
    assert step_rewards([0], [good], 0, settings) == step_rewards([0], [bad], 0, settings) == [0]
    assert sum(step_rewards([0] * 10, [good] * 10, 0, settings)) == 0
    assert sum(step_rewards([0, 0, 0, 1], [good] * 4, 1, settings)) == 1


def test_the_manuals_reward_stays_for_stored_episodes_and_is_not_inherited_by_live_rounds():
    assert load_recipe("qwen3-8b").rewards.grounding_weight == 0.5
    with pytest.raises(UserError, match="would learn to idle"):
        load_recipe("qwen3-8b", "ppo.live_rounds=10")
    assert not load_recipe("qwen3-8b", ["algorithm=spa", "ppo.live_rounds=10"]).rewards.pays_for_idling
    assert load_recipe("qwen3-8b", ["ppo.live_rounds=10", "rewards.grounding_baseline=0"]).rewards.pays_for_idling


@pytest.mark.parametrize(
    ("recipe", "overrides", "key", "value"),
    [
        ("gsm8k-grpo", ["ppo.full_weights=true"], "ppo.learning_rate", 1e-6),
        ("gsm8k-grpo", ["ppo.full_weights=true", "ppo.learning_rate=5e-6"], "ppo.learning_rate", 5e-6),
        ("demo", ["ppo.full_weights=true"], "ppo.learning_rate", 3e-3),
        ("demo", ["shop.protocol=1k"], "rollout.max_turns", 15),
        ("demo", ["rollout.max_turns=9", "shop.protocol=1k"], "rollout.max_turns", 9),
        ("webshop-1k", ["rollout.max_turns="], "rollout.max_turns", 15),
        ("demo", ["alfworld.games=games"], "rollout.max_turns", 50),
        ("alfworld-tiny", ["alfworld.games=games"], "rollout.max_turns", 40),
    ],
)
def test_a_setting_brings_the_value_that_it_needs_unless_that_is_given_too(recipe, overrides, key, value):
    assert load_recipe(recipe, overrides).flat()[key] == value


def test_an_unknown_algorithm_names_the_known_ones(refused):
    assert "Give one of: spa, ppo, grpo, dapo, gspo, gigpo" in refused("run", "smoke", "algorithm=rloo")
