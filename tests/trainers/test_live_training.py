"""Live rounds, on a model that really buys."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from helpers import load, ppo_log, summary

from spa_rl.cli import main
from spa_rl.config.loading import load_recipe
from spa_rl.config.rl import GuardConfig
from spa_rl.credit.audit import calibration, placement
from spa_rl.data.episode import Episode, Turn, by_task, read_episodes
from spa_rl.envs.webshop.pages import Style
from spa_rl.envs.webshop.truth import true_progress
from spa_rl.eval.statistics import margin
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.training import task_pool
from spa_rl.study.results import episodes_to_reach
from spa_rl.trainers.rl.guards import Guards

MANUALS_REWARD = """rewards.grounding_weight=0.5 rewards.grounding_baseline=0 rewards.invalid_action_penalty=-0.2
rewards.match_outcome=false""".split()
LONG = "ppo.live_rounds=60 ppo.episodes_per_round=32 ppo.batch_size=16 ppo.kl_weight=0 guards.window=64".split()


def rounds(folder):
    return [line for line in ppo_log(folder) if "source" in line]


@pytest.mark.slow
def test_the_manuals_reward_sets_off_the_guard_and_the_run_stops_at_its_best(shopper, capsys, refused):
    folder = shopper.train(*MANUALS_REWARD, *LONG, "ppo.advantage=grpo", "guards.stop=true", "ppo.dev_every=2")
    metrics, printed = summary(folder, "ppo"), capsys.readouterr().err
    assert set(metrics["guards"]) & {"reward_gamed", "turn_limit"} and metrics["live_rounds"] < 60
    assert "rewards.grounding_baseline=1" in printed and "training ends at round" in printed
    assert metrics["dev_score"] == max(line.get("dev_score", 0) for line in ppo_log(folder))
    more = ["ppo", folder / "recipe.toml", "--out", folder, "ppo.live_rounds=99"]
    assert "more rounds would train nothing" in refused(*more)


def test_the_default_reward_never_pays_more_than_the_outcome(shopper):
    for line in rounds(shopper.folder):
        assert line["training_return"] <= line["outcome"] + 1e-6 and not line["guards"]


def test_dynamic_sampling_trains_on_mixed_groups_alone_and_keeps_to_the_budget(shopper):
    settings = "ppo.advantage=grpo ppo.group_size=2 rewards.credit=outcome rewards.grounding_weight=0".split()
    folder = shopper.train(*settings, "ppo.dynamic_sampling=true", "ppo.temperature=0.7", "ppo.dev_every=1")
    lines = rounds(folder)
    assert sum(line["sampled"] for line in lines) == 48 and lines[0]["sampled"] > lines[0]["trained_on"] == 16
    assert 0 < lines[0]["gradient_share"] < 1
    for group in by_task(one for one in read_episodes(folder / "ppo") if one.policy_version == 0).values():
        assert (group[0].turns[0].advantage is None) == (len({episode.outcome for episode in group}) == 1)


def test_with_one_sampling_a_round_dropped_groups_are_not_replaced(shopper):
    settings = "algorithm=dapo ppo.group_size=2 ppo.temperature=0.7 ppo.most_samplings=1 ppo.live_rounds=2".split()
    first, second = rounds(shopper.train(*settings))
    assert first["trained_on"] < first["sampled"] == second["sampled"] == 16


def test_the_task_pool_holds_the_tasks_that_are_sometimes_passed(shopper):
    pool = task_pool(Run(load_recipe(shopper.recipe, ["ppo.task_pool=pass_rate"]), shopper.folder)).tasks[0]
    groups = by_task(read_episodes(shopper.folder / "explore"))
    assert set(pool) == {task for task, group in groups.items() if len({one.outcome == 1 for one in group}) == 2}
    assert {episode.task for episode in read_episodes(shopper.train("ppo.task_pool=pass_rate") / "ppo")} <= set(pool)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.slow
def test_no_round_is_staler_than_the_limit(shopper, staleness):
    lines = rounds(shopper.train(f"ppo.staleness={staleness}", "ppo.live_rounds=4"))
    assert [line["round"] for line in lines] == [1, 2, 3, 4] and "dev_score" in lines[-1]
    assert min(staleness, 1) <= max(line["staleness"] for line in lines) <= staleness
    assert all((line["mismatch"] > 1e-5) == bool(line["staleness"]) for line in lines)
    assert all(0 <= line["rollouts_waited_seconds"] <= line["seconds"] + 0.01 for line in lines)


@pytest.mark.slow
def test_an_estimator_that_goes_on_learning_follows_the_policy_better(shopper):
    """Hotter sampling scores far less than what the estimator was fitted to. Both are judged on like episodes."""
    settings = "ppo.learning_rate=1e-9", "ppo.temperature=1.5", "ppo.live_rounds=5", "ppo.episodes_per_round=32"
    frozen, learning = (rounds(shopper.train(*settings, f"ppo.estimator_learning_rate={rate}")) for rate in (0, 1e-3))
    assert frozen[0]["estimator_r2"] == pytest.approx(learning[0]["estimator_r2"], abs=1e-3)
    frozen_error, learning_error = (sum(line["estimator_mae"] for line in run[1:]) for run in (frozen, learning))
    assert learning_error < 0.75 * frozen_error


def played(outcome, reward, n_turns=5, ending="finished"):
    turns = [Turn(observation="", reply="", reward=reward / n_turns)] * n_turns
    return [Episode(task=0, turns=turns, outcome=outcome, ending=ending)] * 4


@pytest.mark.parametrize(
    ("later", "metrics", "guard"),
    [
        (played(0.3, 2.0), {}, ["reward_gamed"]),
        (played(0.0, 0.0, 8, "max_turns"), {}, ["turn_limit"]),
        (played(0.5, 0.5, 3), {}, ["shortest"]),
        (played(0.9, 0.9, 3), {}, []),
        (played(0.7, 0.7), {"kl": 1.5}, ["kl"]),
        (played(0.7, 0.7), {"mismatch": 0.2}, ["mismatch"]),
        (played(0.7, 0.7), {"gradient_share": 0}, ["no_gradient"]),
    ],
)
def test_each_guard_goes_off_once_for_its_own_sign(later, metrics, guard):
    guards = Guards(GuardConfig(window=4))
    assert not guards.check({"gradient_share": 1}, played(0.7, 0.7))
    assert [name for _ in range(4) for name in guards.check({"gradient_share": 1} | metrics, later)] == guard


def test_quick_episodes_that_arrive_before_slow_ones_trip_no_guard():
    guards = Guards(GuardConfig(window=4))
    for version in range(3):
        quick, slow = (
            [episode.changed(policy_version=version) for episode in episodes]
            for episodes in (played(0.7, 0.7), played(0.0, 0.0, 8, "max_turns"))
        )
        assert not guards.check({"gradient_share": 1}, quick, complete_version=version - 1)
        assert not guards.check({"gradient_share": 1}, slow, complete_version=version)
    assert [window.at_turn_limit for window in guards.history.windows[:-1]] == [0.5] * 3


def test_single_rounds_with_a_high_estimate_of_kl_trip_no_guard():
    guards = Guards(GuardConfig())
    assert not any(guards.check({"gradient_share": 1, "kl": kl}, []) for kl in (0.1, 40, 0.1, 7, 2, 0.1, 300))


def test_the_truth_of_a_purchase_adds_up_to_its_reward(shopper):
    shop = Run(load_recipe(shopper.recipe), shopper.folder).source.shop
    bought = [episode for episode in read_episodes(shopper.folder / "explore") if episode.ending == "finished"]
    assert len(bought) > 20
    for episode in bought:
        truth = true_progress(shop, episode, Style())
        assert sum(truth) == pytest.approx(episode.outcome) and truth[0] == truth[-1] == 0
    assert load(shopper.folder / "audit" / "audit.json")["placement"]["outcome"]["top_turn_mattered"] == 0


def test_the_audits_figures_equal_worked_examples():
    truth = [[0, 0.5, 0], [0, 0.75, 0], [0, 0.25, 0]]
    assert list(placement(truth, truth).values()) == pytest.approx([1, 1, 1])
    assert placement([[1, 1, 1]] * 3, truth)["top_turn_mattered"] == pytest.approx(1 / 3)
    assert calibration([0.2, 0.9], [0.0, 1.0])[1] == pytest.approx(0.15)
    assert margin([1, 2, 3]) == pytest.approx(4.303 / 3**0.5, abs=1e-3)
    assert episodes_to_reach([(0, 0.5), (64, 0.91), (128, 0.8)], 0.9) == 64


@pytest.mark.slow
def test_a_study_tunes_on_dev_tests_its_seeds_and_resumes(shopper, tmp_path, capsys, refused):
    design = f"""recipe = {json.dumps(shopper.recipe)}
seeds = [0, 1]
variants.grpo.settings = {{ rewards.credit = "outcome", ppo.advantage = "grpo" }}
variants.grpo.candidates = [{{ ppo.learning_rate = 1e-9 }}, {{ ppo.learning_rate = 3e-3 }}]
variants.spa.settings = {{ explore.used_episodes = 16, ppo.live_rounds = 2 }}
"""
    (tmp_path / "study.toml").write_text(design)
    shutil.copytree(shopper.folder, tmp_path / "shared")
    command = ["study", str(tmp_path / "study.toml"), "--out", str(tmp_path)]
    main(command)
    variants = load(tmp_path / "study.json")["variants"]
    scores = variants["grpo"]["tuning_dev_scores"]
    assert variants["grpo"]["chosen"] == scores.index(max(scores))
    assert [run["episodes"] for variant in variants.values() for run in variant["runs"]] == [48] * 4
    assert not list(tmp_path.glob("variants/*/*-seed-100/eval"))
    assert "| spa | 48 |" in capsys.readouterr().out and (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")

    before = {path: path.read_bytes() for path in tmp_path.rglob("stage.json")}
    main(command)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("stage.json")}
    (tmp_path / "study.toml").write_text(design + "variants.odd.settings.sft.epochs = 2")
    assert "sft.epochs affects a stage that all variants share" in refused(*command)


@contextmanager
def study_under_way(shopper, tmp_path):
    design = f"recipe = {json.dumps(shopper.recipe)}\nvariants.endless.settings.algorithm = 'grpo'\n"
    (tmp_path / "study.toml").write_text(design + "variants.endless.settings.ppo.live_rounds = 100000")
    shutil.copytree(shopper.folder, tmp_path / "shared")
    command = [sys.executable, "-m", "spa_rl", "study", str(tmp_path / "study.toml"), "--out", str(tmp_path)]
    deadline = time.monotonic() + 600
    with subprocess.Popen([*command, "--jobs", "2"], start_new_session=True) as study:
        try:
            while sum(len(log.read_text().splitlines()) > 2 for log in tmp_path.glob("variants/*/*/*/log.jsonl")) < 2:
                assert study.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield study
        finally:
            with suppress(ProcessLookupError):
                os.killpg(study.pid, signal.SIGKILL)


@pytest.mark.parametrize("killed", ["the study", "a worker"])
@pytest.mark.slow
def test_a_killed_study_or_worker_leaves_no_process_behind(shopper, tmp_path, capfd, killed):
    with study_under_way(shopper, tmp_path) as study:
        workers = [one for one in psutil.Process(study.pid).children() if "spawn_main" in " ".join(one.cmdline())]
        (study if killed == "the study" else workers[0]).kill()
        assert study.wait(120) == (-signal.SIGKILL if killed == "the study" else 2)
        alive = psutil.wait_procs(workers, 5)[1]
        assert len(workers) == 2 and all(one.status() == psutil.STATUS_ZOMBIE for one in alive)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_stopped_study_saves_its_jobs_and_starts_no_other(shopper, tmp_path):
    with study_under_way(shopper, tmp_path) as study:
        study.terminate()
        assert study.wait(60) == 130
    started = list(tmp_path.glob("variants/endless/*"))
    assert len(started) == 2 and all(list(folder.glob("ppo.partial/*/step-*")) for folder in started)
