import json

import numpy as np
import pytest
from scipy import stats

import spa_rl
from spa_rl.cli import main
from spa_rl.data.episode import Episode, Turn, write_episodes
from spa_rl.envs.grounding import ground, unparseable
from spa_rl.eval import statistics
from spa_rl.eval.compare import compare
from spa_rl.eval.metrics import compute_metrics
from spa_rl.eval.statistics import paired_difference, sign_test
from spa_rl.runtime.files import write_json

SEARCH, CLICK, MISS = (
    ground("search", "a", True, True),
    ground("click", "a", True, True),
    ground("click", "a", False, False),
)


def episode(checks, ending, outcome, seconds):
    turns = [Turn(observation="", reply="", grounding=check) for check in checks]
    return Episode(task=seconds, turns=turns, ending=ending, outcome=outcome, seconds=seconds)


def evaluation(folder, outcomes, shop="one"):
    folder.mkdir()
    episodes = [
        Episode(task=task, rollout=rollout, outcome=outcome)
        for task, own in outcomes.items()
        for rollout, outcome in enumerate(own if isinstance(own, list) else [own])
    ]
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
    metrics = compute_metrics(episodes, in_shop=True)
    assert metrics.pop("pass_at") == {"1": 1 / 4}
    assert metrics == pytest.approx(
        {
            "n_episodes": 4,
            "cut_off_rate": 0,
            "n_tasks": 4,
            "n_harness_errors": 1,
            "avg_reward": 1.5 / 4,
            "task_completion_rate": 1 / 4,
            "purchase_rate": 2 / 4,
            "finish_rate": 2 / 4,
            "avg_steps": 3,
            "avg_generated_tokens": None,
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


@pytest.mark.parametrize("kind", ["scores", "successes"])
@pytest.mark.slow
def test_the_interval_covers_the_truth_and_equal_policies_are_seldom_called_a_gain(kind, monkeypatch):
    """200 tasks of unequal difficulty, each time drawn afresh. Fewer resamples only blur the ends."""
    monkeypatch.setattr(statistics, "_RESAMPLES", 1000)
    rng, n_trials, covered, false_gains = np.random.default_rng(0), 2000, 0, 0
    parts = 4 if kind == "scores" else 1
    for _ in range(n_trials):
        ease = rng.uniform(0.1, 0.8, 200)
        before, equal, better = (rng.binomial(parts, ease + gain) / parts for gain in (0, 0, 0.1))
        result = paired_difference(before, better)
        covered += result["ci_low"] <= 0.1 <= result["ci_high"]
        false_gains += paired_difference(before, equal)["uplift"]
    print(f"{kind}: covered {covered / n_trials:.1%}, false gains {false_gains / n_trials:.1%}")
    assert 0.93 <= covered / n_trials <= 0.97 and false_gains / n_trials < 0.05


def test_the_test_of_success_is_the_exact_binomial_one():
    result = sign_test([0] * 9 + [1] * 2 + [1] * 30, [1] * 9 + [0] * 2 + [1] * 30)
    assert result == {"better": 9, "worse": 2, "p": pytest.approx(stats.binomtest(2, 11).pvalue)}
    assert sign_test([1, 0], [1, 0])["p"] == 1


def test_several_rollouts_give_pass_at_k_and_count_as_one_task(tmp_path, capsys):
    a = evaluation(tmp_path / "a", {0: [0.0] * 4, 1: [1.0, 0.0, 0.0, 0.0]})
    b = evaluation(tmp_path / "b", {0: [1.0, 1.0, 0.0, 0.0], 1: [1.0] * 4})
    result = compare(tmp_path / "a", tmp_path / "b")
    assert result["a"]["pass_at"] == {"1": 0.125, "2": 0.25, "4": 0.5}
    assert (result["n_tasks"], result["delta"], result["ci_low"], result["ci_high"]) == (2, 0.625, 0.5, 0.75)
    assert result["detectable_gain"] == pytest.approx(2.8 * 0.125, abs=1e-3)
    main(["compare", a, b, "--markdown"])
    printed = capsys.readouterr().out
    assert "| Score | 12.5 | 75.0 | +62.5 | +50.0 to +75.0 |" in printed and "| pass@4 % | 50.0 | 100.0 |" in printed


def test_the_manuals_own_folders_are_read_and_pay_nothing_without_a_purchase(tmp_path, capsys):
    (tmp_path / "old").mkdir()
    texts = [
        "You are web shopping.",
        "OK",
        "WebShop [SEP] Instruction: [SEP] x [SEP] Search",
        "Hmm",
        "?",
        "Action: search[x]",
    ]
    said = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    for task, bought in ((3, True), (17, False)):
        meta = {"reward": 0.5, "success": bought, "grounding_checks": [SEARCH.model_dump()]}
        write_json(tmp_path / "old" / f"{task}.json", {"conversations": said, "meta": meta})
    write_json(tmp_path / "old" / "metrics.json", {"avg_reward": 0.5, "task_completion_rate": 0.5})
    evaluation(tmp_path / "new", {3: 1.0, 17: 1.0})
    result = spa_rl.compare(tmp_path / "old", tmp_path / "new")
    assert (result["delta"], result["a"]["task_completion_rate"], result["a"]["invalid_action_rate"]) == (0.75, 0, 0.5)
    assert not result["uplift"] and "does not record its shop" in result["unlike_sampling"]
    assert "written by the manual's own code" in capsys.readouterr().err
