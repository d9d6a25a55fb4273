"""No container outlives its run, and real benchmarks' scripts run in ours."""

import json
import os
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import podman
import pytest
from launching import isolated, run
from test_repair import play, write_lines

from spa_rl.config.recipe import Recipe
from spa_rl.envs.repair.shell import SUBMIT
from spa_rl.envs.repair.tasks import RepairTasks

IN_FLIGHT = """
import sys
from concurrent.futures import ThreadPoolExecutor
from spa_rl.config.tasks import RepairConfig
from spa_rl.envs.repair.containers import Container, ContainerOptions
def episode(number):
    box = Container(sys.argv[1], RepairConfig(containers="podman"), ContainerOptions(keeps_processes=True))
    box.run("sleep 1000 &", 60)
    print(flush=True)
    box.run("sleep 1000", 1000)
list(ThreadPoolExecutor(64).map(episode, range(int(sys.argv[2]))))
"""


@pytest.mark.parametrize("count", [6, pytest.param(64, marks=pytest.mark.slow)])
def test_a_kill_leaves_no_container(container_engine, count):
    command = [sys.executable, "-c", IN_FLIGHT, podman.BASE, str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        for _ in range(count // 2):  # Some are in a command, and others are still starting.
            assert process.stdout.readline()
        assert len(podman.containers()) >= count // 2
        os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 300
    while podman.containers() and time.monotonic() < deadline:
        time.sleep(0.5)
    assert podman.containers() == []


def download(folder, *requirements):
    run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder), *requirements])


# The release, its packages, the line to break, the test file, the command as in SWE-bench's scripts, and its parser.
REAL = {
    "django": (
        "django==4.2.16",
        ["asgiref", "sqlparse"],
        ("django/utils/text.py", '"w": "9",', '"w": "8",'),
        "tests/utils_tests/test_text.py",
        "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 utils_tests.test_text",
    ),
    "sympy": (
        "sympy==1.12",
        ["mpmath==1.3.0"],
        ("sympy/ntheory/digits.py", "y.reverse()", "y.sort()"),
        "sympy/ntheory/tests/test_digits.py",
        # The release lacks bin/test, which makes this call.
        """python -c "import sympy; sympy.test('ntheory/tests/test_digits', verbose=True, colors=False)" """,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_tasks_from_real_source_are_graded_as_swebench_grades_them(name, container_engine, tmp_path, monkeypatch):
    from swebench.harness.grading import get_eval_report
    from swebench.harness.utils import make_test_spec

    from spa_rl.envs.repair.containers import Container

    release, packages, (module, right, wrong), tests, command = REAL[name]
    download(tmp_path, "--no-deps", "--no-binary", name, release)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    [source] = (tmp_path / "source").iterdir()
    run([sys.executable, "-m", "pip", "install", "--quiet", "--target", str(source / "vendor"), *packages])
    whole = (source / module).read_text()
    assert whole.count(right) == 1
    (source / module).write_text(whole.replace(right, wrong))
    commit = "git -c gc.auto=0 -c maintenance.auto=false -c user.name=a -c user.email=a commit -qm a"
    run(["sh", "-c", f"git init -q && git add -A && {commit}"], cwd=source)
    image = podman.image_with(source, name, "ENV PYTHONPATH=/testbed:/testbed/vendor")
    (source / module).write_text(whole)
    patch = run(["git", "diff"], cwd=source)

    script = ["#!/bin/bash", "set -uxo pipefail", "cd /testbed", f"git checkout HEAD {tests}"]
    script += [": '>>>>> Start Test Output'", command, ": '>>>>> End Test Output'", f"git checkout HEAD {tests}"]
    case = "{0} (utils_tests.test_text.TestUtilsText.{0})" if name == "django" else "{0}"
    failing, passing = ("test_phone2numeric", "test_wrap") if name == "django" else ("test_digits", "test_count_digits")
    instance = {"instance_id": f"{name}__{name}-1", "repo": f"{name}/{name}", "version": "1", "image": image}
    instance |= {"problem_statement": "Mend it.", "patch": patch, "eval_script": "\n".join(script)}
    instance |= {"log_parser": f"parse_log_{name}", "eval_type": "pass_and_fail"}
    instance |= {"FAIL_TO_PASS": json.dumps([case.format(failing)]), "PASS_TO_PASS": json.dumps([case.format(passing)])}
    other = instance | {"instance_id": "other"}
    paths = {
        "repair.test": write_lines(tmp_path / "a", [instance]),
        "repair.train": write_lines(tmp_path / "b", [other]),
    }
    tasks = RepairTasks(Recipe().changed(paths, container_engine))

    logs = []
    usual = Container.run

    def keeping_logs(box, command, *arguments, **options):
        result = usual(box, command, *arguments, **options)
        logs.extend([result.text] * (command == "bash /tmp/eval.sh"))
        return result

    monkeypatch.setattr(Container, "run", keeping_logs)
    for commands, expected in ([], 0), ([f"git apply <<'END'\n{patch}END"], 1):
        step = play(tasks, 0, *commands, f"echo {SUBMIT}")[-1]
        (tmp_path / "log").write_text(logs.pop())
        prediction = {"instance_id": instance["instance_id"], "model_patch": step.observation}
        [report] = get_eval_report(make_test_spec(instance), prediction, tmp_path / "log", True).values()
        assert report["patch_successfully_applied"], (tmp_path / "log").read_text()
        assert step.reward == step.metrics["benchmark_reward"] == report["resolved"] == expected


# Harbor's script fetches uv's installer from astral.sh, and uv fetches pytest. Both come from loopback here.
DOWNLOADS = """
import functools, http.server, os, ssl, subprocess, sys, threading
handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="served")
servers = [http.server.ThreadingHTTPServer(("127.0.0.1", port), handler) for port in (80, 443)]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("key.pem")
servers[1].socket = context.wrap_socket(servers[1].socket, server_side=True)
for server in servers:
    threading.Thread(target=server.serve_forever, daemon=True).start()
with open("report.json", "w") as report:
    subprocess.run(sys.argv[1:], stdout=report, check=True)
"""
INSTALLER = """mkdir -p ~/.local/bin && cd ~/.local/bin
for name in uv uvx; do curl -sfO http://127.0.0.1/$name && chmod +x $name; done
echo 'export PATH=$HOME/.local/bin:$PATH' > env
"""


@pytest.mark.slow
def test_harbors_own_templates_earn_1_with_their_solutions(container_engine, tmp_path):
    served = tmp_path / "served"
    download(tmp_path, "--no-deps", "--ignore-requires-python", "harbor==0.26.0", "uv==0.9.7")
    download(served / "wheels", "pytest==8.4.1", "pytest-json-ctrf==0.3.5")
    for wheel in tmp_path.glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(tmp_path / "unpacked")
    (served / "uv" / "0.9.7").mkdir(parents=True)
    (served / "uv" / "0.9.7" / "install.sh").write_text(INSTALLER.replace("127.0.0.1/", "127.0.0.1/bin/"))
    next(tmp_path.glob("unpacked/uv-*.data/scripts")).rename(served / "bin")
    (served / "bin" / "uv").chmod(0o755)
    run("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -keyout key.pem -out key.pem".split(), cwd=tmp_path)
    (tmp_path / "curlrc").write_text("insecure\nconnect-to = astral.sh:443:127.0.0.1:443\n")
    (tmp_path / "uv.toml").write_text("no-index = true")
    offline = "COPY uv.toml /etc/uv/uv.toml\nENV UV_FIND_LINKS=/wheels UV_PYTHON_DOWNLOADS=never"
    images = {
        podman.ALIASES[1]: f"COPY curlrc /root/.curlrc\n{offline}\nENV UV_FIND_LINKS=http://127.0.0.1/wheels/",
        # An image is built with its dependencies at hand, and has uv's programs where it expects them.
        podman.ALIASES[0]: f"COPY served/wheels /wheels\n{offline}\nENV PATH=/usr/local/bin:/opt/bin:/usr/bin",
        "ghcr.io/astral-sh/uv:0.9.7": "COPY served/bin/uv /uv",
    }
    for name, steps in images.items():
        podman.podman("build", "--tag", name, "--file", "-", tmp_path, input=f"FROM {podman.BASE}\n{steps}")

    template = tmp_path / "unpacked" / "harbor" / "cli" / "template-task"
    for kind, folders in {"shared": ["pytest-tests", "shared-pytest-tests"], "separate": ["pytest-tests"]}.items():
        task = tmp_path / "tasks" / kind
        (task / "tests").mkdir(parents=True)
        run(["cp", "-r", *(str(template / name) for name in ("environment", "solution", "task.toml")), str(task)])
        for folder in folders:
            run(["cp", "-r", f"{template / folder}/.", str(task / "tests")])
        # The template leaves its instruction, its solution and its one test for the author to fill in.
        (task / "instruction.md").write_text("Write /app/hello.")
        append(task / "solution" / "solve.sh", "echo hello > hello")
        append(task / "tests" / "test_outputs.py", "    assert open('/app/hello').read() == 'hello\\n'")
        if kind == "separate":
            toml = (task / "task.toml").read_text().replace("[verifier]", "[verifier]\nenvironment_mode = 'separate'")
            (task / "task.toml").write_text(f"artifacts = ['/app/hello']\n{toml}")
    (tmp_path / "containers.conf").write_text(
        Path(os.environ["CONTAINERS_CONF"]).read_text().replace("[containers]", "[containers]\nnetns = 'host'")
    )
    check = [sys.executable, "-m", "spa_rl", "check-tasks", "tasks", "--json", "repair.containers=podman"]
    variables = {
        "CONTAINERS_CONF": tmp_path / "containers.conf",
        "CONTAINERS_STORAGE_CONF": os.environ["CONTAINERS_STORAGE_CONF"],
    }
    try:
        run(
            isolated(sys.executable, "-c", DOWNLOADS, *check, "repair.verifier_network=host"), cwd=tmp_path, **variables
        )
    finally:
        podman.podman("tag", podman.BASE, *podman.ALIASES)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["kept"] == ["separate", "shared"], report


def append(path, line):
    path.write_text(f"{path.read_text()}\n{line}\n")
