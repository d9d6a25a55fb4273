"""Starting ranks on this machine. They meet in a file and talk over loopback, so no port faces the network."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from spa_rl.runtime import world
from spa_rl.runtime.cores import own_cores
from spa_rl.runtime.processes import Child

_SECONDS_TO_SAVE = 900


def run_ranks(command: Sequence[str], n_ranks: int) -> list[int | None]:
    """Wait until all ranks have ended or one has failed. Returns their statuses, with None for those we stopped."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        children = []
        for rank in range(n_ranks):
            children.append(Child(command, rank_environment(rank, n_ranks, Path(scratch))))
            stack.callback(children[-1].stop)
        try:
            while None in (statuses := [child.exit_status for child in children]) and not any(statuses):
                time.sleep(0.1)
        except KeyboardInterrupt:
            for child in children:
                child.ask_to_stop()
            for child in children:
                child.stop(_SECONDS_TO_SAVE)
            raise
    if 128 + signal.SIGINT in statuses:
        raise KeyboardInterrupt  # The ranks had the signal before us.
    return statuses


def rank_environment(rank: int, n_ranks: int, folder: Path) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": max(own_cores() // n_ranks, 1), "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": n_ranks, "LOCAL_WORLD_SIZE": n_ranks}
    rendezvous = {world.RENDEZVOUS_VARIABLE: (folder / "rendezvous").as_uri()}
    # A rented machine often names its public interface in the environment, so ours come after it.
    variables = {**defaults, **os.environ, **world.LOOPBACK_ONLY, **place, **rendezvous}
    return {name: str(value) for name, value in variables.items()}


def run_script(arguments: Sequence[str], n_ranks: int) -> None:
    """Run a Python script on each rank, and exit with the status of the first that failed."""
    statuses = run_ranks([sys.executable, *arguments], n_ranks)
    failed = next((status for status in statuses if status), 0)
    sys.exit(128 - failed if failed < 0 else failed)
