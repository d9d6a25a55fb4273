"""Work shared among ranks. With one process, each function does the plain thing.

Every rank holds the same episodes and draws the same batches, so the number of ranks changes no update.
"""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from spa_rl.runtime import nodes, world
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.gpu_specs import driver_fault, find_gpus

MicroBatch = TypeVar("MicroBatch")
Result = TypeVar("Result")

DEVICE = torch.device("cuda", world.LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")
if DEVICE.type == "cpu":
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
else:
    from accelerate.utils import check_cuda_p2p_ib_support

    # With several RTX 40 cards and an old driver, NCCL hangs without these, and accelerate refuses to start.
    if not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")

# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}


def why_cuda_fails() -> str | None:
    """Say why CUDA fails on a machine that has an NVIDIA driver and has not been told to hide its GPUs."""
    if torch.cuda.is_available():
        return None
    if fault := driver_fault():
        return f"nvidia-smi fails ({fault}). Attach the GPUs, or restart the container."
    if not (gpus := find_gpus()):
        return None
    found = f"driver {gpus[0].driver}, torch {torch.__version__}"
    if not torch.version.cuda:
        return f"This torch has no CUDA ({found}). Make the environment with scripts/02_create_environments.sh."
    needed = _DRIVERS.get(int(torch.version.cuda.split(".")[0]), "a newer one")
    return (
        f"torch cannot use the GPUs ({found}). CUDA {torch.version.cuda} needs driver {needed}. "
        "scripts/02_create_environments.sh installs a torch that suits the driver."
    )


@cache
def warn_if_cuda_failed() -> None:
    if reason := why_cuda_fails():
        warn(f'This run uses the CPU. {reason} If you want the CPU, set CUDA_VISIBLE_DEVICES="" to hide this warning.')


def join(even_alone: bool = False) -> None:
    """Meet the other ranks, once. DeepSpeed needs a group `even_alone`, with no launcher."""
    if dist.is_initialized() or not (world.LAUNCHED or even_alone):
        return
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if world.SIZE == world.LOCAL_SIZE:
        os.environ.update(world.LOOPBACK_ONLY)
    if not world.LAUNCHED:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    meeting = _meeting_place()
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    # NCCL's own 10 minutes are too few for the others to wait while a slow disk takes an 8B checkpoint.
    dist.init_process_group(backend, rank=world.RANK, world_size=world.SIZE, timeout=timedelta(minutes=30), **meeting)
    _patient_group()


def _meeting_place() -> dict[str, Any]:
    if not world.LAUNCHED:
        return {"store": dist.HashStore()}
    if nodes.current and (meeting := os.environ.get(world.MEETING_VARIABLE)):
        return {"store": dist.PrefixStore(meeting, nodes.current.connect())}
    if file := os.environ.get(world.RENDEZVOUS_VARIABLE):
        return {"init_method": file}
    if os.environ.get("MASTER_ADDR") != "127.0.0.1" or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return {"init_method": "env://"}
    # Under DeepSpeed's launcher, rank 0 opens the port. torch alone would open it on every interface.
    address = "127.0.0.1", int(os.environ["MASTER_PORT"])
    listening = socket.create_server(address).detach() if world.IS_MAIN else None
    return {"store": dist.TCPStore(*address, world.SIZE, world.IS_MAIN, master_listen_fd=listening)}


def leave() -> None:
    """Leave the process group after the last shared work. A rank that simply exits can make the others abort."""
    if dist.is_initialized():
        gather(None)
        dist.destroy_process_group()
        _patient_group.cache_clear()


@cache
def _patient_group() -> Any:
    """Return the group for Python objects. A rank may wait on it for hours, while rank 0 imports a shop or samples."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def is_loss_of_a_rank(error: BaseException) -> bool:
    """gloo has no class of its own for this."""
    return isinstance(error, dist.DistError) or any(f"Connection {how}" in str(error) for how in ("closed", "reset"))


def gather(value: Result) -> list[Result]:
    """Every rank's value, on every rank."""
    if world.SIZE == 1:
        return [value]
    values = [value] * world.SIZE
    dist.all_gather_object(values, value, group=_patient_group())
    return values


def run_on_rank_zero(work: Callable[[], Result]) -> Result:
    """Rank 0 does the work. Every rank gets its result, or its `UserError`."""
    if world.SIZE == 1:
        return work()
    box: list[Any] = [None]
    if world.IS_MAIN:
        try:
            box[0] = work()
        except UserError as error:
            box[0] = error
    dist.broadcast_object_list(box, src=0, group=_patient_group())
    if isinstance(box[0], UserError):
        raise box[0]
    return box[0]


def shard(micro_batches: Sequence[MicroBatch]) -> list[tuple[MicroBatch, bool]]:
    """Return this rank's micro-batches, each with whether it counts.

    Sharded ranks hang unless all make as many passes, so one that is short repeats one that does not count.
    """
    filled = [(micro_batch, True) for micro_batch in micro_batches] + [
        (micro_batches[0], False) for _ in range(-len(micro_batches) % world.SIZE)
    ]
    return filled[world.RANK :: world.SIZE]


def map_gather(
    work: Callable[[MicroBatch], Result], micro_batches: Sequence[MicroBatch], label: str | None = None
) -> list[Result]:
    """`work` of each micro-batch, in order, on every rank."""
    by_rank = gather([work(micro_batch) for micro_batch, _ in track(shard(micro_batches), label)])
    return [result for results in zip(*by_rank, strict=True) for result in results][: len(micro_batches)]
