"""The place of this process among the ranks, as DeepSpeed's launcher, torchrun or our own launcher describes it."""

import os
import sys

# Some clusters set RANK and WORLD_SIZE for whole machines. Only a launcher sets LOCAL_RANK.
LAUNCHED = "LOCAL_RANK" in os.environ
_environment = dict(os.environ) if LAUNCHED else {}

RANK = int(_environment.get("RANK", 0))
SIZE = int(_environment.get("WORLD_SIZE", 1))
LOCAL_RANK = int(_environment.get("LOCAL_RANK", 0))
LOCAL_SIZE = int(_environment.get("LOCAL_WORLD_SIZE") or _environment.get("LOCAL_SIZE", "1"))
IS_MAIN = RANK == 0

# Our own launcher's ranks meet in the file that this variable names.
RENDEZVOUS_VARIABLE = "SPA_RL_RENDEZVOUS"
# The ranks of several nodes meet in the cluster's store, under the name in this variable.
MEETING_VARIABLE = "SPA_RL_MEETING"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "CROSS_", "MASTER_", "TORCHELASTIC_")


def environment_without_rank() -> dict[str, str]:
    """Return the environment for a child process, which must not try to join its parent's ranks."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_RANK_VARIABLES)}


def forget_launcher() -> None:
    """Make this process no rank. srun or torchrun has started it as a whole node, and it will start ranks itself."""
    global LAUNCHED, RANK, SIZE, IS_MAIN
    LAUNCHED, RANK, SIZE, IS_MAIN = False, 0, 1, True
    # accelerate would take MPI's variables for those of a launcher.
    for name in [name for name in os.environ if name.startswith((*_RANK_VARIABLES, "PMI_", "OMPI_COMM_WORLD_"))]:
        del os.environ[name]


def visible_gpus(count: int) -> list[str]:
    """The ids that `CUDA_VISIBLE_DEVICES` lists or, if it is not set, the first `count`."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else [str(index) for index in range(count)]
