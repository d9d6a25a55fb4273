"""TensorBoard, Weights & Biases and SwanLab. Each follows a trainer's `log.jsonl` from a process of its own.

The trainer never calls one, so none can slow it or stop it.
"""

import atexit
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.runtime import world
from spa_rl.runtime.console import warn
from spa_rl.runtime.files import read_text, write_text
from spa_rl.runtime.log import LOG_FILE

_PROJECT = "spa-rl"
_SECONDS_TO_FINISH = 30
# In the stage's folder, so it lasts exactly as long as the work that a resumed trainer takes up.
_ID_FILE = ".tracker-id"

# What sends a step's metrics, and what ends the tracker's run.
Tracker = tuple[Callable[[dict[str, float], int], object], Callable[[], object]]

_started: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []


@contextmanager
def tracking(recipe: Recipe, root: Path, stage: str, out: Path) -> Iterator[None]:
    followers = []
    for name in recipe.trackers if world.IS_MAIN else ():
        if find_spec(name) is None:
            warn(f"The tracker {name} is not installed (`pip install {name}`). The run goes on without it.")
            continue
        home = (root / name).resolve()
        home.mkdir(parents=True, exist_ok=True)
        messages = home / f"{stage}.txt"
        label = f"{root.resolve().parent.name}-{stage}"
        if not (out / _ID_FILE).is_file():
            write_text(out / _ID_FILE, uuid.uuid4().hex)
        # Opened here, because the folder may have its final name before the follower has started.
        with (out / LOG_FILE).open("a+b") as log, messages.open("wb") as printed:
            command = [
                sys.executable,
                "-P",
                "-m",
                __name__,
                name,
                label,
                read_text(out / _ID_FILE),
                str(home),
                str(log.fileno()),
                recipe.model_dump_json(),
            ]
            follower = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=printed,
                stderr=printed,
                pass_fds=[log.fileno()],
                env=world.environment_without_rank(),
                start_new_session=True,
            )
        followers.append(follower)
        watcher = threading.Thread(target=_warn_if_it_fails, args=(follower, name, messages), daemon=True)
        watcher.start()
        _started.append((follower, watcher))
    try:
        yield
    finally:
        for follower in followers:
            assert follower.stdin
            follower.stdin.close()


@atexit.register
def finish() -> None:
    """When the results are written and shown, the trackers get a little time to catch up."""
    deadline = time.monotonic() + _SECONDS_TO_FINISH
    while _started:
        follower, watcher = _started.pop()
        watcher.join(max(deadline - time.monotonic(), 0))
        if follower.returncode != 0:
            with suppress(ProcessLookupError):
                os.killpg(follower.pid, signal.SIGKILL)
            watcher.join()


def _warn_if_it_fails(follower: subprocess.Popen[bytes], name: str, messages: Path) -> None:
    """Warn as soon as the tracker fails, while the user can still correct it."""
    if follower.wait():
        warn(f"The tracker {name} failed or did not finish: see {messages}. Every figure is in log.jsonl.")


def _tensorboard(label: str, run_id: str, home: str, settings: dict[str, Any]) -> Tracker:
    from tensorboard.summary import Writer

    writer = Writer(str(Path(home, label)))

    def send(metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return send, writer.close


def _wandb(label: str, run_id: str, home: str, settings: dict[str, Any]) -> Tracker:
    import wandb

    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    run = wandb.init(project=project, name=label, id=run_id, resume="allow", dir=home, config=settings)
    return lambda metrics, step: run.log(metrics, step=step), run.finish


def _swanlab(label: str, run_id: str, home: str, settings: dict[str, Any]) -> Tracker:
    import swanlab

    project = os.environ.get("SWANLAB_PROJECT", _PROJECT)
    swanlab.init(project=project, name=label, id=run_id, resume="allow", log_dir=home, config=settings)
    return lambda metrics, step: swanlab.log(metrics, step=step), swanlab.finish


def _follow(name: str, label: str, run_id: str, home: str, log: str, settings: str) -> None:
    """Send the log to a tracker until this process's input closes, which also happens if the run is killed."""
    opener = {"tensorboard": _tensorboard, "wandb": _wandb, "swanlab": _swanlab}[name]
    (send, end) = opener(label, run_id, home, json.loads(settings))
    position = 0
    last_step = -1
    running = True
    while running:
        running = not select.select([sys.stdin], [], [], 1)[0]
        # A resumed trainer cuts its log back, so it is read from the start whenever it has changed.
        if (size := os.fstat(int(log)).st_size) != position:
            position = size
            for line in os.pread(int(log), size, 0).split(b"\n")[:-1]:
                metrics = json.loads(line)
                if (step := metrics.pop("step", None) or metrics.pop("round")) > last_step:
                    send({key: float(value) for key, value in metrics.items() if type(value) in (int, float)}, step)
                    last_step = step
    end()


if __name__ == "__main__":
    _follow(*sys.argv[1:])
