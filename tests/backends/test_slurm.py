"""`spa-rl submit` under a real Slurm with two nodes, in namespaces of its own."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import load, ppo_log
from launching import has_namespaces, run, started, wait_until

# A requeued job waits for `cred_expire` seconds, which are 120 by default.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(10.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MailProg=/bin/true
ReturnToService=2
NodeName=n1 NodeHostname=head NodeAddr=10.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname=head NodeAddr=10.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
# Slurm resolves no name unless there is an address besides loopback. This link leads nowhere.
START = """
hostname head && ip link set lo up && ip link add wire type veth peer name other
ip address add 10.0.0.1/24 dev wire && ip link set wire up && ip link set other up
munged --force --key-file=munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \
    --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D & slurmd -D -N n1 & slurmd -D -N n2 &
touch started
wait
"""


@pytest.fixture(scope="module")
def slurm(unavailable):
    """Yield a function that runs a command on the cluster's login node, and returns what it printed."""
    if not (has_namespaces() and shutil.which("slurmctld")):
        unavailable("This test needs root, and Debian's slurmctld, slurmd, slurm-client and munge.")
    with tempfile.TemporaryDirectory() as scratch:  # A socket's path must be short.
        home = Path(scratch)
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home))
        (home / "munge.key").write_bytes(os.urandom(64))
        (home / "munge.key").chmod(0o600)
        command = [*"unshare --net --uts --pid --fork --kill-child --mount-proc sh -c".split(), f"cd {home}\n{START}"]
        with started(command, home / "printed", SLURM_CONF=home / "slurm.conf") as namespace:
            wait_until((home / "started").exists, home / "printed", 30)
            inside = ["nsenter", "--all", f"--target={psutil.Process(namespace.pid).children()[0].pid}"]

            def login(*words, status=0):
                return run([*inside, *map(str, words)], status=status, SLURM_CONF=home / "slurm.conf")

            wait_until(lambda: login("sinfo", "-h", "-o", "%t %D").strip() == "idle 2", home / "printed", 60)
            yield login


@pytest.mark.parametrize("stop", ["time limit", pytest.param("pre-emption", marks=pytest.mark.slow)])
def test_smoke_survives_a_requeue_in_the_middle_of_rl(slurm, tmp_path, stop):
    out = tmp_path / "my run"
    settings = "hardware.nodes=2", "hardware.rollout_nodes=1", "ppo.live_rounds=8", "ppo.dev_every=100"
    printed = slurm(sys.executable, "-m", "spa_rl", "submit", "smoke", *settings, "--out", out)
    job = printed.partition("Submitted job ")[2].partition(".")[0]
    log = out / f"slurm-{job}.log"
    rounds = out / "ppo.partial" / "log.jsonl"
    wait_until(lambda: rounds.exists() and '"live"' in rounds.read_text(), log)
    if stop == "time limit":
        slurm("scancel", "--batch", "--signal=USR1", job)  # The warning that the script asks Slurm for.
    else:
        slurm("scontrol", "requeue", job)
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T").strip() == "PENDING", log, 120)
    assert "Saved at step" in log.read_text() and not (out / "ppo").exists(), log.read_text()
    wait_until(lambda: not slurm("squeue", "-h").strip(), log)

    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), log.read_text()
    assert "Continuing from step" in log.read_text() and (out / "report.html").is_file()
    assert [line["live_episodes"] for line in ppo_log(out) if line.get("source") == "live"] == list(range(8, 65, 8))
    assert load(out / "eval" / "metrics.json")["n_tasks"] == 8
    assert log.read_text().count("2 sampler(s) are ready, on nodes [0, 1]") == 3


def test_an_option_that_slurm_refuses_is_one_message(slurm, tmp_path):
    command = sys.executable, "-m", "spa_rl", "submit", "smoke", "slurm.options=--partition=none", "--out", tmp_path
    printed = slurm(*command, status=2)
    assert "Slurm refused" in printed and "invalid partition" in printed and "Traceback" not in printed
