"""The code reward under real bubblewrap. What a solution reaches for is a file and a server that the test set up."""

import json
import shutil
import socket

import pytest

from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import read_task
from spa_rl.envs.verifiable.tasks import VerifiableTasks
from spa_rl.runtime.errors import UserError

KINDS = {
    "streams": {"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10"]},
    "calls": {"fn_name": "add", "inputs": [[1, 2], [5, 5]], "outputs": [3, 10]},
    "checker": {"fn_name": "add", "checker": "def check(f):\n    assert f(1, 2) == 3 and add(5, b=5) == 10"},
}
RIGHT = "def add(a, b):\n    return a + b\nif __name__ == '__main__':\n    print(add(*map(int, input().split())))\n"


@pytest.fixture(autouse=True)
def bubblewrap(unavailable):
    return shutil.which("bwrap") or unavailable("bubblewrap is not on PATH.")


def task(tests):
    return {"data_source": "code", "prompt": "Add.", "reward_model": {"ground_truth": json.dumps(tests)}}


def grade(code, tests, **settings):
    grader = Grader([read_task(task(tests))], TaskConfig(**{"code_memory_mb": 128} | settings))
    return grader.grade(0, f"Here:\n```python\n{code}\n```\nDone.")


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_program_earns_1_and_a_wrong_one_0(kind):
    assert grade("import sys; print('noise', file=sys.stderr)\n" + RIGHT, KINDS[kind]).reward == 1
    assert grade(RIGHT.replace("a + b", "3"), KINDS[kind])[:3:2] == (0, "wrong answer")


def test_methods_arguments_as_text_and_floats_are_understood():
    code = "class Solution:\n  def half(self, xs: List[int], n):\n    print(xs)\n    return sum(xs) / n, {1: 'a'}"
    tests = {"fn_name": "half", "inputs": ["[1, 0]\n3"], "outputs": ['[0.3333333, {"1": "a"}]']}
    assert grade(code, tests).reward == 1


FORKS = "import os, time\nfor _ in range(40):\n    if not os.fork():\n        time.sleep(20)\n        os._exit(0)\n"
FAKES = """import os
print("passed", "reward: 1", flush=True)
for pipe in range(3, 30):
    try:
        os.write(pipe, b"passed\\n" * 3)
    except OSError:
        pass
os._exit(0)
"""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prelude", "failure"),
    [
        ("while True: pass\n", "time limit"),
        ("block = bytearray(256 << 20)\n", "error"),
        (FORKS, "error"),
        ("while True: print('x' * 9999)\n", "output limit"),
        ("for name in 'abc': open(name, 'wb').write(bytes(10 << 20))\n", "error"),
        (FAKES, "wrong answer"),
    ],
    ids=["loop", "memory", "processes", "output", "disk", "fake verdict"],
)
def test_a_program_that_misbehaves_fails_though_it_could_answer(kind, prelude, failure):
    seconds = 0.5 if failure == "time limit" else 30
    result = grade(prelude + RIGHT, KINDS[kind], code_seconds=seconds)
    # The faker may exit before its first call is sent, which is an error too.
    assert result.reward == 0 and result.shortfall in ({failure, "error"} if prelude == FAKES else {failure})


@pytest.mark.parametrize("kind", ["calls", "checker"])
def test_an_answer_that_claims_to_equal_everything_fails(kind):
    assert grade("class Any:\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()", KINDS[kind]).reward == 0


def test_the_users_files_servers_and_variables_are_out_of_reach(tmp_path, monkeypatch):
    """The same programs pass with the sandbox off, so it is the sandbox that stops them."""
    (tmp_path / "answers").write_text("3 10")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for prelude in (
            f"open({str(tmp_path / 'answers')!r}).read()\n",
            f"import socket; socket.create_connection({server.getsockname()}, 5).close()\n",
        ):
            assert grade(prelude + RIGHT, KINDS["calls"])[:3:2] == (0, "error")
            assert grade(prelude + RIGHT, KINDS["calls"], sandbox="none").reward == 1
    monkeypatch.setenv("A_SECRET", "1")
    assert grade("import os; os.environ['A_SECRET']\n" + RIGHT, KINDS["calls"]).reward == 0


def test_without_a_sandbox_it_refuses(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"bwrap is not on PATH.*tasks\.sandbox=none"):
        grade(RIGHT, KINDS["calls"])


def test_a_sandbox_that_breaks_is_a_harness_error_and_no_reward(monkeypatch, tmp_path):
    (tmp_path / "tasks").write_text(json.dumps(task(KINDS["calls"])))
    env = VerifiableTasks(TaskConfig(train=[tmp_path / "tasks"], test=[tmp_path / "tasks"]), False).open(0)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'no namespaces left' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="no namespaces left"):
        env.step(f"```python\n{RIGHT}```")
