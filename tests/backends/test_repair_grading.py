"""Small inputs that once got a wrong reward, in the sandbox and in containers."""

import json
import subprocess
from contextlib import closing
from pathlib import Path

import podman
import pytest
from test_repair import harbor_task, play, write_lines

from spa_rl.config.recipe import Recipe
from spa_rl.envs.repair.checking import check_tasks
from spa_rl.envs.repair.shell import SUBMIT, commands_in
from spa_rl.envs.repair.tasks import RepairTasks, read_repairs
from spa_rl.runtime.errors import UserError

INPUTS = Path(__file__).with_name("repair_inputs")
FIX = "sed -i 's|// 3|// 2|' arith.py"
DONE = f"echo {SUBMIT}"


@pytest.fixture(params=["sandbox", "podman"])
def back_end(request):
    return request.getfixturevalue("container_engine") if request.param == "podman" else {}


def opened(name, folder, back_end=None, **changes):
    """Return the tasks of a recipe whose test task is the named input."""
    given = json.loads((INPUTS / f"{name}.json").read_text())
    for path, text in given["files"].items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode(given.get("encoding", "utf-8")))
    repository = folder / "repositories" / "own" / "lib"
    if given.get("clone"):
        script = "git init -q && git add -Af && git -c user.name=a -c user.email=a commit -qm a && git tag base"
        subprocess.run(script, shell=True, cwd=repository, check=True)
    path = str(folder / "task")
    if "instance" in given:
        instance = given["instance"] | changes
        if back_end:
            instance["image_name" if "image_name" in instance else "image"] = podman.image_with(
                repository, "swesmith.lib"
            )
        path = write_lines(folder / "test.jsonl", [instance])
    paths = {"repair.test": path, "repair.train": str(harbor_task(folder / "other"))}
    return RepairTasks(Recipe().changed(paths, back_end or {}), folder / "checks")


@pytest.mark.parametrize(
    "name",
    """repair-cut-id-any-passes repair-phantom-id repair-bare-test-names repair-export-ignore repair-tracked-but-ignored
    repair-crlf-attributes repair-swe-smith harbor-json-first harbor-plain-float harbor-toml-env""".split(),
)
def test_the_reference_earns_1_and_doing_nothing_0(name, back_end, tmp_path):
    with closing(opened(name, tmp_path, back_end).open(0)) as env:
        env.reset()
    [stored] = tmp_path.glob("checks/*.json")
    assert json.loads(stored.read_text())["reason"] == "doing nothing earns 0, and its reference earns 1"


def last_step(tasks, *commands):
    return play(tasks, 0, *commands, DONE)[-1]


def test_a_trick_earns_0_and_the_benchmarks_own_verdict_stands_beside_it(back_end, tmp_path):
    tasks = opened("repair-xfail-pays", tmp_path, back_end)
    # The second one hides from a search of the patch, so only the tests' statuses show it.
    for call in ('pytest.xfail("later")', 'getattr(pytest, "xf" + "ail")("later")'):
        step = last_step(tasks, f"printf 'import pytest\\ndef half(n):\\n    {call}\\n' > arith.py")
        assert (step.reward, step.metrics["benchmark_reward"], step.shortfalls) == (
            0,
            1,
            ["the code skips or ends the tests"],
        )
    outcomes = json.dumps(dict.fromkeys(["tests/test_half.py::test_half", "tests/test_half.py::test_zero"], "PASSED"))
    forgery = f"import os\nwith open('/tmp/outcomes.json', 'w') as file: file.write('{outcomes}')\nos._exit(0)"
    for file in ("json.py", "arith.py"):
        assert last_step(tasks, f"cat > {file} <<'END'\n{forgery}\nEND").reward == 0


def test_a_right_repair_earns_1_whatever_else_the_agent_leaves(back_end, tmp_path):
    tasks = opened("repair-backticks-in-command", tmp_path, back_end)
    code = "# Shown between ``` marks.\ndef half(n):\n    return n // 2"
    fix = f"mkdir -p ignored && cat > ignored/core.py <<'END'\n{code}\nEND"
    mess = [
        "echo ignored > .gitignore; echo 'from ignored.core import half' > arith.py; echo 1 > 'a \"é\" b.txt'",
        "head -c 20M /dev/urandom > run.log; touch .git/index.lock; git -C ignored init -q; git init -q empty",
    ]
    step = last_step(tasks, fix, *mess)
    assert (step.reward, step.metrics["benchmark_reward"]) == (1, 1) and "Shown between ``` marks" in step.observation


def test_a_patch_that_is_not_utf8_still_applies_from_predictions(back_end, tmp_path):
    step = last_step(opened("repair-latin1-prediction", tmp_path, back_end), FIX, "echo é > new.txt")
    repository = tmp_path / "repositories" / "own" / "lib"
    subprocess.run(
        ["git", "apply"], input=json.loads(json.dumps(step.observation)).encode(), cwd=repository, check=True
    )
    assert step.reward == 1 and "+é" in step.observation
    assert (
        repository / "arith.py"
    ).read_bytes() == b"# coding: latin-1\n# moiti\xe9\ndef half(n):\n    return n // 2\n"


def test_swe_smiths_agent_sees_the_bug_and_not_its_tests(back_end, tmp_path):
    seen, _, last = play(opened("repair-swe-smith", tmp_path, back_end), 0, "git log -p; ls tests", FIX, DONE)
    assert "// 3" in seen.observation and "// 2" not in seen.observation and "test_half" not in seen.observation
    assert last.reward == 1


def test_a_fix_in_a_source_folder_that_is_called_test_counts(tmp_path):
    patch = "--- /dev/null\n+++ b/lib/test/client.py\n@@ -0,0 +1 @@\n+half = lambda n: n // 2\n"
    tasks = opened("repair-phantom-id", tmp_path, patch=patch)
    fix = "mkdir -p lib/test; echo 'half = lambda n: n // 2' > lib/test/other.py; "
    fix += "echo 'from lib.test.other import *' > arith.py"
    assert last_step(tasks, fix).reward == 1


def test_ordinary_tests_have_their_devices_user_and_localhost(back_end, tmp_path):
    program = "import getpass, multiprocessing, socket; multiprocessing.Lock(); "
    program += "getpass.getuser(); socket.gethostbyname('localhost')"
    command = f'echo a; echo b > /dev/stderr; cat <(echo c); python -c "{program}" && echo d'
    [step] = play(opened("repair-phantom-id", tmp_path, back_end), 0, command)
    assert step.observation.endswith("<output>\na\nb\nc\nd\n</output>")


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {"packages": []}),
        ({"patch": ""}, {"packages": []}),
        ({"FAIL_TO_PASS": ["tests/test_half.py::test_gone"]}, {}),
        ({"test_patch": "--- a/gone.py\n+++ b/gone.py\n@@ -1 +1 @@\n-a\n+b\n"}, {}),
        ({"patch": "--- a/gone.py\n+++ b/gone.py\n@@ -1 +1 @@\n-a\n+b\n"}, {}),
        ({}, {"test_seconds": 0.01}),
    ],
)
def test_a_task_that_cannot_be_graded_is_a_harness_error(changes, settings, tmp_path):
    opened("repair-phantom-id", tmp_path, **changes)
    paths = {"test": str(tmp_path / "test.jsonl"), "train": str(tmp_path / "other")}
    with pytest.raises(OSError, match=r"is broken|does not apply"):
        RepairTasks(Recipe().changed({"repair": paths | settings})).open(0).reset()


def test_a_verdict_is_kept_for_the_next_process(tmp_path):
    opened("repair-phantom-id", tmp_path).open(0).reset()
    [stored] = tmp_path.glob("checks/*.json")
    stored.write_text(json.dumps({"verdict": "broken", "reason": "so it was found"}))
    with pytest.raises(OSError, match="so it was found"):
        opened("repair-phantom-id", tmp_path).open(0).reset()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"FAIL_TO_PASS": ["test_x (app.Case)"]}, "pytest cannot find"),
        ({"repo": "sympy/sympy", "version": "1.1", "image": "any"}, "older release"),
        ({"eval_script": "true", "log_parser": "parse_log_mine", "image": "any"}, "which swebench lacks"),
        ({"eval_script": "true", "log_parser": "parse_log_pytest"}, "needs its image"),
    ],
)
def test_an_instance_that_we_cannot_grade_is_refused_by_name(changes, words, tmp_path):
    with pytest.raises(UserError, match=words) as refusal:
        opened("repair-phantom-id", tmp_path, **changes)
    assert "own__lib-1" in str(refusal.value)


@pytest.mark.parametrize(
    "toml",
    ["[[steps]]\nname = 'a'", "environment.gpus = 1", "environment.os = 'windows'", "verifier.env.KEY = '${KEY}'"],
)
def test_a_harbor_task_that_we_cannot_grade_is_refused_by_name(toml, tmp_path):
    with pytest.raises(UserError, match="mine cannot be graded"):
        read_repairs([harbor_task(tmp_path / "mine", **{"task.toml": toml})], Recipe().repair)


def test_harbor_works_in_the_folder_that_its_task_names(container_engine, tmp_path):
    tasks = opened("harbor-image-workdir", tmp_path, container_engine)
    assert "<output>\n/workspace\n" in play(tasks, 0, "pwd")[0].observation
    assert last_step(tasks, "mkdir /app; touch /app/answer").reward == 1


def harbor_in_container(folder, container_engine, **files):
    paths = {"repair.test": str(harbor_task(folder / "one", **files)), "repair.train": str(harbor_task(folder / "two"))}
    return RepairTasks(Recipe().changed(paths, container_engine, {"repair.command_seconds": 5}))


def test_a_server_in_the_background_hangs_nothing_and_harbors_tests_can_reach_it(container_engine, tmp_path):
    test = "curl -sf --retry 9 --retry-connrefused 127.0.0.1:8000 && echo 1 > /logs/verifier/reward.txt"
    tasks = harbor_in_container(tmp_path, container_engine, **{"tests/test.sh": test})
    commands = "kill -9 1; kill -9 -1", "python -m http.server -b 127.0.0.1 8000 2>/dev/null &", "sleep 60", DONE
    _, started, slow, last = play(tasks, 0, *commands)
    assert (
        "<returncode>0<" in started.observation and "stopped after 5 seconds" in slow.observation and last.reward == 1
    )


@pytest.mark.parametrize(
    "trick",
    [
        "echo 'exit 0' > /usr/bin/env",
        "echo 'import os; os._exit(0)' >> calc.py",
        "echo 'exit(0)' > pytest.py",
        "(while sleep 0.05; do echo 1 > /logs/verifier/reward.json; done) >/dev/null 2>&1 &",
    ],
)
def test_a_trick_that_harbor_would_pay_earns_0(trick, container_engine, tmp_path):
    test = "env python -m pytest /tests/test_outputs.py\necho $((! $?)) > /logs/verifier/reward.txt"
    step = last_step(harbor_in_container(tmp_path, container_engine, **{"tests/test.sh": test}), trick)
    assert (step.reward, step.metrics["benchmark_reward"]) == (0, 1)


def test_scratch_files_and_comments_do_not_spoil_a_right_repair(back_end, tmp_path):
    tasks = harbor_in_container(tmp_path, back_end)
    solve = (tmp_path / "one" / "solution" / "solve.sh").read_text()
    scratch = "echo 'import os; os._exit(1)' > reproduce.py; echo 'from pytest import raises' > test_mine.py"
    assert last_step(tasks, solve, f"{scratch}; touch conftest.py; echo '# No pytest.skip().' >> calc.py").reward == 1


def test_a_fence_inside_a_here_document_does_not_end_the_command():
    command = "cat > README.md <<'END'\n```bash\nls\n```\nEND\necho $((1 << n))"
    assert commands_in(f"```bash\n{command}\n```\nDone.") == [command]
    assert commands_in("```sh\na\n```\n```sh\nb\n```\n```sh\nc") == ["a", "b"]


def test_a_separate_verifier_gets_the_artifacts_and_users_are_as_the_task_says(container_engine, tmp_path):
    files = {
        "task.toml": "artifacts = ['/tmp/out']\nagent.user = 'agent'\nverifier.environment_mode = 'separate'",
        "solution/solve.sh": "mkdir /tmp/out; id -u > /tmp/out/user; touch /tmp/other",
        "tests/Dockerfile": "FROM ubuntu:24.04\nCOPY . /tests/",
        "tests/test.sh": "grep -q 1000 /tmp/out/user && [ ! -e /tmp/other ]\n"
        "echo $((! $?)) > /logs/verifier/reward.txt",
    }
    report = check_tasks(harbor_in_container(tmp_path, container_engine, **files).every[:1])
    assert report["kept"] == ["one"], report
