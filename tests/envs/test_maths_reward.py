"""The maths reward, over the table in `answer_forms.py`."""

import pytest
from answer_forms import LIMITS, REPLIES, VALUES

from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import read_task


def marked(answer):
    return f"So:\n#### {answer}", rf"So $\boxed{{{answer}}}$."


# Each row is a truth, a reply, and what it earns.
TABLES = {
    "right": [(truth, reply, 1) for truth, right, _ in VALUES for answer in right for reply in marked(answer)],
    "wrong": [(truth, reply, 0) for truth, _, wrong in VALUES for answer in wrong for reply in marked(answer)],
    "where the answer is": [("32", reply, -1 if reward is None else reward) for reply, reward in REPLIES],
    "not told apart": [(truth, marked(answer)[1], reward) for truth, answer, reward in LIMITS],
}


def grader_of(truths):
    tasks = [{"data_source": "math", "prompt": "?", "reward_model": {"ground_truth": truth}} for truth in truths]
    return Grader(list(map(read_task, tasks)), TaskConfig(format_reward=-1))


@pytest.fixture(scope="module")
def reward():
    truths = list({truth for rows in TABLES.values() for truth, _, _ in rows})
    grader = grader_of(truths)
    return lambda truth, reply: grader.grade(truths.index(truth), reply).reward


@pytest.mark.parametrize("table", TABLES)
def test_every_form_earns_what_it_should(table, reward):
    assert [(truth, reply[:80]) for truth, reply, wanted in TABLES[table] if reward(truth, reply) != wanted] == []


@pytest.mark.parametrize("truth", [42, 42.0, ["42"], '["42"]', "So it is $\\boxed{42}$.", "6 * 7\n#### 42"])
def test_a_truth_may_be_a_number_a_list_of_one_or_a_solution(truth):
    assert [grader_of([truth]).grade(0, reply).reward for reply in ("#### 42", "#### 41")] == [1, 0]


def test_an_answer_that_cannot_be_worked_out_earns_0(monkeypatch):
    monkeypatch.setattr("spa_rl.envs.verifiable.maths.comparing._SECONDS", 0.5)
    assert grader_of(["2"]).grade(0, r"\boxed{9^{9^{9^{9^9}}}}")[:3:2] == (0, "time limit")
