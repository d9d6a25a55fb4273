"""A result is reused only while all that it was made from is unchanged, and a score says what it lacks."""

import csv
import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy
import pytest
from helpers import load, ppo_log

import spa_rl
from spa_rl.cli import main
from spa_rl.config.loading import recipe_names
from spa_rl.data.episode import read_episodes
from spa_rl.eval.formats import as_csv
from spa_rl.eval.statistics import paired_difference
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import gather_experts
from spa_rl.runtime import user_code
from spa_rl.runtime.errors import UserError, run_command

QUIZ = """
from pathlib import Path
from marks import PAY

class Quiz:
    n_tasks = 60

    def __init__(self, task):
        self.task = task

    def reset(self):
        with Path(__file__).with_name("resets").open("a") as log:
            print(self.task, file=log)
        if self.task < int(Path(__file__).with_name("down").read_text()):
            raise ConnectionError("The server is down")
        return f"Question {self.task}?"

    def step(self, reply):
        return "", PAY, True
"""


@pytest.fixture
def evaluate(shopper, tmp_path, monkeypatch):
    (tmp_path / "quiz.py").write_text(QUIZ)
    (tmp_path / "marks.py").write_text("PAY = 0.25")
    (tmp_path / "down").write_text("0")
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = [f"tasks.environment={tmp_path / 'quiz.py'}:Quiz", "tasks.test_tasks=20", "eval.tasks=20"]
    settings += ["eval.timed_episodes=0", "rollout.max_reply_tokens=2"]
    yield lambda out: ["evaluate", str(shopper.folder / "merged"), "smoke", *settings, "--out", str(tmp_path / out)]
    sys.modules.pop("marks", None)


def test_an_edit_to_an_imported_module_outdates_an_evaluation(evaluate, tmp_path, refused):
    main(evaluate("before"))
    (tmp_path / "marks.py").write_text("PAY = 1.0")
    assert "differs in the modules beside your code" in refused(*evaluate("before"))
    main(evaluate("after"))
    assert "cannot be compared: modules is" in refused("compare", tmp_path / "before", tmp_path / "after")


def test_a_rerun_plays_only_the_episodes_that_were_lost(evaluate, tmp_path, refused, capsys):
    (tmp_path / "down").write_text("20")
    assert "All 20 episodes met a harness error" in refused(*evaluate("out")) and not (tmp_path / "out").exists()
    (tmp_path / "down").write_text("15")
    main(evaluate("out"))
    assert "n_tasks 5, n_harness_errors 15" in capsys.readouterr().out
    main(["compare", *[str(tmp_path / "out")] * 2, "--markdown"])
    assert "| Episodes left out, for harness errors | 15 | 15 |" in capsys.readouterr().out
    (tmp_path / "down").write_text("0")
    (tmp_path / "resets").write_text("")
    main(evaluate("out"))
    assert sorted(map(int, (tmp_path / "resets").read_text().split())) == list(range(15))
    assert [load(tmp_path / "out" / "metrics.json")[key] for key in ("n_tasks", "n_harness_errors")] == [20, 0]


@pytest.fixture
def quiz_run(evaluate, tmp_path):
    """The command of a run on the quiz, which starts from a model that is already trained."""
    _, model, recipe, *settings, _, folder = evaluate("run")
    settings += [f"model.name={model}", "model.max_context=512", "algorithm=grpo", "tasks.dev_tasks=4"]
    settings += ["tasks.check_overlap=false"]
    return ["run", recipe, *settings, "ppo.live_rounds=1", "--out", folder]


@pytest.mark.slow
def test_a_repeated_run_plays_the_episodes_that_its_evaluations_lost(quiz_run, tmp_path):
    (tmp_path / "down").write_text("3")
    main(quiz_run)
    trained = (tmp_path / "run" / "ppo" / "stage.json").read_bytes()
    assert load(tmp_path / "run" / "eval" / "metrics.json")["n_harness_errors"] == 3
    (tmp_path / "down").write_text("0")
    main(quiz_run)
    assert load(tmp_path / "run" / "comparison.json")["n_tasks"] == 20
    assert (tmp_path / "run" / "ppo" / "stage.json").read_bytes() == trained


@pytest.mark.slow
def test_an_edit_to_an_imported_module_outdates_an_audit(quiz_run, tmp_path):
    main(quiz_run)
    for pay in (0.25, 1.0):
        (tmp_path / "marks.py").write_text(f"PAY = {pay}")
        sys.modules.pop("marks", None)
        user_code._import.cache_clear()  # As a new process would.
        main(["audit", str(tmp_path / "run"), "--episodes", "2", "--branches", "2"])
        assert {episode.outcome for episode in read_episodes(tmp_path / "run" / "credit_audit")} == {pay}


@pytest.mark.slow
def test_nothing_is_combined_across_an_sft_that_was_redone(shopper, tmp_path, refused):
    run = shutil.copytree(shopper.folder, tmp_path / "run")
    branch = ["ppo", shopper.recipe, "ppo.live_rounds=1", "--from", str(run), "--out", str(tmp_path / "branch")]
    main(branch)
    for command in ("sft", "merge", "eval"):
        main([command, shopper.recipe, "sft.learning_rate=2e-4", "--out", str(run), "--overwrite"])
    adapter = ["evaluate", run / "ppo" / "last", shopper.recipe, "--out", tmp_path / "last"]
    assert "was trained on an earlier" in refused(*adapter)
    assert "before the sft_merged stage was redone" in refused("compare", run / "eval_baseline", run / "eval")
    main(["report", str(run)])
    assert "No verdict: " in (run / "report.html").read_text()
    assert "is finished, but this has changed" in refused("run", *branch[1:])
    assert not (tmp_path / "branch" / "sft").exists()


def test_a_verdict_needs_enough_tasks_and_names_a_loss():
    assert not paired_difference([0] * 8, [1, 1, 1, 1, 1, 0, 0, 1])["uplift"]
    fell = paired_difference([1] * 40, [0] * 10 + [1] * 30)
    assert fell["worse"] and not fell["uplift"]
    rng = numpy.random.default_rng(0)
    clusters = [task % 3 for task in range(21)]
    assert sum(paired_difference(*rng.random((2, 21)).tolist(), clusters)["uplift"] for _ in range(100)) <= 6


@pytest.mark.parametrize("credit", ["graph_value", "istar"])
def test_a_credit_that_compares_episodes_is_refused_with_one_for_each_task(credit, refused):
    assert "Set ppo.group_size" in refused("run", "smoke", "algorithm=ppo", f"rewards.credit={credit}", "--dry-run")


def test_no_estimator_is_fitted_that_could_change_no_advantage(refused):
    assert "rewards.credit=outcome" in refused("run", "smoke", "ppo.advantage=graphgpo", "--dry-run")


@pytest.mark.slow
def test_a_users_loss_gets_the_usual_clip_and_cannot_replace_a_metric(shopper, tmp_path, refused):
    (tmp_path / "mine.py").write_text(
        "import numpy\n"
        "def loss(inputs, clip):\n    return -inputs.logprobs * inputs.advantages, {'outcome': 7, 'clip': clip}\n"
        "def nan(inputs):\n    return inputs.logprobs * float('nan')\n"
        "def scalar(group):\n    return numpy.array(1.0)\n"
    )
    mine = tmp_path / "mine.py"
    line = ppo_log(shopper.train(f"ppo.loss={mine}:loss", "ppo.live_rounds=1"))[-1]
    assert [line["loss/outcome"], line["clip"]] == pytest.approx([7, 0.2]) and line["outcome"] <= 1
    again = ["ppo", shopper.recipe, "ppo.live_rounds=1", "--from", shopper.folder, "--out"]
    assert "No step had a finite loss" in refused(*again, tmp_path / "a", f"ppo.loss={mine}:nan")
    assert "Return a list" in refused(*again, tmp_path / "b", f"ppo.advantage={mine}:scalar")


def test_sft_imitates_sampled_failures_only_when_it_is_told_which_to_keep(shopper):
    def experts(*settings):
        data = f"sft.data={shopper.folder / 'explore' / 'episodes.jsonl'}"
        return gather_experts(Run(spa_rl.load_recipe(shopper.recipe, [data, *settings]), shopper.folder))[0]

    with pytest.raises(UserError, match=r"sft\.min_reward=1"):
        experts()
    explored = read_episodes(shopper.folder / "explore")
    assert len(experts("sft.min_reward=0.5")) == sum(one.outcome >= 0.5 for one in explored) < len(explored)


@pytest.mark.slow
def test_a_dry_run_on_a_machine_with_no_gpu_is_the_same_for_a_file_and_a_name(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in recipe_names():
        (tmp_path / "mine.toml").write_text(f'based_on = "{name}"\n')
        main(["run", "mine.toml", "--dry-run"])
        said = capsys.readouterr().err
        assert "  ppo " in said and ("The recipe is for 4 GPUs" in said or name != "qwen3-8b")


@pytest.mark.parametrize("wrap", [lambda text: shutil.Error([("a", "b", text)]), RuntimeError])
def test_a_full_disk_is_one_message_whoever_wraps_its_error(wrap, capsys):
    def fail():
        raise wrap(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)")

    with pytest.raises(SystemExit):
        run_command(fail)
    assert "The disk is full" in capsys.readouterr().err


def test_a_killed_command_leaves_no_scratch_folder(tmp_path):
    program = (
        "import os, pathlib, sys; from spa_rl.runtime.processes import scratch_folder\n"
        "with scratch_folder(pathlib.Path(sys.argv[1])) as folder: print(folder, flush=True); os.kill(os.getpid(), 9)"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL and str(tmp_path) in ended.stdout
    for _ in range(200):
        time.sleep(0.05 * any(tmp_path.iterdir()))
    assert not any(tmp_path.iterdir())


def test_a_carriage_return_in_a_name_starts_no_row():
    assert list(csv.reader(io.StringIO(as_csv([["a\rb", 1]]), newline=""))) == [["a\rb", "1"]]
