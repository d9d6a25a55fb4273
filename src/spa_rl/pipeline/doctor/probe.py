"""A rank's program for `doctor --measure`: an all-reduce, and the rates at which bytes move. It loads torch alone."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from spa_rl.runtime import ranks, world
from spa_rl.runtime.errors import UserError, run_command
from spa_rl.runtime.files import write_json
from spa_rl.runtime.ranks import DEVICE

RESULT_FILE = "result.json"
# In fp32, and too many for any cache.
_NUMBERS = 1 << (26 if DEVICE.type == "cuda" else 23)
_REPEATS = 3


def seconds_of(work: Callable[[], object]) -> float:
    """Time work that all ranks do at once, as in a run, and return the slowest rank's seconds."""
    backend = torch.get_device_module(DEVICE)
    backend.synchronize()
    ranks.gather(None)
    started = time.perf_counter()
    work()
    backend.synchronize()
    return max(ranks.gather(time.perf_counter() - started))


def probe() -> dict[str, float]:
    numbers = torch.full((_NUMBERS,), world.RANK + 1.0, device=DEVICE)
    dist.all_reduce(numbers)
    if not (numbers == world.SIZE * (world.SIZE + 1) / 2).all():
        raise UserError("An all-reduce gave a wrong sum. Set NCCL_P2P_DISABLE=1, for the run too.")

    def rate(work: Callable[[], object]) -> float:
        return numbers.nbytes / min(seconds_of(work) for _ in range(_REPEATS))

    in_ram = torch.zeros(_NUMBERS, pin_memory=DEVICE.type == "cuda")
    rates = {"bandwidth": rate(numbers.sum), "host": rate(lambda: numbers.copy_(in_ram))}
    if world.SIZE > 1:
        # In a ring, each rank sends this many times the tensor.
        rates["link"] = rate(lambda: dist.all_reduce(numbers)) * 2 * (1 - 1 / world.SIZE)
    return rates


def be_a_rank(work: Callable[[], object]) -> None:
    """Do one rank's part of the measurement. The folder for the result is the program's argument."""
    ranks.join()
    result = work()
    if world.IS_MAIN:
        write_json(Path(sys.argv[1], RESULT_FILE), result)
    ranks.leave()


if __name__ == "__main__":
    run_command(lambda: be_a_rank(probe))
