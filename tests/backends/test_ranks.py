"""Two ranks end with the weights of one process, also when they are stopped and resume."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sharded_loading
import torch
from helpers import load, summary
from launching import has_namespaces, isolated, machines, run
from safetensors.torch import load_file, save_file
from train_all import train_all

from spa_rl.cli import main
from spa_rl.data.episode import read_episodes, write_episodes

PROGRAM = str(Path(__file__).with_name("train_all.py"))
WEIGHTS = {
    "sft": ["adapter_model.safetensors"],
    "prm": ["model.safetensors"],
    "ppo": ["adapter_model.safetensors", "value_head.safetensors"],
}
RESUMING = [f"{stage}.checkpoint_minutes=1e-9" for stage in WEIGHTS]
# Each episode has a pass of its own, so gradients accumulate.
PASSES = [f"{stage}.micro_batch_tokens=1" for stage in WEIGHTS]
# 9 episodes in batches of 4 leave one rank with nothing at the end of each epoch. Clipping is always in force.
RECIPE = """
algorithm = "spa"
model = { max_context = 2048, precision = "fp32", gradient_checkpointing = true }
prompt = { rules = "Go shopping." }
rollout = { max_turns = 3, max_reply_tokens = 5 }
sft = { max_episodes = 9, epochs = 2, batch_size = 4, learning_rate = 1e-3, lora_dropout = 0, max_grad_norm = 0.1 }
explore = { tasks = 4, rollouts = 3 }
prm = { epochs = 2, batch_size = 4, learning_rate = 1e-4, validation_share = 0.25, max_grad_norm = 0.1 }
rewards = { max_episodes = 11, match_outcome = false }
eval = { tasks = 3 }
[ppo]
advantage = "gae"
episodes_per_round = 8
batch_size = 4
live_rounds = 2
learning_rate = 1e-3
max_grad_norm = 0.1
dev_tasks = 1
"""


@pytest.fixture(scope="module")
def source(shop_folder, model_folder, tmp_path_factory):
    """A run up to PPO, whose episodes have different lengths and outcomes."""
    folder = tmp_path_factory.mktemp("source")
    (folder / "given.toml").write_text(RECIPE)
    arguments = [
        str(folder / "given.toml"),
        "--out",
        str(folder),
        f"shop.path={shop_folder}",
        f"model.name={model_folder}",
    ]
    for command in ("sft", "merge", "explore"):
        main([command, *arguments])
    episodes = read_episodes(folder / "explore")
    for number, episode in enumerate(episodes):
        episodes[number] = episode.changed(turns=episode.turns[: 1 + number % 3], outcome=number % 5 / 4)
    write_episodes(folder / "explore", episodes)
    for command in ("prm", "rewards"):
        main([command, *arguments])
    return folder


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train_all(source, folder, [])
    return folder


def assert_same_training(out, expected, stage, source):
    """Adam makes a full step of a gradient that is only rounding, so the measure is the share of the whole update."""
    for name in WEIGHTS[stage]:
        ours, theirs = load_file(out / stage / name), load_file(expected / stage / name)
        start = load_file(source / "sft_merged" / name) if stage == "prm" else {}
        assert ours.keys() == theirs.keys()
        error = torch.cat([(ours[key] - theirs[key]).flatten() for key in ours]).norm()
        update = torch.cat([(theirs[key] - start.get(key, 0)).flatten() for key in ours if "lora_A" not in key]).norm()
        assert error < 2e-3 * update, f"{stage}/{name}"
    for line, expected_line in zip(log(out / stage), log(expected / stage), strict=True):
        assert line.get("loss") == pytest.approx(expected_line.get("loss"), abs=1e-4)


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def assert_all_trainers(out, expected, source, engine):
    for stage in WEIGHTS:
        metrics = load(out / stage / "summary.json")
        assert (metrics["engine"], metrics["ranks"], metrics["attempts"]) == (engine, 2, 2)
        assert_same_training(out, expected, stage, source)


def test_zero_2_with_offload_under_deepspeeds_launcher(source, alone, tmp_path):
    settings = [f"{stage}.zero_stage=2" for stage in WEIGHTS] + [
        "sft.offload=all",
        "prm.offload=partial",
        "ppo.offload=all",
    ]
    run(
        isolated("deepspeed", "--include=localhost:0,1", PROGRAM, source, tmp_path, *settings, *RESUMING, *PASSES),
        LOCAL_SIZE=2,
    )
    assert_all_trainers(tmp_path, alone, source, "DeepSpeed ZeRO-2 with offload")


def test_zero_3_across_two_machines_under_torchrun(source, server_command, tmp_path, unavailable):
    """Rank 0 starts a server for PPO, on its machine's second device."""
    if not has_namespaces():
        unavailable("Network namespaces need root and iproute2.")
    sampling = ["rollout.engine=vllm", f"vllm.command={json.dumps(server_command)}", "vllm.ppo_servers=1"]
    settings = [*sampling, *(f"{stage}.zero_stage=3" for stage in WEIGHTS)]
    launcher = "torchrun --nnodes=2 --nproc_per_node=1 --master_addr=10.0.0.1".split()

    def start(number, prefix):
        program = [PROGRAM, str(source), str(tmp_path / "ranks"), *settings, *RESUMING, *PASSES]
        run([*prefix, *launcher, f"--node_rank={number}", *program], GLOO_SOCKET_IFNAME="wire")

    with machines(2) as prefixes, ThreadPoolExecutor() as threads:
        list(threads.map(start, range(2), prefixes))
    train_all(source, tmp_path / "alone", sampling)
    assert_all_trainers(tmp_path / "ranks", tmp_path / "alone", source, "DeepSpeed ZeRO-3")
    live = [line for line in log(tmp_path / "ranks" / "ppo") if line.get("source") == "live"]
    assert len(live) == 2 and all(line["kl"] > 0 for line in live)


def test_a_command_starts_its_own_ranks_which_save_when_it_is_told_to_stop(source, alone, tmp_path):
    folder = shutil.copytree(source, tmp_path / "run")
    arguments = ["ppo", str(folder / "recipe.toml"), "--out", str(folder), "hardware.devices=2"]
    log_file = folder / "ppo.partial" / "log.jsonl"
    with subprocess.Popen([sys.executable, "-m", "spa_rl", *arguments]) as command:
        while command.poll() is None and not (log_file.exists() and log_file.read_text().count("\n") > 1):
            time.sleep(0.01)
        command.terminate()
    assert command.returncode == 130 and list(folder.glob("ppo.partial/resume/step-*"))
    main(arguments)
    assert (summary(folder, "ppo")["engine"], summary(folder, "ppo")["ranks"]) == ("torch", 2)
    assert_same_training(folder, alone, "ppo", source)


def test_a_command_leads_a_launchers_ranks(source, tmp_path):
    """With LoRA, under ZeRO-3: the saved estimator is whole, and the same as one process's."""
    folders = [shutil.copytree(source, tmp_path / name) for name in ("ranks", "alone")]
    ours, theirs = (
        ["prm", str(to / "recipe.toml"), "--out", str(to), "--overwrite", "prm.lora.rank=4"] for to in folders
    )
    run(
        isolated(
            "torchrun",
            "--nproc_per_node=2",
            "--master_addr=127.0.0.1",
            "--master_port=6603",
            "-m",
            "spa_rl",
            *ours,
            "prm.zero_stage=3",
        )
    )
    main(theirs)
    assert (summary(folders[0], "prm")["engine"], summary(folders[0], "prm")["ranks"]) == ("DeepSpeed ZeRO-3", 2)
    assert summary(folders[0], "prm")["mse"] == pytest.approx(summary(folders[1], "prm")["mse"], rel=1e-3)
    assert_same_training(*folders, "prm", source)


def test_a_mistake_that_the_ranks_find_is_one_message(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "run")
    # A whole file, so that only loading it shows what is wrong.
    save_file({"stray": torch.zeros(1)}, folder / "prm" / "model.safetensors", {"format": "pt"})
    arguments = [
        "rewards",
        folder / "recipe.toml",
        "--out",
        folder,
        "--overwrite",
        "hardware.devices=2",
        "rewards.max_episodes=5",
    ]
    printed = run([sys.executable, "-m", "spa_rl", *map(str, arguments)], status=2)
    assert printed.count("Error: ") == printed.count("would be left random") == 1 and "Traceback" not in printed


def test_a_full_disk_during_a_checkpoint_is_one_message_and_leaves_the_last_one_good(
    source, alone, tmp_path, unavailable
):
    """The trainer's folder is a real disk, in a namespace of its own, with room for one checkpoint and a half."""
    if not has_namespaces():
        unavailable("Mounting a small disk needs root.")
    small = tmp_path / "small"
    copy = shutil.copytree(source, tmp_path / "run", ignore=shutil.ignore_patterns("prm", "audit"))
    small.mkdir()
    size = 3 * (source / "prm" / "model.safetensors").stat().st_size * 3 // 2
    arguments = ["prm", str(copy / "recipe.toml"), "prm.checkpoint_minutes=1e-9", "--out"]
    script = f"""mount -t tmpfs -o size={size} none {small} && ln -s {copy}/* {small}
    "$@"; status=$?; cp -r {small}/prm.partial {copy}; exit $status"""
    command = ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, "-m", "spa_rl", *arguments, str(small)]
    printed = run(command, status=2)
    assert "Cannot write a checkpoint" in printed and "step-1 is unharmed" in printed and "Traceback" not in printed
    main([*arguments, str(copy)])
    assert_same_training(copy, alone, "prm", source)


def test_under_zero_3_a_rank_loads_only_its_shard():
    shares = sharded_loading.measure()
    assert max(rank["own"] for rank in shares["zero_stage=3"]) < 0.7
    assert min(rank["own"] for rank in shares["zero_stage=0"]) > 0.9
