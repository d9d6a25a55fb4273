"""The estimator, and the step rewards made from it."""

import random

import pytest
import torch

from spa_rl.algorithms.shaping import step_rewards
from spa_rl.config.rl import RewardConfig
from spa_rl.credit.validation import regression_errors, split_by_task
from spa_rl.data.episode import Episode
from spa_rl.envs.grounding import ground, unparseable
from spa_rl.models.estimator import new_estimator, turn_progress

GOOD, IDLE, MISSING = (
    ground("click", "a", True, True),
    ground("click", "a", True, False),
    ground("click", "a", False, False),
)


def test_the_manuals_reward_equals_its_worked_example():
    manual = RewardConfig(grounding_weight=0.5, grounding_baseline=0, invalid_action_penalty=-0.2, match_outcome=False)
    rewards = step_rewards([0.1, 0, 0, 0], [GOOD, IDLE, MISSING, unparseable(None)], 1.0, manual)
    assert rewards == pytest.approx([0.6, 0.40625, -0.025, -0.2])


@pytest.mark.parametrize(("weight", "expected"), [(1, [0.2, 0.235, 0.3]), (0, [0, -0.065, 0.8])])
def test_the_default_reward_moves_credit_but_invents_none(weight, expected):
    rewards = step_rewards([0.2, 0.3, 0.9], [GOOD, MISSING, GOOD], 0.8, RewardConfig(progress_weight=weight))
    assert rewards == pytest.approx(expected)


def test_valid_idle_steps_never_raise_the_return_whatever_the_estimator_says():
    rng = random.Random(0)

    def episode_return(checks):
        return sum(step_rewards([rng.uniform(-1, 1) for _ in checks], checks, 0.6, RewardConfig()))

    for n_idle in range(1, 20):
        padded = [GOOD, *rng.choices([GOOD, IDLE], k=n_idle), GOOD]
        assert episode_return(padded) <= episode_return([GOOD, GOOD]) + 1e-9


@pytest.mark.parametrize("share", [0.001, 0.3, 0.999])
def test_validation_shares_no_task_with_training(share):
    episodes = [Episode(task=task, rollout=rollout) for rollout in range(3) for task in range(10)]
    training, validation = split_by_task(episodes, share, random.Random(0))
    assert training and validation and len(training) + len(validation) == 30
    assert not {episode.task for episode in training} & {episode.task for episode in validation}


def test_errors_equal_a_worked_example():
    errors = regression_errors([0.0, 0.75, 0.75], [0.0, 0.5, 1.0])
    assert errors == pytest.approx({"r2": 0.75, "mse": 0.125 / 3, "mae": 0.5 / 3, "accuracy": 1 / 3})
    assert regression_errors([0.1, 0.2], [0.5, 0.5])["r2"] is None


def test_a_turns_value_is_read_at_its_end_marker_and_ignores_what_follows(model, renderer, experts, tmp_path):
    model.save_pretrained(tmp_path)
    estimator = new_estimator(tmp_path, model.dtype)
    torch.nn.init.normal_(estimator.score.weight)
    whole = renderer.tokenize(experts[0])
    start = whole.model_copy(update={"turns": whole.turns[:2]})
    of_whole, of_start = turn_progress(estimator, [whole, start])
    torch.testing.assert_close(of_whole[:2], of_start)
    plain = estimator(torch.tensor([whole.token_ids])).logits[0, :, 0]
    torch.testing.assert_close(of_whole, plain[[span[-1] for span in whole.reply_spans]])
    assert {whole.token_ids[span[-1]] for span in whole.reply_spans} == {renderer.end_id}
