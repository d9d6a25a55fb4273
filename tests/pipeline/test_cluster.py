"""What can be known of a run on several nodes without starting one. tests/backends starts them."""

import subprocess
import tomllib

import pytest
import torch
from transformers import AutoModelForCausalLM

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.config.sharing import shareable
from spa_rl.pipeline.doctor.needs import planner_for
from spa_rl.pipeline.doctor.report import examine
from spa_rl.pipeline.layout import count_ranks
from spa_rl.pipeline.run import Run
from spa_rl.rollout.placement import devices_of_samplers, nodes_with_samplers


@pytest.mark.parametrize(
    ("settings", "n_ranks", "nodes", "devices"),
    [
        ("hardware.rollout_nodes=1", 8, [2], [range(4)]),
        ("vllm.share_devices=true", 12, [0, 1, 2], [range(4)]),
        ("vllm.share_devices=false vllm.ppo_servers=1 vllm.tensor_parallel=2", 6, [0, 1, 2], [range(2, 4)]),
        ("rollout.engine=local hardware.rollout_nodes=2", 4, [1, 2], [range(n, n + 1) for n in range(4)]),
    ],
)
def test_each_node_has_its_share_of_rl(settings, n_ranks, nodes, devices):
    recipe = load_recipe("qwen3-8b-fast", ["hardware.nodes=3", *settings.split()])
    assert count_ranks(recipe, "ppo") == n_ranks and list(nodes_with_samplers(recipe, "ppo")) == nodes
    assert devices_of_samplers(recipe, "ppo") == devices
    assert list(nodes_with_samplers(recipe, "eval")) == [0, 1, 2] and count_ranks(recipe, "eval") == 0


@pytest.mark.parametrize(("name", "billions"), [("qwen3-32b", 32.8), ("qwen3-30b-a3b", 30.5)])
def test_the_plan_counts_a_large_models_parameters_and_fits_it_on_each_node(name, billions, tmp_path):
    recipe = load_recipe(name)
    planner = planner_for(recipe)
    with torch.device("meta"):
        n_parameters = AutoModelForCausalLM.from_config(planner.config).num_parameters()
    assert planner.shape(recipe).parameters() == pytest.approx(n_parameters, rel=1e-4)
    assert round(n_parameters / 1e9, 1) == billions  # As Qwen publishes it.
    assert all(planner.fits(planner.need(recipe, stage, node)) for stage in ("sft", "ppo", "eval") for node in (0, 1))
    for change, node in (({"ppo.zero_stage": 2}, 0), ({"vllm.tensor_parallel": 1}, 1)):
        worse = recipe.changed(change)
        assert not planner.fits(planner.need(worse, "ppo", node)) and planner.remedy(worse, "ppo", node)


def test_the_doctor_plans_the_ram_of_one_node_however_many_there_are(tmp_path):
    def peak_ram(n_nodes):
        recipe = load_recipe("qwen3-8b-fast-8gpu", [f"hardware.nodes={n_nodes}"])
        planner = planner_for(recipe)
        return planner.need(recipe, "ppo").ram

    assert peak_ram(2) == peak_ram(8) < 1.02 * peak_ram(1)
    report = examine(Run(load_recipe("smoke", ["hardware.nodes=3", "hardware.rollout_nodes=1"]), tmp_path))
    assert [row["stage"] for row in report["stages"] if row["nodes"] == "rollout (1)"] == [
        *("eval_baseline", "explore", "ppo", "eval")
    ]
    assert "can be up to 2" in report["checks"]["Split"]["found"] and report["hours"] is None


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "not started by srun or torchrun"),
        ({"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NUM_TASKS": "3"}, "started on 3 node"),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "8"}, "--ntasks-per-node=1"),
        ({"NODE_RANK": "2"}, "from 0 to 1"),
        ({"NODE_RANK": "1"}, "needs MASTER_ADDR"),
    ],
)
def test_a_wrong_launch_is_refused_at_once(variables, words, refused, monkeypatch, tmp_path):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert words in refused("run", "smoke", "hardware.nodes=2", "--out", tmp_path / "run")


def test_the_batch_script_asks_for_the_recipes_hardware_and_holds_no_key(capsys, tmp_path):
    settings = [
        'slurm.options=["--partition=gpu", "--comment=my run"]',
        "slurm.setup=export HF_TOKEN=hf_abcdefghijklmno",
    ]
    main(["submit", "qwen3-32b", *settings, "--out", str(tmp_path / "a $b"), "--print"])
    script = capsys.readouterr().out
    for option in ("--nodes=2", "--gres=gpu:8", "--mem=256G", "--partition=gpu", '--comment="my run"'):
        assert f"#SBATCH {option}\n" in script
    assert "hf_abc" not in script and not list(tmp_path.iterdir())
    commands, _, recipe = script.partition("\nexit $status\n")
    assert tomllib.loads(recipe)["model"]["name"] == "Qwen/Qwen3-32B"
    subprocess.run(["bash", "-n"], input=commands, text=True, check=True)
    assert "slurm" not in shareable(load_recipe("qwen3-32b", settings))[0]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--nodes=4", "hardware.nodes"),
        ("--time=00:04:00", "warning_seconds"),
        ("--partition=gpu,--time=1:00:00", "one option of sbatch"),
        ("partition=gpu", "one option of sbatch"),
    ],
)
def test_an_option_that_would_spoil_the_job_is_refused(option, words, refused):
    assert words in refused("submit", "smoke", f"slurm.options={option}", "--print")
