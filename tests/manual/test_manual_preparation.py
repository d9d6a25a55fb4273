"""Step 3's shop and files, what the scripts learn from a recipe, and the folders' READMEs."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import load

from spa_rl.config.recipe import Recipe
from spa_rl.manual.workspace import PLACES

ROOT = Path(__file__).parents[2]
STEP_3 = "envs/webshop/import_shop.py"
MANUAL = "src/spa_rl/manual/__main__.py"
IMPORTED = "shop.goals=synthetic shop.tagger=en_core_web_sm shop.dev_tasks=2"


@pytest.fixture
def manuals_files(step, shop_folder, spacy_model, monkeypatch):
    """As the manual's own step 3 leaves them: the id lists are still in its repository."""
    spacy_model("en_core_web_sm")
    data, lists = Path("envs/webshop/data"), Path("eval_agent/data/webshop")
    for folder in (data, lists, Path("data")):
        folder.mkdir(parents=True)
    for path in shop_folder.glob("items_*.json"):
        shutil.copy(path, data)
    shutil.copy(shop_folder / "webshop_sft.json", "data")
    (lists / "test_indices.json").write_text(json.dumps([1, 2, 3]))
    (lists / "train_indices.json").write_text(json.dumps(list(range(100, 120))))
    monkeypatch.setenv("SPA_SET", IMPORTED)
    return data


def test_step_3_takes_the_manuals_files_and_keeps_a_shop_only_while_nothing_has_changed(step, manuals_files):
    assert "Tasks: 3 test, 2 dev" in step(STEP_3)
    assert "Wrote" not in step(STEP_3)
    for change, key, value in (("shop.seed=5", "seed", 5), ("shop.tagger=en_core_web_lg", "tagger", "en_core_web_lg")):
        assert f"shop.{key}" in step(STEP_3, SPA_SET=f"{IMPORTED} {change}").partition("this has changed")[2]
        assert load(PLACES["shop"] / "shop.json")[key] == value
    step(STEP_3)
    products = next(manuals_files.glob("items_shuffle*.json"))
    products.write_text(json.dumps(load(products)[:-1]))
    assert "this has changed: the item files" in step(STEP_3)
    assert load(PLACES["shop"] / "shop.json")["n_products"] == 59


def test_a_later_step_refuses_a_shop_of_other_settings_even_one_with_no_record(step, manuals_files):
    step(STEP_3)
    (PLACES["shop"] / "stage.json").unlink()
    assert "Wrote" not in step(STEP_3)
    printed = step(MANUAL, "build_tiny_model", status=2, SPA_SET=f"{IMPORTED} shop.seed=5")
    assert "was made with other settings or files: shop.seed" in printed


def test_step_3_says_what_replaces_a_missing_expert_file(step, manuals_files):
    Path("data/webshop_sft.json").unlink()
    assert "Without GitHub or Google Drive" in step(STEP_3, status=2)


@pytest.mark.parametrize(
    ("recipe", "source", "folder", "for_gpus", "explores"),
    [
        ("qwen3-8b", "Qwen/Qwen3-8B", "Qwen3-8B", True, True),
        ("webshop-1k-smol", "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct", False, False),
        ("smoke", "", "tiny", False, True),
    ],
)
def test_the_scripts_take_the_model_from_the_recipe(step, recipe, source, folder, for_gpus, explores):
    facts = dict(word.split("=") for word in shlex.split(step(MANUAL, "describe_recipe", SPA_RECIPE=recipe)))
    assert (facts["MODEL_SOURCE"], Path(facts["MODEL_FOLDER"])) == (source, Path.cwd() / "models" / folder)
    assert (bool(facts["FOR_GPUS"]), bool(facts["EXPLORES"])) == (for_gpus, explores)


@pytest.mark.parametrize("folder", ["envs", "sft", "exploration", "prm", "ppo", "eval"])
def test_a_stages_readme_names_only_files_and_settings_that_exist(folder):
    text = (ROOT / folder / "README.md").read_text()
    links = [link.partition("#")[0] for link in re.findall(r"\]\((.+?)\)", text)]
    assert sum(link.startswith("../src/") and link.endswith(".py") for link in links) >= 2
    assert [link for link in links if not (ROOT / folder / link).exists()] == []
    assert [path for path in re.findall(r"scripts/\w+\.sh", text) if not (ROOT / path).exists()] == []
    keys = re.findall(r"`((?:shop|sft|explore|prm|rewards|ppo|eval|rollout|teacher)\.[a-z_.]+)[`=]", text)
    assert keys and [key for key in keys if not any(known.startswith(key) for known in Recipe().flat())] == []
