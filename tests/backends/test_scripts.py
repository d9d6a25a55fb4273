"""The numbered scripts: the rehearsal that users run, from step 0 to the closing table."""

import re
import shutil

import pytest
from helpers import load
from launching import ROOT, isolated, run

from spa_rl.manual.workspace import PLACES, SCORED, TRAINING_FILE

FOUR_FIGURES = ["Task completion %", "Action grounding %", "Mean completion time (s)", "User intervention %"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The work folder, and what the scripts printed. With no network, nothing can have been downloaded."""
    work = tmp_path_factory.mktemp("work folder")
    return work, run(isolated("bash", ROOT / "scripts" / "rehearse.sh", work), SPA_CONDA="none", SPA_SET="seed=no")


def test_every_step_runs_and_the_last_prints_the_four_figures(finished):
    work, printed = finished
    assert printed.count("Done: ") == 15 and "paired 95% interval" in printed and "state_change_rate: " in printed
    table = printed.rpartition("┃ Baseline ┃ Final ┃")[2]
    assert re.findall(r"│ (.+?) +│ +[\d.]+ │ +[\d.]+ │", table)[:4] == FOUR_FIGURES
    assert load(work / "eval" / "comparison.json")["n_tasks"] == 8
    for name in ("webshop_eval_qwen3_baseline", "webshop_eval_qwen3"):
        assert (work / "eval" / name / "log.txt").exists()
        record = load(work / "eval" / name / "7.json")
        assert len(record["conversations"]) == 2 * record["meta"]["steps"] + 1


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
    assert (ppo / "epoch-0" / "adapter_model.safetensors").exists()


def test_no_test_task_is_trained_on_and_ppo_gets_the_sampled_tokens(finished):
    work, _ = finished
    assert load(work / PLACES["sft"] / "summary.json")["left_out_test"] == 8
    assert min(record["id"] for record in load(work / SCORED)) >= 16
    assert len(load(work / TRAINING_FILE)["reward"]) == 48
    [ppo] = work.glob("ckpts/steptool_qwen3-8b_*")
    assert load(ppo / "summary.json")["without_logprobs"] == 0


def test_a_script_names_the_step_that_must_come_first(tmp_path):
    printed = run(["bash", ROOT / "scripts" / "run_all.sh", "08", "9"], status=2, SPA_WORK=tmp_path, SPA_CONDA="none")
    assert "Run scripts/06_*.sh first" in printed and "Step 8 failed" in printed


def test_the_steps_that_a_recipe_does_not_use_are_skipped(tmp_path):
    variables = {"SPA_WORK": tmp_path, "SPA_CONDA": "none", "SPA_RECIPE": "webshop-1k-smol"}
    assert run(["bash", ROOT / "scripts" / "run_all.sh", "8", "12"], **variables).count("Skipped: ") == 5


@pytest.mark.parametrize("settings", ["", "seed=1"])
def test_the_manuals_sed_command_chooses_the_model(tmp_path, settings):
    for folder in ("sft", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    script = "sft/qwen3_8b_webshop_lora.sh"
    run(["sed", "-i", 's|model_path="Qwen/Qwen3-8B"|model_path="./models/mine"|', script], cwd=tmp_path)
    (tmp_path / "sft" / "train_sft_lora_qwen3.py").write_text("import sys; print(sys.argv[1:])")
    printed = run(isolated("bash", script), cwd=tmp_path, SPA_GPUS="0", SPA_SET=settings)
    assert "'--model_name_or_path', './models/mine'" in printed


def test_the_scripts_ranks_listen_on_loopback_alone(tmp_path):
    (tmp_path / "listen.py").write_text(
        "import psutil\nfrom spa_rl.runtime import ranks\nranks.join()\nranks.gather(0)\n"
        "ports = psutil.Process().net_connections()\n"
        "print('listening:', *{port.laddr.ip for port in ports if port.status == 'LISTEN'}, flush=True)\nranks.leave()"
    )
    command = f"source '{ROOT}/scripts/settings.sh' && with_ranks sft listen.py"
    printed = run(isolated("bash", "-c", command), SPA_WORK=tmp_path, SPA_RECIPE="rehearsal")
    assert printed.count("listening:") == 2 and set(re.findall(r"\d+\.\d+\.\d+\.\d+|::\d*", printed)) == {"127.0.0.1"}
