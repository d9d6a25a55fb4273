"""The credit methods and step advantages, on worked examples, and the audit that judges them."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ppo_log, with_turn

import spa_rl
from spa_rl.algorithms.advantage import with_credit_advantages
from spa_rl.algorithms.advantages.graphgpo import graphgpo
from spa_rl.cli import main
from spa_rl.credit.context import CreditContext
from spa_rl.credit.methods.fitted_graph_value import FittedGraphValue
from spa_rl.credit.methods.graph_value import graph_value
from spa_rl.credit.truth import Truth
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.group import Group
from spa_rl.pipeline import credit_audit
from spa_rl.rollout.pool import WorkerPool
from spa_rl.rollout.worker import branches_of


def episode(states, outcome):
    turns = [Turn(observation="", reply="", state=state, reward=0.0) for state in states]
    turns[-1] = turns[-1].changed(reward=outcome)
    return Episode(task=0, turns=turns, outcome=outcome)


def test_graph_value_borrows_from_episodes_that_meet_later():
    """By way of b or of c, both reach d, which is worth a half. So neither choice at a earns anything."""
    credits = graph_value([episode("abd", 1.0), episode("acd", 0.0)], None)
    assert credits == [pytest.approx([0, 0, 0.5]), pytest.approx([0, 0, -0.5])]


def test_graph_value_blames_a_wasted_turn_when_the_turns_run_out():
    assert graph_value([episode("abc", 1.0), episode("aab", 0.0)], None) == [[0.5, 0, 0], [-0.5, 0, 0]]


def test_graphgpo_pays_the_turn_of_a_failed_episode_that_led_nearer_to_a_success():
    group = [episode("abcd", 1.0), episode("adx", 0.0)]
    long_way, shortcut = graphgpo(group, divide_by_std=True)
    assert long_way == pytest.approx([1 - 1, 1, 1, 1 + 1]) and shortcut == pytest.approx([-1 + 1, -1 - 1, -1])


def test_graphgpo_prefers_the_way_to_a_success_to_a_partial_outcome_at_once():
    patient, hasty = graphgpo([episode("abcd", 1.0), episode("a", 0.6)], divide_by_std=True)
    assert (patient[0], hasty[0]) == pytest.approx((1 + 1, -1 - 1))


def test_graphgpo_tells_turns_apart_however_far_the_success_is():
    far = [str(number) for number in range(30)]
    assert graphgpo([episode(far, 1.0), episode(["0", "x"], 0.0)], divide_by_std=True)[0][0] == pytest.approx(2)


def test_credit_as_an_advantage_is_standardised_within_its_task():
    episodes = [episode("ab", 1.0).with_turn_values(progress=own, advantage=[10, 10]) for own in ([3, 1], [1, 3])]
    group = with_credit_advantages(Group(0, 0, episodes), weight=0.5)
    assert [turn.advantage for one in group.episodes for turn in one.turns] == [10.5, 9.5, 9.5, 10.5]


def test_the_exact_credit_scores_the_ceiling():
    """Each turn moves the chance of a win by a known amount."""
    rng = random.Random(0)
    chances = [0.5 + np.cumsum([0, *(rng.uniform(-0.12, 0.12) for _ in range(4))]) for _ in range(1500)]
    branches = [[[float(rng.random() < chance) for _ in range(32)] for chance in own[:-1]] for own in chances]
    truth = Truth([own[-1] for own in chances], branches)
    exact = truth.judge([np.diff(own) for own in chances])
    assert 0.4 < exact["correlation"] < 0.7
    assert truth.ceiling()["ceiling"] == pytest.approx(exact["correlation"], abs=0.04)
    assert exact["ci_low"] < exact["correlation"] < exact["ci_high"] < exact["ci_low"] + 0.06
    assert truth.judge([[0.25] * 4] * len(chances))["correlation"] is None


@pytest.mark.slow
def test_the_audit_judges_built_in_methods_and_ones_own(shopper, tmp_path, monkeypatch, capsys, refused):
    run = shopper.train()
    stages = {path: path.read_bytes() for path in run.glob("*/stage.json")}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import json, pathlib\n"
        "def cheat(episodes, context):\n"
        f"    known = json.loads(pathlib.Path({str(run / 'credit_audit' / 'credits.json')!r}).read_text())['truth']\n"
        "    return [known[n // 8] if n % 8 == 0 else [0] * len(one.turns) for n, one in enumerate(episodes)]\n"
    )
    command = ["audit", str(run), "--episodes", "8", "--branches", "16"]
    main(command)
    assert "Their noise sets a ceiling" in capsys.readouterr().out
    main([*command, "--json", "--credit", "mine.py:cheat", "--credit", "value", "--credit", "istar"])
    printed = capsys.readouterr()
    findings = json.loads(printed.out)
    assert "branches to sample" not in printed.err and 0 < findings["ceiling"] <= 1
    assert findings["methods"]["mine.py:cheat"]["correlation"] == pytest.approx(1)
    assert all(-1 < findings["methods"][name]["correlation"] < 1 for name in ("progress", "value", "istar", "gigpo"))
    assert stages == {path: path.read_bytes() for path in run.glob("*/stage.json")}
    assert all(8 <= one.task < 16 for one in spa_rl.read_episodes(run / "credit_audit"))
    assert "Is the credit right?" in (run / "report.html").read_text()
    assert "needs a critic" in refused(*command, "--advantage", "gae")


def test_a_stopped_audit_samples_only_the_branches_that_it_lacks(shopper, tmp_path, monkeypatch):
    whole, stopped = (shutil.copytree(shopper.folder, tmp_path / name) for name in ("whole", "stopped"))
    monkeypatch.setattr(credit_audit, "_BRANCHED_TOGETHER", 2)
    expected = credit_audit.audit_run(whole, 4, 2)
    asked = []

    def stop_at_the_second_call(starts, temperature):
        asked.append({episode.task for episode, _ in starts})
        if len(asked) == 2:
            raise KeyboardInterrupt
        return branches_of(starts, temperature)

    monkeypatch.setattr(credit_audit, "branches_of", stop_at_the_second_call)
    with pytest.raises(KeyboardInterrupt):
        credit_audit.audit_run(stopped, 4, 2)
    assert credit_audit.audit_run(stopped, 4, 2) == expected
    assert len(asked) == 3 and asked[0] != asked[1] == asked[2]


def test_each_branch_counts_for_the_turn_that_it_started_from(shopper, tmp_path, monkeypatch):
    """Each branch's outcome is replaced by a number that names its task and its first turn."""
    play = WorkerPool.play

    def with_named_outcomes(workers, starts, seed):
        branches = play(workers, starts, seed)
        return [one.changed(outcome=100.0 * one.task + len(starts[one.rollout].turns)) for one in branches]

    monkeypatch.setattr(WorkerPool, "play", with_named_outcomes)
    run = shutil.copytree(shopper.folder, tmp_path / "run")
    credit_audit.audit_run(run, 3, 2)
    outcomes = json.loads((run / "credit_audit" / "truth-3x2" / "branches.json").read_text())["outcomes"]
    audited = spa_rl.read_episodes(run / "credit_audit")
    assert outcomes == [[[100 * one.task + turn] * 2 for turn in range(len(one.turns))] for one in audited]


@pytest.mark.slow
def test_the_value_estimator_sees_what_a_turn_led_to(shopper, tmp_path):
    settings = {"rewards.credit": "value", "prm.epochs": 8, "ppo.live_rounds": 1, "ppo.estimator_learning_rate": 1e-3}
    recipe = spa_rl.load_recipe(shopper.recipe, settings)
    spa_rl.train(recipe, tmp_path, parent=shopper.folder)
    assert "estimator_r2" in ppo_log(tmp_path)[-1]
    explored = spa_rl.assign_credit(spa_rl.read_episodes(shopper.folder / "explore"), tmp_path)
    surprises = [one.turns[-1].credit for one in explored]
    assert np.mean(np.square(surprises)) < np.var([one.outcome for one in explored])
    one = next(one for one in explored if len(one.turns) > 2)
    other = with_turn(one, 1, context_ids=one.turns[2].context_ids)
    first, second = spa_rl.assign_credit([one, other], tmp_path)
    assert first.turns[0].credit != pytest.approx(second.turns[0].credit)
    starts = [each.outcome - sum(turn.credit for turn in each.turns) for each in (first, second)]
    assert starts[0] == pytest.approx(starts[1], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        (["rewards.credit=graph_value", "ppo.stored_epochs=0"], "ppo.group_size=8"),
        (["rewards.credit=graph_value", "ppo.live_rounds=0", "ppo.stored_epochs=1", "explore.rollouts=1"], "explore"),
        (["rewards.credit=fitted_graph_value", "explore.rollouts=1"], "explore.rollouts"),
        (["rewards.credit=fitted_graph_value", "ppo.estimator_learning_rate=1e-3"], "ppo.group_size=8"),
    ],
)
def test_a_method_that_needs_groups_is_refused_where_it_would_get_single_episodes(settings, cure, refused, tmp_path):
    message = refused("run", Path(__file__).parents[1] / "shopper.toml", *settings, "--out", tmp_path, "--dry-run")
    assert "each task has one" in message and cure in message.split("each task has one")[1]


def choice_and_luck(task, chose_well, is_lucky):
    """The first reply is worth 0.5. The next observation then reveals another 0.5, which the task alone decides."""
    outcome = 0.5 * chose_well + 0.5 * is_lucky
    turns = [
        Turn(observation="", reply="", state="start", context_ids=[10], reply_ids=[11 + chose_well], reward=0.0),
        Turn(
            observation="", reply="", state=str(chose_well), context_ids=[13 + is_lucky], reply_ids=[15], reward=outcome
        ),
    ]
    return Episode(task=task, turns=turns, outcome=outcome)


def test_the_estimator_of_graph_values_learns_from_groups_and_then_credits_a_lone_episode(shopper, tmp_path):
    settings = {"prm.epochs": 80, "prm.learning_rate": 2e-3, "ppo.estimator_learning_rate": 1e-3}
    recipe = spa_rl.load_recipe(shopper.recipe, settings)
    context = CreditContext(recipe, tmp_path, shopper.folder / "sft_merged", random.Random(0), None)
    groups = [choice_and_luck(task, chose_well, task % 2) for task in range(20) for chose_well in (0, 1)]
    context.held_out = groups[32:]
    method = FittedGraphValue()
    # No estimator can know the outcome before the first turn, so half of the variance stays.
    assert method.fit(groups[:32], context)["r2"] == pytest.approx(0.5, abs=0.05)

    context.online = True
    method.setup(context)
    alone = [choice_and_luck(50, chose_well=1, is_lucky=1), choice_and_luck(51, chose_well=0, is_lucky=0)]
    assert np.array(method(alone, context)) == pytest.approx(np.array([[0.5, 0], [-0.5, 0]]), abs=0.1)
    # A start is worth 0.25 or 0.75 in its graph. Against the outcomes, the loss would be twice as large.
    loss = method.loss(method._model, groups[:32], recipe.prm).item()
    assert loss == pytest.approx(32 * 0.25**2 / 10, rel=0.3)
    credited = [one.with_turn_values(progress=own) for one, own in zip(groups, method(groups, context), strict=True)]
    assert method.update(credited, context)["estimator_r2"] == pytest.approx(0.5, abs=0.05)


def test_istar_learns_to_credit_the_better_episodes_and_that_reaches_the_advantages(shopper):
    settings = ["algorithm=grpo", "rewards.credit=istar", "ppo.credit_weight=1", "ppo.estimator_learning_rate=0.01"]
    run = shopper.train(*settings, "ppo.learning_rate=1e-6", "ppo.live_rounds=5")
    last = spa_rl.read_episodes(run / "ppo")
    credits = [sum(turn.credit for turn in one.turns) for one in last]
    assert np.corrcoef(credits, [one.outcome for one in last])[0, 1] > 0.3
    assert all(len({turn.advantage for turn in one.turns}) > 1 for one in last)
