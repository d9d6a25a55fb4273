import json

import pytest

from spa_rl.cli import main
from spa_rl.envs.grounding import ground, unparseable
from spa_rl.episode import Episode, Turn, write_episodes
from spa_rl.eval.compare import paired_difference
from spa_rl.eval.metrics import compute_metrics
from spa_rl.files import write_json

SEARCH, CLICK, MISS = (
    ground("search", "a", True, True),
    ground("click", "a", True, True),
    ground("click", "a", False, False),
)


def episode(checks, ending, outcome, seconds):
    turns = [Turn(observation="", reply="", grounding=check) for check in checks]
    return Episode(task=0, turns=turns, ending=ending, outcome=outcome, seconds=seconds)


def evaluation(folder, outcomes, shop="one"):
    folder.mkdir()
    episodes = [Episode(task=task, outcome=outcome) for task, outcome in outcomes.items()]
    write_episodes(folder, episodes)
    write_json(folder / "metrics.json", compute_metrics(episodes) | {"shop": shop})
    return str(folder)


def test_each_metric_equals_a_worked_example():
    episodes = [
        episode([SEARCH, CLICK, CLICK], "finished", 1.0, 1),
        episode([SEARCH, unparseable(None), CLICK, CLICK], "finished", 0.5, 2),
        episode([SEARCH, MISS, MISS, CLICK], "max_turns", 0.0, 3),
        episode([SEARCH], "context_full", 0.0, 6),
        episode([MISS], "harness_error", None, 100),
    ]
    assert compute_metrics(episodes) == pytest.approx(
        {
            "n_tasks": 4,
            "n_harness_errors": 1,
            "avg_reward": 1.5 / 4,
            "task_completion_rate": 1 / 4,
            "purchase_rate": 2 / 4,
            "avg_steps": 3,
            "avg_task_duration_sec": 3,
            "action_anchoring_accuracy": 9 / 12,
            "invalid_action_rate": 3 / 12,
            "user_intervention_rate": 3 / 4,
            "max_steps_rate": 1 / 4,
            "context_full_rate": 1 / 4,
            "element_existence_accuracy": 9 / 11,
            "click_element_accuracy": 5 / 7,
        }
    )


def test_the_interval_is_paired_and_has_the_textbook_width():
    before = [0.0, 0.6] * 100
    after = [score + change for score, change in zip(before, [0.0, 0.0, 0.2, 0.2] * 50, strict=True)]
    result = paired_difference(before, after)
    margin = 1.96 * 0.1 / 200**0.5
    assert (result["delta"], result["uplift"]) == (pytest.approx(0.1), True)
    assert (result["ci_low"], result["ci_high"]) == pytest.approx((0.1 - margin, 0.1 + margin), abs=0.0015)


@pytest.mark.parametrize("after", [[0.53] * 100, [1.0, 0.1] * 10, [1.0]], ids=["small", "noisy", "one task"])
def test_a_gain_that_is_small_or_within_the_noise_is_not_claimed(after):
    result = paired_difference([0.5] * len(after), after)
    assert result["delta"] > 0 and not result["uplift"]


def test_compare_pairs_by_task_and_counts_harness_errors(tmp_path, capsys):
    a = evaluation(tmp_path / "a", {0: 0.0, 1: 0.5, 2: 1.0})
    b = evaluation(tmp_path / "b", {2: None, 1: 0.75, 0: 0.25})
    main(["compare", a, b, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("n_tasks", "n_unpaired", "delta", "ci_low", "ci_high")] == [2, 1, 0.25, 0.25, 0.25]


def test_compare_refuses_other_tasks_other_shops_and_missing_folders(tmp_path, refused):
    a = evaluation(tmp_path / "a", {0: 0.0, 1: 0.5})
    assert "2 tasks are in only one" in refused("compare", a, evaluation(tmp_path / "b", {0: 1.0, 2: 1.0}))
    assert "shop is one and two" in refused("compare", a, evaluation(tmp_path / "c", {0: 1.0, 1: 1.0}, shop="two"))
    assert "absent/metrics.json" in refused("compare", a, tmp_path / "absent")
