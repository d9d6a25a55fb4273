"""Completion time follows the agent and its environment, and not the batch or the caches.

The clock here moves only when work is done, so that no test depends on the machine's speed.
`benchmarks/completion_time.py` asks the same of a real clock.
"""

import shutil
import time
from types import SimpleNamespace

import pytest
from helpers import load

from spa_rl.cli import main
from spa_rl.config.rollout import EvalConfig, RolloutConfig
from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.custom import CustomTasks
from spa_rl.eval.compare import Evaluation
from spa_rl.rollout import attempt, timing, worker
from spa_rl.rollout.engine import Completion
from spa_rl.runtime.files import write_json

WALK = """
class Walk:
    n_tasks = 64

    def __init__(self, task):
        self.task = task

    def reset(self):
        return f"Walk {self.task}."

    def step(self, reply):
        return "Go on.", 0, False
"""


class PacedEngine:
    """A batch takes longer the more it holds, as on a busy device."""

    def __init__(self, clock, reply, seconds_a_token, capacity):
        self.clock, self.reply, self.seconds_a_token, self.capacity = clock, reply, seconds_a_token, capacity
        self.keys = []

    def submit(self, request):
        self.keys.append(request.key)

    def collect(self):
        keys, self.keys = self.keys, []
        self.clock.now += len(keys) * len(self.reply) * self.seconds_a_token
        return {key: Completion(self.reply, []) for key in keys}

    def release(self, key):
        pass


@pytest.fixture
def measured(renderer, tmp_path, monkeypatch):
    (tmp_path / "walk.py").write_text(WALK)
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (attempt, timing):
        monkeypatch.setattr(module, "time", clock)

    def measure(turns=2, tokens=5, seconds_a_token=0.01, step_seconds=0.1, batch=4, cold=0.0, finishing=64):
        tasks = CustomTasks(TaskConfig(environment=f"{tmp_path / 'walk.py'}:Walk"))
        opened, warm = tasks.open, set()

        def open_paced(task):
            env, taken = opened(task), []

            def step(reply):
                clock.now += step_seconds + (0 if task in warm else cold)
                warm.add(task)
                taken.append(reply)
                return "Go on.", 0, task < finishing and len(taken) == turns

            env.own.step = step
            return env

        tasks.open = open_paced
        engine = PacedEngine(clock, [7] * (tokens - 1) + [renderer.end_id], seconds_a_token, batch)
        player = worker.RolloutWorker(engine, renderer, tasks, RolloutConfig(max_turns=8), 4096)
        episodes = worker.in_task_order(player.rollout(worker.new_episodes(range(64), 0), 0))
        warm.clear()  # As in a resumed evaluation.
        return timing.measure_completion_time(player, episodes, EvalConfig(), 0)["avg_task_duration_sec"]

    return measure


@pytest.mark.parametrize("setting", [{}, {"batch": 64}, {"cold": 2.0}, {"finishing": 10}])
def test_the_batch_the_caches_and_unfinished_episodes_do_not_change_it(measured, setting):
    assert measured(**setting) == pytest.approx(2 * (5 * 0.01 + 0.1))


@pytest.mark.parametrize(
    ("setting", "seconds"),
    [({"turns": 4}, 0.6), ({"tokens": 10}, 0.4), ({"seconds_a_token": 0.03}, 0.5), ({"step_seconds": 0.3}, 0.7)],
)
def test_more_turns_longer_replies_a_slower_model_and_a_slower_environment_lengthen_it(measured, setting, seconds):
    assert measured(**setting) == pytest.approx(seconds)


def test_it_is_unknown_if_no_episode_finished(measured):
    assert measured(finishing=0) is None


@pytest.mark.slow
def test_a_model_against_itself_has_no_change_in_the_four_figures(shopper, tmp_path, capsys):
    started = time.monotonic()
    for size in (4, 64):
        recipe = [str(shopper.folder / "recipe.toml"), f"rollout.batch_size={size}"]
        main(["evaluate", str(shopper.folder), *recipe, "--out", str(tmp_path / str(size))])
    assert 0 < load(tmp_path / "4" / "metrics.json")["avg_task_duration_sec"] < time.monotonic() - started
    capsys.readouterr()
    main(["compare", str(tmp_path / "4"), str(tmp_path / "64")])
    printed = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in printed.splitlines() if line.startswith("│")]
    assert [[row[0], *row[3:]] for row in rows[:4]] == [
        ["Task completion %", "+0.0", "+0.0 to +0.0"],
        ["Action grounding %", "+0.0", "+0.0 to +0.0"],
        ["Mean completion time (s)", "-", ""],
        ["User intervention %", "+0.0", "+0.0 to +0.0"],
    ]
    assert rows[4][0] == "Generated tokens" and "┃ Baseline ┃ Final ┃" in printed and "is a proxy" in printed


def test_an_older_wall_time_is_kept_under_another_name(shopper, tmp_path):
    old = shutil.copytree(shopper.folder / "eval", tmp_path / "old")
    metrics = load(old / "metrics.json") | {"avg_task_duration_sec": 1.64}
    del metrics["timing"]
    write_json(old / "metrics.json", metrics)
    read = Evaluation.read(old).metrics
    assert (read["avg_task_duration_sec"], read["avg_wall_time_sec"]) == (None, 1.64)
