"""Files and settings that are easily taken for something else."""

import json
import shutil
from collections import Counter

import pytest
import torch
from helpers import load, summary, untrained_model
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, GenerationConfig

from spa_rl.cli import main
from spa_rl.data.dialogues import Recorded
from spa_rl.data.episode import read_episodes
from spa_rl.envs.splits import read_ids
from spa_rl.envs.webshop.catalogue import ATTRIBUTES_FILE, PRODUCTS_FILE, Annotations, ProductReader
from spa_rl.eval.formats import markdown
from spa_rl.manual.formats import read_training_file
from spa_rl.models.merging import merge


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def base(smoke_run, tmp_path):
    return shutil.copytree(smoke_run[0] / "base", tmp_path / "model")


def test_with_task_files_an_experts_id_means_nothing_and_its_system_message_stays(base, tmp_path):
    def task(number):
        return {"problem": f"Double {number}.", "answer": 2 * number}

    def expert(name, number):
        said = {"system": "Be exact.", "user": f"Double {number}.", "assistant": f"#### {2 * number}"}
        return {"id": name, "messages": [{"role": role, "content": text} for role, text in said.items()]}

    test, train = (write_lines(tmp_path / f"{n}.jsonl", map(task, range(n, n + 20))) for n in (0, 100))
    experts = write_lines(tmp_path / "sft.jsonl", [*(expert(n, 500 + n) for n in range(20)), expert(999, 3)])
    settings = [f"tasks.test={test}", f"tasks.train={train}", f"sft.data={experts}", f"model.name={base}"]
    main(["sft", "smoke", "--out", str(tmp_path / "run"), *settings, "tasks.dev_tasks=8", "explore.tasks=2"])
    assert summary(tmp_path / "run", "experts")["left_out_same_wording"] == 1
    kept = read_episodes(tmp_path / "run" / "experts")
    assert [episode.preamble[0].content for episode in kept] == ["Be exact."] * 20


def test_max_episodes_keeps_groups_whole_and_an_idle_estimator_is_pointed_out(copied_run, capsys):
    command = ["rewards", "smoke", "--out", str(copied_run), "--overwrite", "rewards.max_episodes=7"]
    size = len(read_episodes(copied_run / "explore")) // len(
        {one.task for one in read_episodes(copied_run / "explore")}
    )
    main([*command, "ppo.advantage=gae"])
    assert (
        len(read_episodes(copied_run / "rewards")) == 7
        and "has no effect on any advantage" not in capsys.readouterr().err
    )
    main([*command, "ppo.advantage=grpo", "rewards.match_outcome=true"])
    assert list(Counter(one.task for one in read_episodes(copied_run / "rewards")).values()) == [size] * (7 // size)
    assert "The estimator has no effect on any advantage" in capsys.readouterr().err


@pytest.mark.slow
def test_a_merged_model_stops_where_training_did(smoke_run, base, tmp_path):
    end = load(base / "config.json")["eos_token_id"]
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": end + 1}))
    for command in ("sft", "merge"):
        main(
            [
                command,
                "smoke",
                "--out",
                str(tmp_path / "run"),
                f"shop.path={smoke_run[0] / 'shop'}",
                f"model.name={base}",
            ]
        )
    assert GenerationConfig.from_pretrained(tmp_path / "run" / "sft_merged").eos_token_id == [end + 1, end]


@pytest.mark.parametrize("scaling", [None, {"rope_type": "linear", "factor": 2.0}])
def test_a_merged_model_has_the_same_positions_under_transformers_4(renderer, tmp_path, scaling):
    positions = {"rope_type": "default", "rope_theta": 1e6} | (scaling or {})
    model = untrained_model(renderer, rope_parameters=positions)
    model.save_pretrained(tmp_path / "base")
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged", torch.float32, renderer)
    config = load(tmp_path / "merged" / "config.json")
    assert (config["rope_theta"], config.get("rope_scaling")) == (1e6, scaling)
    assert AutoConfig.from_pretrained(tmp_path / "merged").rope_parameters == positions


def test_a_template_that_refuses_a_system_turn_is_explained(smoke_run, base, tmp_path, refused):
    template = base / "chat_template.jinja"
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('only users speak first') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    (base / "prompt.json").unlink(missing_ok=True)
    settings = [f"shop.path={smoke_run[0] / 'shop'}", f"model.name={base}", "prompt.system=Be brief."]
    assert "only users speak first. Unset prompt.system" in refused(
        "sft", "smoke", "--out", tmp_path / "run", *settings
    )


def test_the_manuals_evaluation_keeps_a_file_for_each_rollout(step, smoke_run, tmp_path):
    settings = f"shop.path={smoke_run[0] / 'shop'} eval.tasks=2 eval.rollouts=2 eval.temperature=1"
    step(
        "src/spa_rl/manual/__main__.py",
        "evaluate",
        SPA_RECIPE="smoke",
        SPA_SET=settings,
        MODEL_PATH=smoke_run[0] / "merged",
        SAVE_PATH="out",
    )
    assert {path.stem for path in (tmp_path / "out").glob("[0-9]*.json")} == {"0", "0_1", "1", "1_1"}


def test_a_flattened_training_file_has_an_episode_in_each_record(tmp_path, refused):
    page = "<|im_start|>user\nWebShop [SEP] Instruction: [SEP] a mug [SEP] Search<|im_end|>\n"
    episode = {
        "prompt": [page],
        "response": ["<|im_start|>assistant\nAction: search[mug]<|im_end|>\n"],
        "reward": [0.5],
    }
    (tmp_path / "flat.json").write_text(json.dumps([episode, episode | {"reward": [0.25]}]))
    assert [one.step_rewards for one in read_training_file(tmp_path / "flat.json")] == [[0.5], [0.25]]
    (tmp_path / "bad.json").write_text(json.dumps(episode | {"reward": ["high"] * 30}))
    assert "and 26 more" in refused("data", "check", tmp_path / "bad.json")


@pytest.mark.parametrize("name", [12, 12.0, "12", " 12.0", "webshop_12", "webshop_[12]", "[12]", "webshop:12"])
def test_an_id_is_read_however_it_is_spelled(tmp_path, name):
    assert Recorded.model_validate({"id": name, "messages": [{"role": "user", "content": "Hi"}]}).task == 12
    (tmp_path / "ids.json").write_text(json.dumps([name, 4]))
    assert read_ids(tmp_path / "ids.json") == [12, 4]


@pytest.mark.parametrize("ids", ["[12.5]", "[-12]", '["-12"]', "[true]", "[null]", "[[12]]", '[12, "twelve"]', "12"])
def test_a_list_of_other_things_than_ids_is_refused(tmp_path, shop_folder, refused, ids):
    (tmp_path / "ids.json").write_text(ids)
    assert "list of task ids" in refused("shop", "reference", "rule", shop_folder, f"shop.test_ids={tmp_path}/ids.json")


def test_a_bare_nan_in_a_product_file_is_a_missing_value(tmp_path):
    nan = float("nan")
    product = {"asin": "A1", "name": "NaN mug", "query": "mug", "product_category": "Home", "average_rating": nan}
    product |= dict.fromkeys(("full_description", "small_description", "pricing", "customization_options"), nan)
    (tmp_path / PRODUCTS_FILE).write_text(json.dumps([product, product | {"asin": nan}]))
    (tmp_path / ATTRIBUTES_FILE).write_text(json.dumps({"A1": {"attributes": ["tall"], "instruction": nan}}))
    reader = ProductReader(tmp_path / PRODUCTS_FILE, Annotations(tmp_path / ATTRIBUTES_FILE), None)
    [mug] = reader
    assert (mug.title, mug.description, mug.price, mug.attributes, reader.skipped) == ("NaN mug", "", 100, ["tall"], 1)


def test_a_runs_name_stays_text_in_markdown():
    heading = markdown([["", "<img src=x>", "a|*b*", "eval_baseline", "_[c](d)"]]).splitlines()[0]
    assert heading == r"|  | &lt;img src=x&gt; | a\|\*b\* | eval_baseline | \_\[c\](d) |"


@pytest.mark.parametrize("text", ["seed = " + "[" * 5000, "a." * 5000 + "b = 1"], ids=["arrays", "tables"])
def test_a_deeply_nested_recipe_is_refused(tmp_path, refused, text):
    (tmp_path / "deep.toml").write_text(text)
    assert "nested too deeply" in refused("run", tmp_path / "deep.toml", "--dry-run")
    assert "not valid TOML" in refused("run", "smoke", "--dry-run", "trackers=" + "[" * 5000)


@pytest.mark.parametrize("setting", ["tasks.code_seconds=1e9", "tasks.code_memory_mb=99999999999999"])
def test_a_limit_that_is_far_out_of_range_is_refused(refused, setting):
    assert f"{setting.partition('=')[0]}: Input should be less than" in refused("run", "smoke", "--dry-run", setting)
