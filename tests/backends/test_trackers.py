"""Each tracker for real, in its offline mode, and with no network where the machine allows that."""

import struct
import sys
import time

import pytest
from launching import isolated, run

from spa_rl.config.recipe import Recipe
from spa_rl.pipeline import trackers

PROGRAM = """
import sys
from pathlib import Path
from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.trackers import tracking
from spa_rl.runtime.log import log_metrics

with tracking(Recipe(trackers=sys.argv[2:]), Path(sys.argv[1], "trackers"), "ppo", Path(sys.argv[1])):
    for number in range(3):
        log_metrics(Path(sys.argv[1]), round=number, dev_score=0.25 * number + 0.125, source="live")
"""
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}


def test_each_tracker_gets_the_figures(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    command = isolated(sys.executable, "-c", PROGRAM, tmp_path, "tensorboard", "wandb", "swanlab")
    (tmp_path / ".tracker-id").write_text("before0the0stop")
    assert "Warning" not in run(command, HOME=tmp_path, **OFFLINE)
    events = EventAccumulator(str(next(tmp_path.glob("trackers/tensorboard/*-ppo")))).Reload().Tensors("dev_score")
    assert [(event.step, make_ndarray(event.tensor_proto)) for event in events] == [(0, 0.125), (1, 0.375), (2, 0.625)]
    for pattern in ("wandb/wandb/offline-run-*-before0the0stop/*.wandb", "swanlab/run-*-before0the0stop/*.swanlab"):
        stored = next((tmp_path / "trackers").glob(pattern)).read_bytes()
        assert stored.count(b"dev_score") >= 3 and (b"0.625" in stored or struct.pack("<d", 0.625) in stored)


def test_a_tracker_that_fails_is_a_warning(tmp_path):
    command = isolated(sys.executable, "-c", PROGRAM, tmp_path, "wandb")
    assert "The tracker wandb failed" in run(command, HOME=tmp_path, **OFFLINE | {"WANDB_MODE": "no such mode"})
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 3


def test_a_failure_is_told_while_the_trainer_works_and_a_resumed_trainer_keeps_its_id(tmp_path, monkeypatch, capsys):
    (tmp_path / "wandb.py").write_text("def init(id, **options): raise SystemExit(id)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    ids = []
    for out in (tmp_path / "stopped", tmp_path / "stopped", tmp_path / "fresh"):
        out.mkdir(exist_ok=True)
        with trackers.tracking(Recipe(trackers=["wandb"]), tmp_path / "trackers", "sft", out):
            deadline = time.monotonic() + 60
            while "The tracker wandb failed" not in capsys.readouterr().err:
                assert time.monotonic() < deadline
                time.sleep(0.05)
        ids.append((tmp_path / "trackers/wandb/sft.txt").read_text())
    trackers.finish()
    assert ids[0] == ids[1] != ids[2] and not capsys.readouterr().err


@pytest.mark.parametrize("problem", ["is not installed", "did not finish"])
def test_a_tracker_that_is_missing_or_hangs_does_not_hold_the_run(problem, tmp_path, monkeypatch, capsys):
    if problem == "is not installed":
        monkeypatch.setitem(sys.modules, "wandb", None)
    (tmp_path / "wandb.py").write_text("import time; time.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 1)
    with trackers.tracking(Recipe(trackers=["wandb"]), tmp_path / "trackers", "sft", tmp_path):
        pass
    trackers.finish()
    assert problem in capsys.readouterr().err
