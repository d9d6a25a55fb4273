"""What a rented GPU machine needs of us, checked without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MANY_SOCKETS = """
import resource, socket
from spa_rl.config.rollout import VllmConfig
from spa_rl.rollout.engines.vllm.client import VllmEngine
from spa_rl.runtime.errors import UserError

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
engine = VllmEngine([None] * 8, VllmConfig(episodes_per_server=160))
print(len([socket.socket() for _ in range(engine.capacity)]))
try:
    VllmEngine([None] * 8, VllmConfig(episodes_per_server=600))
except UserError as error:
    print(error)
"""
NCCL_VARIABLES = """
import os, torch, accelerate.utils
torch.cuda.is_available = lambda: True
import spa_rl.runtime.ranks
print(os.environ.get("NCCL_P2P_DISABLE"), os.environ.get("NCCL_IB_DISABLE"))
"""


def printed_by(program, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NCCL")} | variables
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_limit_on_open_files_is_raised_for_every_episode_in_flight_or_the_run_is_refused():
    opened, refusal = printed_by(MANY_SOCKETS).splitlines()
    assert opened == "1280" and "lower vllm.episodes_per_server" in refusal


@pytest.mark.parametrize(("driver", "expected"), [("535.104.05", "1 1"), ("550.54.15", "None None")])
@pytest.mark.slow
def test_peer_to_peer_is_turned_off_for_rtx_4090s_with_an_old_driver(driver, expected, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"""#!/bin/sh
case "$*" in
    *driver_version*) printf '{driver}\\n{driver}\\n' ;;
    *) printf '2, NVIDIA GeForce RTX 4090\\n2, NVIDIA GeForce RTX 4090\\n' ;;
esac
""")
    program.chmod(0o755)
    assert printed_by(NCCL_VARIABLES, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}").strip() == expected


def test_sft_each_rl_loss_and_the_local_engine_mix_no_devices_at_the_shape_of_qwen3_8b():
    program = Path(__file__).parent.with_name("on_meta_device.py")
    ended = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert "No devices were mixed." in ended.stdout, ended.stderr[-3000:]
