"""The numbered scripts, from expert data to the comparison, with the `qwen3-8b` recipe at a tiny size."""

import json
import shutil

import pytest
from helpers import load
from launching import ROOT, isolated, run

from spa_rl.config.loading import load_recipe
from spa_rl.data.experts import DEMONSTRATIONS_FILE
from spa_rl.manual.workspace import PLACES, SCORED, TRAINING_FILE

TEST_IDS, TRAIN_IDS = [31, 7, 500], [100, 101, 102, 103, 104, 7]
SMALLER = """hardware.gpu_gib= hardware.ram_gib= model.max_context=2048 shop.goals=synthetic shop.tagger=en_core_web_sm
shop.dev_tasks=2 rollout.max_turns=2 rollout.max_reply_tokens=4 sft.epochs=1 sft.batch_size=4 explore.rollouts=2
prm.batch_size=4 prm.warmup_steps=1 ppo.batch_size=4 ppo.episodes_per_round=8 ppo.passes=1""".split()


@pytest.fixture(scope="module")
def finished(shop_folder, model_folder, server_command, spacy_model, tmp_path_factory):
    """The work folder, and what the scripts printed."""
    spacy_model("en_core_web_sm")
    work = tmp_path_factory.mktemp("work folder")
    data = work / "envs" / "webshop" / "data"
    shutil.copytree(shop_folder, data)
    (data / "test_indices.json").write_text(json.dumps(TEST_IDS))
    (data / "train_indices.json").write_text(json.dumps(TRAIN_IDS))
    (work / "data").mkdir()
    (work / "data" / "webshop_sft.json").write_text(json.dumps(load(data / DEMONSTRATIONS_FILE)[25:34]))
    (work / "tiny.toml").write_text(
        load_recipe("qwen3-8b", [*SMALLER, f"vllm.command={json.dumps(server_command)}"]).as_toml()
    )
    variables = {
        "SPA_WORK": ".",
        "SPA_RECIPE": "tiny.toml",
        "SPA_MODEL": model_folder,
        "SPA_GPUS": "0,1",
        "SPA_CONDA": "none",
    }
    return work, run(isolated("bash", ROOT / "scripts" / "run_all.sh"), cwd=work, **variables)


def test_every_step_runs_and_the_last_prints_the_comparison(finished):
    work, printed = finished
    assert printed.count("Done: ") == 15 and "paired 95% interval" in printed and "state_change_rate: " in printed
    assert load(work / "eval" / "comparison.json")["n_tasks"] == 3
    for name in ("webshop_eval_qwen3_baseline", "webshop_eval_qwen3"):
        assert (work / "eval" / name / "log.txt").exists() and (
            work / "eval" / name / "logs" / "model_worker.log"
        ).exists()
        for task in TEST_IDS:
            record = load(work / "eval" / name / f"{task}.json")
            assert len(record["conversations"]) == 2 + 2 * record["meta"]["steps"] + 1


def test_each_trainer_ran_on_two_ranks_as_the_recipe_shards_it(finished):
    work, _ = finished
    [ppo] = work.glob("ckpts/steptool_qwen3-8b_*")
    summaries = [load(folder / "summary.json") for folder in (work / PLACES["sft"], work / PLACES["prm"], ppo)]
    assert [(summary["engine"], summary["ranks"]) for summary in summaries] == [
        ("torch", 2),
        ("DeepSpeed ZeRO-2 with offload", 2),
        ("DeepSpeed ZeRO-2", 2),
    ]
    assert [summary.get("skipped_steps", 0) for summary in summaries] == [0, 0, 0]
    for checkpoint in (work / PLACES["sft"] / "checkpoint-2", ppo / "epoch-0"):
        assert (checkpoint / "adapter_model.safetensors").stat().st_size > 50_000


def test_no_test_task_is_trained_on_and_ppo_gets_the_sampled_tokens(finished):
    work, _ = finished
    assert load(work / PLACES["sft"] / "summary.json")["left_out_test"] == 1
    assert sorted(record["id"] for record in load(work / SCORED)) == sorted(TRAIN_IDS[:-1] * 2)
    assert len(load(work / TRAINING_FILE)["reward"]) == 10
    [ppo] = work.glob("ckpts/steptool_qwen3-8b_*")
    assert load(ppo / "summary.json")["without_logprobs"] == 0


def test_a_script_names_the_step_that_must_come_first(tmp_path):
    printed = run(["bash", ROOT / "scripts" / "run_all.sh", "08", "9"], status=2, SPA_WORK=tmp_path, SPA_CONDA="none")
    assert "Run scripts/06_*.sh first" in printed and "Step 8 failed" in printed


def test_the_manuals_sed_command_chooses_the_model(tmp_path):
    for folder in ("sft", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    script = "sft/qwen3_8b_webshop_lora.sh"
    run(["sed", "-i", 's|model_path="Qwen/Qwen3-8B"|model_path="./models/mine"|', script], cwd=tmp_path)
    (tmp_path / "sft" / "train_sft_lora_qwen3.py").write_text("import sys; print(sys.argv[1:])")
    assert "'--model_name_or_path', './models/mine'" in run(isolated("bash", script), cwd=tmp_path, SPA_GPUS="0")
