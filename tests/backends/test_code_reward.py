"""The code reward, over the table in `program_styles.py`, and under the recipe's limits."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from program_styles import ADD, ADDS, FAULTY_CHECKERS, ONE_SUM, PRINTS, PROGRAMS, SUBTRACTS, fenced

from spa_rl.cli import main
from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import read_task
from spa_rl.envs.verifiable.tasks import VerifiableTasks
from spa_rl.runtime.errors import UserError


@pytest.fixture(autouse=True)
def bubblewrap(unavailable):
    return shutil.which("bwrap") or unavailable("bubblewrap is not on PATH.")


def task(tests, prompt="Write it.", source="code"):
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": json.dumps(tests)}}


def rewards(record, *programs, **settings):
    grader = Grader([read_task(record)], TaskConfig(**settings))
    return [grader.grade(0, fenced(code)).reward for code in programs]


def with_replies(path, *rows):
    path.write_text("".join(json.dumps(task(tests) | {"reply": reply}) + "\n" for tests, reply in rows))
    return [str(path)] * 2


@pytest.mark.parametrize("reward", [1, 0])
def test_every_style_earns_what_it_should(reward):
    rows = [row for row in PROGRAMS if row[3] == reward]
    grader = Grader([read_task(task(tests)) for _, tests, _, _ in rows], TaskConfig())
    grades = [(name, grader.grade(number, reply)) for number, (name, _, reply, _) in enumerate(rows)]
    assert [(name, grade[2:]) for name, grade in grades if grade.reward != reward] == []


def test_apps_and_taco_may_wrap_each_output_in_a_list():
    wrapped = ADD | {"outputs": [[3], [25]]}
    mixed = "def add(a, b):\n    return 3 if a == 1 else [25]"
    assert rewards(task(wrapped, source="BAAI/TACO"), ADDS, SUBTRACTS, mixed) == [1, 0, 0]
    assert rewards(task(wrapped, source="apps"), ADDS.replace("a + b", "[a + b]")) == [1]


PROMPT = '''Complete this.
from math import floor

def shift(text: str):
    """Moves each letter on."""

    return "".join(chr(floor(ord(letter)) + 1) for letter in text)


def unshift(text: str):
    """Undoes shift."""
'''


def test_a_checker_takes_its_helpers_from_the_prompt_and_not_from_the_reply():
    record = task({"entry_point": "unshift", "test": "def check(f):\n    assert f(shift('abc')) == 'abc'"}, PROMPT)
    right = "def unshift(text):\n    return ''.join(chr(floor(ord(letter)) - 1) for letter in text)"
    cheat = "def shift(text):\n    return text\ndef unshift(text):\n    return text"
    assert rewards(record, right, cheat) == [1, 0]


def test_a_solution_in_the_prompt_is_not_the_replys():
    assert rewards(task(ADD, f"Make it faster:\n```python\n{ADDS}\n```"), "pass", ADDS) == [0, 1]


def test_a_recipe_allows_packages_and_no_others(tmp_path):
    checker = "import numpy\nnumpy.testing.assert_allclose(f(numpy.eye(2)).sum(axis=0), [0.5, 0.5])"
    record = task({"fn_name": "f", "checker": checker})
    right = "import numpy\ndef f(matrix):\n    return numpy.linalg.inv(2 * matrix)"
    assert rewards(record, right, "import psutil\n" + right, packages=["numpy"]) == [1, 0]
    with pytest.raises(UserError, match="pip install no-such-thing"):
        rewards(record, packages=["no-such-thing"])
    files = dict(zip(("train", "test"), with_replies(tmp_path / "tasks", (ADD, "")), strict=True))
    usual, other = (VerifiableTasks(TaskConfig(**files, packages=names), False) for names in ([], ["psutil"]))
    assert usual.identity["reward"] == "code, format error 0" != other.identity["reward"]


@pytest.mark.parametrize("fault", FAULTY_CHECKERS)
def test_a_faulty_checker_neither_pays_nor_gives_the_agent_a_zero(fault):
    with pytest.raises(OSError, match=r"The checker of task 0 .* is faulty"):
        rewards(task({"entry_point": "add", "test": FAULTY_CHECKERS[fault]}), ADDS)


def test_grade_says_why(tmp_path, capsys):
    rows = {
        "test 1 returned -1, and not 3": (ADD, fenced(SUBTRACTS)),
        "No module named 'numpy'. tasks.packages": (ONE_SUM, fenced("import numpy")),
        "at `assert add(1, 2) == 3`": ({"fn_name": "add", "test": "assert add(1, 2) == 3"}, fenced(SUBTRACTS)),
        "no closed block of Python": (ADD, ADDS),
    }
    main(["grade", *with_replies(tmp_path / "tasks", *rows.values())])
    printed, said = capsys.readouterr()
    reasons = [line for line in said.splitlines() if line.startswith("Reply")]
    assert printed == "0.0\n" * len(rows)
    assert all(part in reason for part, reason in zip(rows, reasons, strict=True))


def test_no_more_programs_run_at_once_than_there_are_cores_allowed(tmp_path):
    lock = str(tmp_path / "running")
    alone = f"import os, time\nos.mkdir({lock!r})\ntime.sleep(0.3)\nos.rmdir({lock!r})\n{PRINTS}"
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        grader = Grader([read_task(task(ONE_SUM))], TaskConfig(sandbox="none"))
        with ThreadPoolExecutor(3) as threads:
            assert [grade.reward for grade in threads.map(grader.grade, [0] * 3, [fenced(alone)] * 3)] == [1] * 3
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}),
        ("2:cpu,cpuacct:/hidden", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_containers_quota_counts_as_its_cores(tmp_path, listing, files):
    from spa_rl.runtime.cores import own_cores

    assert own_cores(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert own_cores(tmp_path) == 1


@pytest.mark.parametrize("limits", [{"code_memory_mb": 64}, {"code_memory_mb": 1 << 20, "code_seconds": 3600}])
def test_limits_at_their_bounds_work(limits):
    assert rewards(task({"fn_name": "add", "test": "assert add(1, 2) == 3"}), ADDS, **limits) == [1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("tasks.code_memory_mb=99999999999999", "code_memory_mb: Input should be less"),
        ("tasks.code_seconds=1e-9", "tasks.code_seconds=1e-09"),
        ("tasks.code_memory_mb=64 tasks.packages=numpy", "tasks.code_memory_mb=64"),
    ],
)
def test_a_limit_that_cannot_work_is_named_and_not_the_sandbox(tmp_path, refused, overrides, message):
    said = refused("grade", *with_replies(tmp_path / "tasks", (ADD, "")), *overrides.split())
    assert message in said and "Install bubblewrap" not in said


def test_more_memory_than_the_system_allows_is_named(tmp_path):
    command = [sys.executable, "-m", "spa_rl", "grade", *with_replies(tmp_path / "tasks", (ADD, ""))]
    limited = ["sh", "-c", 'ulimit -v 8388608; exec "$@"', "sh", *command, "tasks.code_memory_mb=16384"]
    assert "8192 MB. Lower tasks.code_memory_mb" in subprocess.run(limited, capture_output=True, text=True).stderr
