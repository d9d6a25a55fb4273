"""Users' reward functions, as each framework's users write them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from spa_rl.cli import main
from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import read_task

VERL = {"data_source": "capitals", "prompt": "Of Peru?", "reward_model": {"ground_truth": "Lima"}}
VERL["extra_info"] = {"worth": 0.5}
TRL = {"prompt": "Of Peru?", "answer": "Lima", "worth": 0.5}
CHAT = {"prompt": [{"role": "user", "content": "Of Peru?"}], "solution": "Lima"}


@pytest.fixture
def command(tmp_path):
    """The arguments of `spa-rl grade`, for a right reply and a wrong one."""

    def make(source, record=VERL):
        (tmp_path / "mine.py").write_text(source)
        rows = (json.dumps(record | {"reply": reply}) for reply in ("Lima", "Quito I think"))
        (tmp_path / "tasks").write_text("\n".join(rows))
        return ["grade", *[str(tmp_path / "tasks")] * 2, f"tasks.rewards=*={tmp_path}/mine.py:score"]

    return make


STYLES = {
    "verl, passing kwargs on": """
def strict(data_source, solution_str, ground_truth, extra_info):
    print("noise")
    return extra_info["worth"] * (solution_str == ground_truth)
def score(solution_str, **kwargs):
    return strict(solution_str=solution_str, **kwargs)""",
    "verl, in batches": """
def score(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": extra["worth"] * (a == b)} for a, b, extra in zip(solution_strs, ground_truths, extra_infos)]""",
    "async, with one loop": """
import asyncio
loops = set()
async def score(**kwargs):
    loops.add(asyncio.get_running_loop())
    return (kwargs["reply"] == kwargs["ground_truth"]) / 2 + len(loops) - 1""",
    "async, with signals": """
import signal
async def score(reply, ground_truth):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return (reply == ground_truth) / 2""",
    "EasyR1, in batches": """
def score(reward_inputs, weight=0.5):
    return [{"overall": weight * (one["response"] == one["ground_truth"])} for one in reward_inputs]""",
    "TRL": """
def score(prompts, completions, answer, **kwargs):
    assert prompts == ["Of Peru?"]
    return [worth * (a == b) for a, b, worth in zip(completions, answer, kwargs["worth"])]""",
    "TRL, with messages": """
def score(completions, solution, **kwargs):
    return [(said[0]["content"] == right) / 2 for said, right in zip(completions, solution)]""",
    "OpenRLHF": """
import numpy
def score(queries, prompts, labels):
    return {"rewards": numpy.array([q == p + label for q, p, label in zip(queries, prompts, labels)]) / 2}""",
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_each_framework_s_function_gets_what_it_expects(style, command, capfd):
    main(command(STYLES[style], {"TRL": TRL, "TRL, with messages": CHAT}.get(style, VERL)))
    assert capfd.readouterr().out == "0.5\n0.0\n"


def test_response_length_is_in_tokens_or_else_says_so(command, renderer, model, tmp_path, capsys):
    arguments = command("def score(reward_input):\n    return reward_input['response_length']")
    main(arguments)
    printed, warned = capsys.readouterr()
    assert printed == "1.0\n3.0\n" and "lengths in words" in warned
    model.config.save_pretrained(tmp_path / "model")
    renderer.tokenizer.save_pretrained(tmp_path / "model")
    main([*arguments, f"model.name={tmp_path / 'model'}"])
    printed, warned = capsys.readouterr()
    assert float(printed.split()[1]) == len(renderer.tokenizer.tokenize("Quito I think")) > 3 and not warned


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(reply):\n    raise SystemExit", "raised SystemExit() on task 0"),
        ("def score(response, target):\n    return 1", "takes response, which task 0"),
        ("def score(completions):\n    return [1, 1]", "Return a list with a number for each reply"),
    ],
)
def test_a_function_that_cannot_give_a_reward_is_named(source, message, command, refused):
    assert message in refused(*command(source))


FRAGILE = """
import os, signal, time
def score(reply):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if reply == "hang":
        time.sleep(30)
    if reply == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()
"""


def test_a_reward_may_use_signals_from_any_thread_and_is_replaced_if_it_hangs_or_dies(tmp_path):
    (tmp_path / "mine.py").write_text(FRAGILE)
    grader = Grader([read_task(VERL)], TaskConfig(rewards=f"*={tmp_path}/mine.py:score", step_seconds=2))
    with ThreadPoolExecutor(4) as threads:
        (process,) = {grade.reward for grade in threads.map(grader.grade, [0] * 8, ["fine"] * 8)}
    with pytest.raises(TimeoutError, match=r"mine.py:score took longer than tasks.step_seconds"):
        grader.grade(0, "hang")
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)
    with pytest.raises(OSError, match="ended with status -9"):
        grader.grade(0, "die")
    assert grader.grade(0, "fine").reward > 0
