"""One key names a whole algorithm, and a recipe that names none keeps its meaning."""

from pathlib import Path

import pytest

from spa_rl import load_recipe
from spa_rl.cli import main
from spa_rl.config.presets import PRESETS
from spa_rl.study.design import Study


def differences(a, b):
    return {key for key, value in a.flat().items() if b.flat()[key] != value}


def study_recipe(tmp_path, recipe, settings, variant=""):
    (tmp_path / "study.toml").write_text(
        f'recipe = "{recipe}"\n[settings]\n{settings}\n[variants.a.settings]\n{variant}'
    )
    return Study.load(str(tmp_path / "study.toml"), [], Path()).run_of("a", {}, 0).recipe


@pytest.mark.parametrize("name", PRESETS)
def test_any_other_key_changes_only_itself(name):
    named = [f"algorithm={name}"]
    base = load_recipe("webshop-1k", named)
    for key, value in {"ppo.advantage": "gigpo", "ppo.loss": "token", "ppo.live_rounds": 3, "ppo.clip": 0.1}.items():
        for overrides in ([*named, f"{key}={value}"], [f"{key}={value}", *named]):
            changed = load_recipe("webshop-1k", overrides)
            assert differences(base, changed) <= {key} and changed.flat()[key] == value


@pytest.mark.parametrize("name", PRESETS)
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
    assert f"Algorithm: {name} (" in printed.err and "Note" not in printed.err
    (tmp_path / "resolved.toml").write_text(printed.out)
    assert load_recipe(tmp_path / "resolved.toml") == in_file and not capsys.readouterr().err


def test_an_algorithm_on_the_command_line_replaces_all_of_the_files():
    for recipe in ("demo", "webshop-1k-tiny", "gsm8k-gspo"):
        values = load_recipe(recipe, "algorithm=grpo").flat()
        assert {key: values[key] for key in PRESETS["grpo"]} == PRESETS["grpo"]


@pytest.mark.parametrize(
    ("override", "credit", "advantage", "note"),
    [
        ("seed=0", "outcome", "gigpo", "starts from algorithm=gigpo"),
        ("ppo.advantage=gigpo", "progress", "gigpo", "starts from algorithm=spa"),
        ("ppo.loss=token", "progress", "gae", "starts from algorithm=spa"),
    ],
)
def test_a_recipe_with_no_algorithm_keeps_its_meaning_with_a_note(override, credit, advantage, note, capsys):
    recipe = load_recipe("webshop-1k", override)
    assert (recipe.rewards.credit, recipe.ppo.advantage) == (credit, advantage)
    assert note in capsys.readouterr().err


def test_a_study_with_no_algorithm_keeps_its_meaning_with_a_note(tmp_path, capsys):
    (tmp_path / "empty.toml").touch()
    assert study_recipe(tmp_path, tmp_path / "empty.toml", "ppo.live_rounds = 4").ppo.advantage == "gae"
    assert "another one to `spa-rl run`. Here: Algorithm: spa" in capsys.readouterr().err


def test_an_unknown_algorithm_names_the_known_ones(refused):
    assert "Give one of: spa, ppo, grpo, dapo, gspo, gigpo" in refused("run", "smoke", "algorithm=rloo")
