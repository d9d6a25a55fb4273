"""`import spa_rl`."""

import inspect
import subprocess
import sys

import pytest
from helpers import load, replies

import spa_rl


def test_importing_it_and_reading_a_recipe_load_no_torch():
    program = (
        "import spa_rl, sys; print(*sys.modules); from spa_rl import *; load_recipe('gsm8k-gspo'); print(*sys.modules)"
    )
    bare, used = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "pydantic" not in bare.split() and "pydantic" in used.split() and "torch" not in used.split()


def test_every_public_name_is_documented():
    assert all(inspect.getdoc(getattr(spa_rl, name)) for name in spa_rl.__all__ if name != "__version__")


def test_training_a_finished_run_returns_its_comparison(copied_run):
    comparison = spa_rl.train("smoke", copied_run)
    assert (
        comparison
        == load(copied_run / "comparison.json")
        == spa_rl.compare(copied_run / "eval_baseline", copied_run / "eval")
    )
    with pytest.raises(spa_rl.UserError, match=r"ppo\.learning_rate"):
        spa_rl.train(spa_rl.load_recipe("smoke", {"ppo.learning_rate": 0.5}), copied_run)


def test_sampling_and_credit_repeat_what_the_run_did(smoke_run):
    run = smoke_run[0]
    assert replies(spa_rl.sample(run, tasks=[0, 1], temperature=0)) == replies(spa_rl.read_episodes(run / "eval")[:2])
    assert [(one.task, one.rollout) for one in spa_rl.sample(run / "sft", tasks=1, rollouts=2)] == [(500, 0), (500, 1)]
    credited = spa_rl.assign_credit(spa_rl.read_episodes(run / "explore" / "episodes.jsonl"), run)
    assert credited == spa_rl.read_episodes(run / "rewards")


def test_a_mistake_is_a_user_error(smoke_run, tmp_path):
    with pytest.raises(spa_rl.UserError, match="Give task ids from 0"):
        spa_rl.sample(smoke_run[0], tasks=[10**6])
    with pytest.raises(spa_rl.UserError, match="Give a recipe"):
        spa_rl.sample(tmp_path)
    with pytest.raises(spa_rl.UserError, match="is not a run's folder"):
        spa_rl.assign_credit([], tmp_path)
