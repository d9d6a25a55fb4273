"""Runs that are stopped at chosen points. Each is a fork of one process that has done the slow imports."""

import json
import multiprocessing
import os
import signal
import sys

import torch
from helpers import load
from safetensors.torch import load_file

CHECKPOINTS = [f"{stage}.checkpoint_minutes=1e-9" for stage in ("pretrain", "sft", "prm", "ppo")]
_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate")
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["spa_rl.pipeline.runner", "spa_rl.cli", "killing"])


def _run(arguments, folder, stage, count, signal_number, report):
    """The signal comes just before the `count`th change to a file of that stage."""
    from spa_rl.cli import main

    seen = {}

    def watch(event, details):
        if event not in _FILE_EVENTS or (event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if (path := str(details[0])).startswith(f"{folder}/"):
            name = path.removeprefix(f"{folder}/").partition("/")[0].partition(".")[0]
            seen[name] = seen.get(name, 0) + 1
            if (name, seen[name]) == (stage, count):
                os.kill(os.getpid(), signal_number)

    torch.set_num_threads(1)
    sys.addaudithook(watch)
    main([*arguments, "--out", str(folder)])
    report.send(seen)


def run_until(arguments, folder, stage=None, count=0, signal_number=signal.SIGKILL):
    """The exit status and, if it ran to its end, how many changes each stage made to its files."""
    ours, theirs = _forks.Pipe()
    process = _forks.Process(target=_run, args=(arguments, folder.resolve(), stage, count, signal_number, theirs))
    process.start()
    process.join()
    return process.exitcode, ours.recv() if ours.poll() else None


def assert_same_run(folder, unbroken, tolerance=0.0):
    """A tolerance is a share of each tensor's length."""
    names = [{str(path.relative_to(run)) for path in run.rglob("*")} for run in (folder, unbroken)]
    assert names[0] == names[1]
    for name in sorted(names[0]):
        if name.endswith(".safetensors"):
            ours, theirs = load_file(folder / name), load_file(unbroken / name)
            assert all((ours[key] - theirs[key]).norm() <= tolerance * theirs[key].norm() for key in theirs), name
        elif name.endswith("metrics.json"):
            ours, theirs = (load(run / name) | {"avg_task_duration_sec": 0, "timing": 0} for run in (folder, unbroken))
            assert ours == theirs, name
        elif name.endswith(".jsonl"):
            ours, theirs = (
                [_untimed(line) for line in (run / name).read_text().splitlines()] for run in (folder, unbroken)
            )
            assert ours == theirs if name.endswith("log.jsonl") and not tolerance else len(ours) == len(theirs), name


def _untimed(line):
    return {key: value for key, value in json.loads(line).items() if "second" not in key and key != "gpu_utilization"}
