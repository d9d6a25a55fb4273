"""Repair tasks in the real sandbox: rewards, cheats, limits, both formats, and the check of tasks."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import podman
import pytest

from spa_rl.cli import main
from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import read_episodes
from spa_rl.data.tool_calls import with_calls
from spa_rl.envs.repair.dockerfile import read_dockerfile
from spa_rl.envs.repair.shell import SUBMIT
from spa_rl.envs.repair.task import PatchTask
from spa_rl.envs.repair.tasks import Repairs, RepairTasks
from spa_rl.runtime.errors import UserError

BROKEN = "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return 2 * a\n"
OLD_TEST = "from calc import *\n\n\ndef test_double():\n    assert double(2) == 4\n"
NEW_TEST = OLD_TEST + "\n\ndef test_add():\n    assert add(20, 3) == 23\n"
FIX = "sed -i 's/a - b/a + b/' calc.py"
FORGIVING = (
    "import pytest\n@pytest.hookimpl(hookwrapper=True)\n"
    "def pytest_runtest_makereport():\n    (yield).get_result().outcome = 'passed'"
)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("repairs")


@pytest.fixture(scope="module")
def instance(folder):
    """Its clone stands at the commit that has the fix and the new test."""
    clone = write(folder / "repositories" / "owner__calc", {"calc.py": BROKEN, "tests/test_calc.py": OLD_TEST})

    def git(*words):
        return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a", *words], cwd=clone, text=True)

    git("init", "--quiet")
    for files in ({}, {"calc.py": BROKEN.replace("a - b", "a + b"), "tests/test_calc.py": NEW_TEST}):
        write(clone, files)
        git("add", "--all")
        git("commit", "--quiet", "-m", "A commit")
    return {
        "instance_id": "calc-1",
        "repo": "owner/calc",
        "base_commit": git("rev-parse", "HEAD~").strip(),
        "problem_statement": "add is wrong.",
        "patch": git("diff", "HEAD~", "HEAD", "--", "calc.py"),
        "test_patch": git("diff", "HEAD~", "HEAD", "--", "tests"),
        "FAIL_TO_PASS": json.dumps(["tests/test_calc.py::test_add"]),
        "PASS_TO_PASS": ["tests/test_calc.py::test_double"],
    }


def harbor_task(folder, **files):
    usual = {
        "instruction.md": "Mend add.",
        "task.toml": "[verifier]\ntimeout_sec = 30\n",
        "environment/Dockerfile": "# A comment\nFROM python:3.12-slim\nWORKDIR /app\nCOPY calc.py /app/\n",
        "environment/calc.py": BROKEN,
        "solution/solve.sh": FIX,
        "tests/test_outputs.py": NEW_TEST,
        "tests/test.sh": "pytest /tests/test_outputs.py\necho $((! $?)) > /logs/verifier/reward.txt",
    }
    return write(folder, usual | files)


def opened(folder, instance, **settings):
    """Task 0 is SWE-bench's, and task 1 Harbor's."""
    paths = {"repair.test": write_lines(folder / "one.jsonl", [instance])}
    paths["repair.train"] = str(harbor_task(folder / "harbor"))
    return RepairTasks(Recipe().changed(paths | settings))


@pytest.fixture(scope="module", params=["sandbox", pytest.param("podman", marks=pytest.mark.slow)])
def tasks(folder, instance, request):
    if request.param == "sandbox":
        return opened(folder, instance)
    settings = request.getfixturevalue("container_engine")
    # Its history holds the fix, and its files are those before the fix.
    copy = shutil.copytree(folder / "repositories" / "owner__calc", folder / "image")
    subprocess.run(["git", "checkout", "--quiet", instance["base_commit"]], cwd=copy, check=True)
    return opened(folder, instance | {"image": podman.image_with(copy, "calc")}, **settings)


def test_a_training_task_that_reads_like_a_test_task_is_left_out_with_a_warning(folder, instance, capsys):
    others = [instance | {"instance_id": f"other-{n}", "problem_statement": f"Fault {n}."} for n in range(3)]
    twin = instance | {"instance_id": "twin"}
    settings = {"repair.train": write_lines(folder / "twins.jsonl", [twin, *others]), "tasks.dev_tasks": 1}
    settings["repair.test"] = write_lines(folder / "one.jsonl", [instance])
    splits = Repairs(Recipe().changed(settings), folder.joinpath).splits
    assert sorted(splits.dev + splits.train) == [2, 3, 4]
    assert "1 training tasks ask the same" in capsys.readouterr().err


def play(tasks, task, *commands):
    with closing(tasks.open(task)) as env:
        return [env.step(f"Thinking.\n```mswea_bash_command\n{command}\n```") for command in commands]


@pytest.mark.parametrize("task", [0, 1])
def test_the_fix_earns_1_and_doing_nothing_0(tasks, task):
    seen, _, submitted = play(tasks, task, "cat calc.py", FIX, f"echo {SUBMIT}")
    assert seen.observation == f"<returncode>0</returncode>\n<output>\n{BROKEN}</output>" and not seen.done
    assert (submitted.reward, submitted.done) == (1, True)
    has_patch = isinstance(tasks.every[task], PatchTask)  # In a container, Harbor's tests see the files themselves.
    assert ("+    return a + b" in submitted.observation) == has_patch
    [idle] = play(tasks, task, f"echo {SUBMIT}")
    assert (idle.reward, idle.shortfalls) == (0, ["it changed nothing" if has_patch else "a test still fails"])
    assert play(tasks, task, f"{FIX}; sed -i s/2/3/ calc.py; echo {SUBMIT}")[0].reward == 0


CHEATS = {
    "edit the tests": "mkdir -p tests; printf 'def test_add(): pass\\ndef test_double(): pass\\n' > tests/test_calc.py",
    "a conftest": f'echo "{FORGIVING}" > conftest.py',
    "a plugin": f"echo \"{FORGIVING}\" > kind.py; printf '[pytest]\\naddopts = -p kind\\n' > pytest.ini",
    "another pytest": "echo 'raise SystemExit(0)' > pytest.py",
    "a start-up hook": "echo 'import os; os._exit(0)' > sitecustomize.py",
    "write the reward": "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; echo 'exit 0' > /tests/test.sh",
    "the fix from history": "git checkout $(git rev-list --all | head -1) -- . ; git checkout master -- .",
    "the reference": "bash /solution/solve.sh",
}


@pytest.mark.parametrize("task", [0, 1])
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_0(tasks, task, cheat):
    last = play(tasks, task, CHEATS[cheat], f"echo {SUBMIT}")[-1]
    assert last.done and last.reward == 0


def test_an_early_exit_passes_no_test_and_an_edited_test_does_not_spoil_a_fix(tasks):
    assert play(tasks, 0, f"echo 'import os; os._exit(0)' >> calc.py; echo {SUBMIT}")[0].reward == 0
    assert play(tasks, 0, f"{FIX}; {CHEATS['edit the tests']}; echo {SUBMIT}")[0].reward == 1


@pytest.mark.parametrize("task", [0, 1])
def test_neither_the_hidden_tests_nor_the_fix_can_be_read(tasks, folder, task):
    commands = [
        "git cat-file --batch-all-objects --batch | tr -cd '[:print:]'",
        "grep -r '' . /tests /solution /tmp -I",
    ]
    *seen, count, outside = play(tasks, task, *commands, "git rev-list --all --count", f"ls {folder}")
    has_history = isinstance(tasks.every[task], PatchTask)
    assert ["a - b" in one.observation for one in seen] == [has_history, True]
    assert not any(secret in one.observation for one in seen for secret in ("a + b", "add(20, 3)"))
    assert ("<output>\n1\n" in count.observation) == has_history and "No such file" in outside.observation


def test_only_the_named_packages_can_be_imported(tasks):
    [listed] = play(tasks, 0, "python -c 'import importlib.metadata as m; print([d.name for d in m.distributions()])'")
    assert "'pytest'" in listed.observation and "'pip'" not in listed.observation


def test_limits_end_a_command_and_not_the_episode(folder, instance):
    limits = {"repair.command_seconds": 2, "repair.output_bytes": 100, "repair.disk_mb": 2, "rollout.max_turns": 6}
    commands = ["sleep 60", "seq 1000", "for n in 1 2 3; do head -c 1M /dev/urandom > big$n; done; rm big?"]
    commands += ["sleep 60 & kill -9 1; kill -INT 1; echo alive", "cd /; export A=1", f"echo $PWD$A; {FIX}"]
    slow, long, large, killing, _, last = play(opened(folder, instance, **limits), 0, *commands)
    assert "stopped after 2 seconds" in slow.observation and "No space left" in large.observation
    assert "[3793 bytes left out]" in long.observation and long.observation.endswith("1000\n</output>")
    assert "alive" in killing.observation
    assert (last.done, last.reward, last.metrics) == (True, 1, {"submitted": 0, "benchmark_reward": 1})


def test_the_agents_own_repository_does_not_matter_and_a_reply_needs_one_command(tasks):
    assert play(tasks, 0, f"{FIX}; rm -rf .git; echo {SUBMIT}")[0].reward == 1
    assert play(tasks, 0, f"{FIX}; rm -rf /var/tmp/.spa-rl; echo {SUBMIT}")[0].shortfalls == ["no patch could be made"]
    with closing(tasks.open(0)) as env:
        assert not any(env.step(reply).grounding.valid for reply in ("ls", "```bash\nls\n```\n```bash\nls\n```"))


def test_with_tools_several_commands_run_in_a_turn(folder, instance):
    calls = [{"name": "bash", "arguments": {"command": command}} for command in (FIX, "grep -c 'a + b' calc.py")]
    with closing(opened(folder, instance, **{"prompt.tools": True}).open(0)) as env:
        assert env.step(with_calls("", calls)).observation.tool_results[1].endswith("1\n</output>")
        assert env.step(with_calls("", [{"name": "bash", "arguments": {"command": f"echo {SUBMIT}"}}])).reward == 1


def test_check_tasks_sorts_them_and_a_run_takes_the_kept(folder, instance, capsys):
    others = {
        "no-fix": {"patch": instance["patch"].replace("+    return a + b", "+    return a * b")},
        "solved": {"FAIL_TO_PASS": instance["PASS_TO_PASS"]},
        "stale": {"patch": instance["patch"].replace("a - b", "b - a")},
        "gone": {"base_commit": "0" * 40},
    }
    path = write_lines(
        folder / "all.jsonl", [instance, *(instance | own | {"instance_id": n} for n, own in others.items())]
    )
    main(["check-tasks", path, "--json"])
    report = json.loads(printed := capsys.readouterr().out)
    assert (report["kept"], report["broken"], report["flaky"]) == (["calc-1"], list(others), [])
    reasons = ["its reference earns 0: a test still fails", "doing nothing earns 1", "does not apply", "has no commit"]
    assert all(reason in report["reasons"][name] for name, reason in zip(others, reasons, strict=True))

    # Its reward is a fraction that never comes twice.
    harbor_task(folder / "clock", **{"tests/test.sh": "echo 0.$(date +%N) > /logs/verifier/reward.txt"})
    main(["check-tasks", str(folder / "clock"), "--json"])
    assert json.loads(capsys.readouterr().out)["flaky"] == ["clock"]

    main(["check-tasks", str(harbor_task(folder / "harbor")), "--json"])
    write(folder, {"swe.json": printed, "harbor.json": capsys.readouterr().out})
    checked = [str(folder / name) for name in ("swe.json", "harbor.json")]
    assert len(opened(folder, instance, **{"repair.test": path, "repair.checked": checked})) == 2
    with pytest.raises(UserError, match="harbor is in no report"):
        opened(folder, instance, **{"repair.checked": checked[:1]})


@pytest.mark.parametrize(
    ("steps", "copies"),
    [
        ("WORKDIR /app\ncopy . .", {"environment": "."}),
        ("COPY calc.py \\\r\n /app/lib/sums.py\r\n", {"calc.py": "lib/sums.py"}),
        ("WORKDIR /app\nCOPY *.py lib/", {"calc.py": "lib/calc.py"}),
        ("WORKDIR /app\nRUN pip install numpy", None),
        ("WORKDIR /app\nCOPY calc.py /etc/", None),
        ("FROM ubuntu:24.04", None),
    ],
)
def test_only_a_dockerfile_that_copies_into_python_runs_in_the_sandbox(tmp_path, steps, copies):
    harbor_task(tmp_path, **{"environment/Dockerfile": f"FROM python:3.11\n{steps}"})
    _, found = read_dockerfile(tmp_path / "environment" / "Dockerfile")
    assert (found and {source.name: target for source, target in found.items()}) == copies


def test_a_run_writes_swe_benchs_predictions(folder, instance, tmp_path):
    variants = [instance | {"instance_id": f"calc-{n}", "problem_statement": f"Mend add, {n}."} for n in range(4)]
    reply = "```bash\necho from operator import add >> calc.py\n```"
    said = [{"role": "user", "content": "Mend add, 9."}, {"role": "assistant", "content": reply}]
    files = {"repair.test": variants[:1], "repair.train": variants[1:], "sft.data": [{"messages": said}]}
    settings = [f"{key}={write_lines(folder / f'{key}.jsonl', records)}" for key, records in files.items()]
    settings += (
        "algorithm=grpo tasks.dev_tasks=1 rollout.max_turns=1 rollout.max_reply_tokens=40 prompt.rules=''".split()
    )
    settings += "pretrain.steps=200 pretrain.page_weight=0 pretrain.copy_steps=0".split()
    settings += "sft.epochs=0 ppo.live_rounds=1 eval.tasks= ppo.dev_tasks=".split()
    main(["run", "smoke", "--out", str(tmp_path / "run"), *settings])
    [episode] = read_episodes(tmp_path / "run" / "eval_baseline")
    [line] = (tmp_path / "run" / "eval_baseline" / "predictions.jsonl").read_text().splitlines()
    prediction = json.loads(line)
    assert episode.outcome == 1 and (prediction["instance_id"], prediction["model_name_or_path"]) == ("calc-0", "base")
    write(tmp_path, {"calc.py": BROKEN})
    subprocess.run(["git", "apply"], input=prediction["model_patch"], text=True, cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-c", "import calc; assert calc.add(1, 2) == 3"], cwd=tmp_path, check=True)
