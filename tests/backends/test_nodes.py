"""Runs on several nodes. Each node is a network namespace."""

import json
import shutil
import sys
from contextlib import ExitStack

import psutil
import pytest
from helpers import ppo_log, summary
from launching import has_namespaces, machines, run, started, wait_until
from test_ranks import alone, assert_same_training, source  # noqa: F401
from uneven_steps import save_tiny_model

from spa_rl.data.episode import read_episodes

# Its steps wait while the file `hold` exists, so that a test can act while episodes are in flight.
ENVIRONMENT = """
import os, time
from pathlib import Path
HERE = Path(__file__).parent

class Waiting:
    n_tasks = 1000
    waits = True
    def __init__(self, task):
        self.task = task
    def reset(self):
        return f"Task {self.task}."
    def step(self, reply):
        node = os.environ["NODE_RANK"]
        is_training = self.task >= 6
        while is_training and (HERE / f"hold-{node}").exists():
            (HERE / f"held-{node}").touch()
            time.sleep(0.05)
        time.sleep(0.05)
        return "Done.", 1 + len(reply) % 2, True, {"metrics": {"node": int(node)}}
"""


@pytest.fixture(autouse=True)
def namespaces(unavailable):
    if not has_namespaces():
        unavailable("Network namespaces need root and iproute2.")


def open_ports(prefix):
    """Return the ports on which a machine listens beyond loopback, each with its process's command."""
    lines = [line.split() for line in run([*prefix, "ss", "-Hltnp"]).splitlines()]
    return [line for line in lines if not line[3].startswith(("127.", "[::1]"))]


def test_two_training_nodes_and_a_rollout_node_under_torchrun_train_as_one_process(source, alone, tmp_path):  # noqa: F811
    folder = shutil.copytree(source, tmp_path / "run")
    launcher = "torchrun --nnodes=3 --nproc_per_node=1 --master_addr=10.0.0.1 --master_port=29500".split()
    command = ["ppo", str(folder / "recipe.toml"), "--out", str(folder), "hardware.nodes=3", "hardware.rollout_nodes=1"]
    log = tmp_path / "printed"
    with machines(3) as prefixes, ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(
                    [*prefix, *launcher, f"--node_rank={number}", "-m", "spa_rl", *command],
                    log,
                    GLOO_SOCKET_IFNAME=None,
                )
            )
            for number, prefix in enumerate(prefixes)
        ]
        wait_until(lambda: "sampler(s) are ready, on nodes [2]" in log.read_text(), log)
        ports = [open_ports(prefix) for prefix in prefixes]
        assert [node.wait(600) for node in nodes] == [0, 0, 0], log.read_text()
    assert summary(folder, "ppo")["ranks"] == 2 and not (folder / ".nodes").exists()
    assert_same_training(folder, alone, "ppo", source)
    # Node 0 has torchrun's store. gloo gives each rank a port for each of its two groups. A rollout node has none.
    assert sum(line[3].endswith(":29500") for line in ports[0]) == 1
    assert len(ports[0]) <= 3 and len(ports[1]) <= 2 and ports[2] == []


@pytest.fixture
def cluster(tmp_path):
    """Starts nodes on the waiting environment. It yields a function of the node's number, and the machines."""
    save_tiny_model(tmp_path / "model")
    (tmp_path / "waiting.py").write_text(ENVIRONMENT)
    settings = f"""algorithm=grpo model.name={tmp_path}/model model.max_context=256 rollout.max_reply_tokens=2
    tasks.environment={tmp_path}/waiting.py:Waiting tasks.test_tasks=4 tasks.dev_tasks=2 eval.tasks=4 ppo.dev_tasks=2
    ppo.group_size=2 ppo.episodes_per_round=8 ppo.live_rounds=6 ppo.dev_every=1 ppo.kl_weight=0 rollout.batch_size=4
    hardware.nodes=3 hardware.silence_seconds=8""".split()
    with machines(3) as prefixes, ExitStack() as stack:

        def start(number, command, *more):
            words = [sys.executable, "-m", "spa_rl", command, "smoke", *settings, *more, "--out", str(tmp_path / "run")]
            place = {"NODE_RANK": number, "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": None}
            return stack.enter_context(started([*prefixes[number], *words], tmp_path / f"printed-{number}", **place))

        yield start, prefixes


def assert_every_episode_counts_once(folder):
    lines = ppo_log(folder)[1:]
    assert [line["endings"] for line in lines] == [{"finished": 8}] * 6 and lines[-1]["live_episodes"] == 48
    episodes = read_episodes(folder / "ppo")
    assert len(episodes) == 48 and all(episode.outcome >= 1 for episode in episodes)
    return lines


def kill_machine(node):
    for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
        process.kill()


@pytest.mark.parametrize("loss", ["cut", pytest.param("killed", marks=pytest.mark.slow)])
def test_a_lost_rollout_node_stops_nothing_and_comes_back_with_the_newest_weights(cluster, tmp_path, loss):
    start, prefixes = cluster
    command = "ppo", "hardware.rollout_nodes=2", "ppo.staleness=1", "ppo.learning_rate=0.05"
    log = tmp_path / "printed-0"
    (tmp_path / "hold-2").touch()
    nodes = [start(number, *command) for number in range(3)]
    wait_until((tmp_path / "held-2").exists, log)
    if loss == "cut":
        run([*prefixes[2], "ip", "link", "set", "wire", "down"])
    else:
        kill_machine(nodes[2])
    (tmp_path / "hold-2").unlink()  # A node that is only cut off finishes its episodes, and delivers them too late.
    wait_until(lambda: "round 1:" in log.read_text(), log)
    (tmp_path / "hold-1").touch()
    wait_until(lambda: "A sampler on node 2 has been silent" in log.read_text(), log)
    if loss == "cut":
        run([*prefixes[2], "ip", "link", "set", "wire", "up"])
    else:
        nodes[2] = start(2, *command)
    wait_until(lambda: "A sampler on node 2 joins" in log.read_text(), log)
    (tmp_path / "hold-1").unlink()
    assert [node.wait(600) for node in nodes] == [0, 0, 0], log.read_text()

    lines = assert_every_episode_counts_once(tmp_path / "run")
    assert lines[0]["env/node"] == 1 and max(line["staleness"] for line in lines) <= 1
    late = [one for one in read_episodes(tmp_path / "run" / "ppo") if one.metrics["node"] == 2]
    assert late and min(one.policy_version for one in late) >= 1


@pytest.mark.slow
def test_a_lost_training_node_ends_the_run_and_the_same_command_resumes(cluster, tmp_path):
    start, _ = cluster
    command = "ppo", "hardware.rollout_nodes=1", "ppo.checkpoint_minutes=1e-9"
    log = tmp_path / "printed-0"
    nodes = [start(number, *command) for number in range(3)]
    wait_until(lambda: list(tmp_path.glob("run/ppo.partial/resume/step-*")), log)
    (tmp_path / "hold-2").touch()
    kill_machine(nodes[1])
    assert [nodes[0].wait(120), nodes[2].wait(120)] == [2, 2] and "same command resumes" in log.read_text()
    (tmp_path / "hold-2").unlink()
    assert [node.wait(600) for node in [start(number, *command) for number in range(3)]] == [0, 0, 0], log.read_text()
    assert "Continuing from step" in log.read_text()
    assert_every_episode_counts_once(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["vllm.share_devices=true", "hardware.devices=2"])
def test_with_no_rollout_nodes_every_node_serves_and_trains(cluster, server_command, tmp_path, devices):
    start, _ = cluster
    servers = "rollout.engine=vllm", f"vllm.command={json.dumps(server_command)}", "vllm.ppo_servers=1"
    command = "ppo", *servers, devices, "hardware.nodes=2", "vllm.episodes_per_server=4", "hardware.silence_seconds=60"
    nodes = [start(number, *command) for number in range(2)]
    assert [node.wait(900) for node in nodes] == [0, 0], (tmp_path / "printed-0").read_text()
    lines = assert_every_episode_counts_once(tmp_path / "run")
    assert summary(tmp_path / "run", "ppo")["ranks"] == 2
    assert all(line["env/node"] == 0.5 and line["mismatch"] < 1e-4 for line in lines)
    assert "log-probabilities are within" in (tmp_path / "printed-1").read_text()


@pytest.mark.slow
def test_the_doctor_checks_each_nodes_folder_settings_and_link(cluster, tmp_path):
    start, _ = cluster
    nodes = [start(number, "doctor", "--json", f"seed={number // 2}") for number in range(3)]
    assert [node.wait(300) for node in nodes] == [2, 0, 2]
    printed = (tmp_path / "printed-0").read_text()
    checks = json.loads(printed[printed.index("{") :])["checks"]
    assert checks["Node 1"]["ok"] and "10.0.0.2" in checks["Node 1"]["found"]
    assert not checks["Node 2"]["ok"] and "differ from node 0's in seed" in checks["Node 2"]["found"]
