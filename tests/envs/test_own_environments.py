"""Users' environments that shape their reward, follow Gym, hang or exit."""

import re
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import load, make_worker, play, ppo_log

from spa_rl.cli import main
from spa_rl.config.tasks import TaskConfig
from spa_rl.credit.methods.outcome import outcome as credit_by_outcome
from spa_rl.data.chat_template import Prompt
from spa_rl.data.renderer import Renderer
from spa_rl.envs.custom import CustomTasks
from spa_rl.eval.metrics import compute_metrics
from spa_rl.runtime.errors import UserError


@pytest.fixture
def environment(tmp_path):
    def write(step, waits=False):
        source = f"""import sys, time
class Env:
    n_tasks, waits = 40, {waits}
    def __init__(self, task):
        self.task = task
    def reset(self):
        return f"Task {{self.task}}"
    def step(self, reply):
{textwrap.indent(step, " " * 8)}
"""
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path / 'mine.py'}:Env"

    return write


@pytest.fixture
def episodes_of(model, renderer):
    return lambda name, **limits: play(
        make_worker(model, renderer, CustomTasks(TaskConfig(environment=name, **limits)))
    )


def small_run(smoke_run, name, out, command="run"):
    settings = [f"tasks.environment={name}", "tasks.test_tasks=8", "tasks.dev_tasks=8", "ppo.dev_tasks=2"]
    settings += [f"model.name={smoke_run[0] / 'base'}", "rewards.credit=outcome", "ppo.stored_epochs=0"]
    return [command, "smoke", "--out", str(out), *settings]


@pytest.mark.parametrize(
    ("result", "successes"),
    [
        ("[1.1, 1, sum([0.1] * 10), 0.9][self.task], True", 3),
        ("[0.7, 5, 5, 0][self.task], True, {'success': self.task == 0}", 1),
        ("-3, True, {'is_success': self.task < 2}", 2),
    ],
)
def test_success_is_a_full_reward_or_what_the_environment_says(environment, episodes_of, result, successes):
    metrics = compute_metrics(episodes_of(environment(f"return '', {result}")))
    assert metrics["task_completion_rate"] == metrics["pass_at"]["1"] == successes / 4


@pytest.mark.parametrize(("fourth", "valid"), [("{}", 1), ("{'valid': False}", 0), ("False", 0), ("True", 1)])
def test_gyms_info_does_not_make_a_turn_invalid(environment, episodes_of, fourth, valid):
    episodes = episodes_of(environment(f"return '', 0, True, {fourth}"))
    assert compute_metrics(episodes)["action_anchoring_accuracy"] == valid


RETRYING = """while self.task == 1:
    try:
        time.sleep(1000)
    except Exception:
        pass
return '', 1, True"""


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_that_hangs_is_a_harness_error(environment, episodes_of, waits):
    episodes = episodes_of(environment(RETRYING, waits), step_seconds=0.3)
    assert [episode.outcome for episode in episodes] == [1, None, 1, 1]
    assert episodes[1].ending == "harness_error" and "tasks.step_seconds (0.3)" in episodes[1].error


@pytest.mark.slow
def test_sigterm_stops_a_trainer_whose_step_hangs(environment, smoke_run, tmp_path):
    hanging = "if self.task >= 16:\n    print('hanging', flush=True)\n    time.sleep(1000)\nreturn '', 1, True"
    command = small_run(smoke_run, environment(hanging, waits=True), tmp_path / "run", "ppo")
    with subprocess.Popen([sys.executable, "-m", "spa_rl", *command], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "hanging" in process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            assert process.wait(300) == 130
        finally:
            process.kill()


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_that_exits_is_an_error(environment, smoke_run, tmp_path, refused, waits):
    name = environment("sys.exit()", waits)
    assert "raised SystemExit() in step" in refused("check-env", name)
    assert "raised SystemExit() in step" in refused(*small_run(smoke_run, name, tmp_path / "run"))


def test_a_changed_module_beside_the_environment_outdates_its_results(environment, smoke_run, tmp_path, refused):
    name = environment("import prizes_beside\nreturn '', prizes_beside.PRIZE, True")
    (tmp_path / "prizes_beside.py").write_text("PRIZE = 1\n")
    command = small_run(smoke_run, name, tmp_path / "run", "eval")
    main(command)
    (tmp_path / "unrelated.py").write_text("")
    main(command)
    (tmp_path / "prizes_beside.py").write_text("PRIZE = 0.5\n")
    assert "changed since: the modules beside your code" in refused(*command)


def test_an_environment_sees_the_think_block_that_the_template_opened(environment, model, qwen3_tokenizer, monkeypatch):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    monkeypatch.setattr(qwen3_tokenizer, "chat_template", template + "<|im_start|>assistant\n<think>\n")
    tasks = CustomTasks(TaskConfig(environment=environment("return reply, 0, True")))
    for episode in play(make_worker(model, Renderer(qwen3_tokenizer, Prompt(preamble=[])), tasks)):
        assert episode.last_observation == "<think>\n" + episode.turns[0].reply


@pytest.mark.parametrize(("last", "ending", "outcome"), [(2, "finished", 1.5), (99, "max_turns", 3.0)])
def test_a_reward_on_any_step_is_kept_and_stays_on_its_turn(environment, episodes_of, last, ending, outcome):
    step = f"n = self.n = getattr(self, 'n', 0) + 1\nreturn 'ok', n / 2, n == {last}, {{'metrics': {{'n': n}}}}"
    episodes = episodes_of(environment(step))
    assert {(episode.ending, episode.outcome) for episode in episodes} == {(ending, outcome)}
    assert credit_by_outcome(episodes, None)[0] == [0.5, 1.0, 1.5][:last]
    metrics = compute_metrics(episodes)
    # Rewards that add up to 1 on the way are no success.
    assert (metrics["env/n"], metrics["task_completion_rate"]) == (min(last, 3), ending == "finished")


def test_an_environment_takes_arguments_which_may_decide_its_tasks(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Env:\n    def __init__(self, task, size: int = 5):\n        self.n_tasks, self.rules = size, str(size)"
    )
    plain, larger = (
        CustomTasks(TaskConfig(environment=f"{tmp_path / 'mine.py'}:Env", environment_options=options))
        for options in ({}, {"size": "7"})
    )
    assert (len(plain), len(larger), larger.rules) == (5, 7, "7")
    assert larger.identity["environment"] == plain.identity["environment"] + " size=7"


def test_its_metrics_and_none_of_the_shops_words_are_in_its_results(environment, smoke_run, tmp_path, capsys):
    name = environment("return 'ok', 0.25, False, {'metrics': {'letters': len(reply)}}")
    main([*small_run(smoke_run, name, tmp_path / "run"), "rollout.max_turns=2", "rollout.max_reply_tokens=4"])
    printed = capsys.readouterr().out
    comparison = load(tmp_path / "run" / "comparison.json")
    assert comparison["b"]["avg_reward"] == 0.5 and "ci_low" in comparison["changes"]["env/letters"]
    assert "letters" in printed and "env/letters" in ppo_log(tmp_path / "run")[1]
    assert not re.search("purchase|element|shop", printed + str(comparison), re.IGNORECASE)


@pytest.mark.parametrize("waits", [False, True])
def test_an_episode_keeps_one_thread_so_that_it_can_use_sqlite(environment, episodes_of, waits):
    step = """import sqlite3
self.rows = getattr(self, "rows", None) or sqlite3.connect(":memory:")
return "", self.rows.execute("select 0.25").fetchone()[0], False"""
    with ThreadPoolExecutor(1) as producer:
        episodes = producer.submit(episodes_of, environment(step, waits)).result()
    assert all(len(one.turns) > 1 and one.outcome == 0.25 * len(one.turns) for one in episodes)


def test_a_signal_outside_the_main_thread_is_explained(environment, episodes_of):
    with pytest.raises(UserError, match="each episode runs in a thread of its own"):
        episodes_of(environment("import signal; signal.signal(signal.SIGALRM, print)", waits=True))
