"""Task files in the layouts that people have, as `grade`, `data check`, `data convert` and a run read them."""

import json

import pytest

from spa_rl.cli import main
from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.verifiable.task_files import read_tasks
from spa_rl.envs.verifiable.tasks import VerifiableTasks

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Half of 10?"}]
DIALOGUE = [CHAT[1], {"role": "assistant", "content": "5"}]
VERL = {"data_source": "math", "reward_model": {"ground_truth": "5"}}
ASKS_FOR_A_BOX = "Half of 10?\nWork step by step, and end with the answer in \\boxed{}."


@pytest.fixture
def write(tmp_path):
    def run(*records):
        (tmp_path / "tasks").write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / "tasks"

    return run


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Half of 10?", "answer": 5}, ["Half of 10?"]),
        ({"prompt": CHAT, "label": "5"}, ["Be brief.", "Half of 10?"]),
        ({"messages": CHAT, "ground_truth": "5"}, ["Be brief.", "Half of 10?"]),
        ({"problem": "Half of 10?", "solution": "#### Idea\nHalve: $\\boxed{5}$.", "level": 1}, [ASKS_FOR_A_BOX]),
        (VERL | {"prompt": json.dumps(CHAT, indent=1)}, ["Be brief.", "Half of 10?"]),
        (VERL | {"prompt": str(CHAT), "reward_model": '{"ground_truth": "5"}'}, ["Be brief.", "Half of 10?"]),
    ],
    ids=["TRL", "OpenRLHF", "messages", "MATH", "messages as JSON", "as pandas writes them"],
)
def test_a_layout_is_read_and_graded(record, prompt, write, capsys):
    path = write(record | {"reply": "\\boxed{5}"}, record | {"reply": "\\boxed{6}"})
    assert [said.content for said in read_tasks([path])[0].prompt] == prompt
    main(["grade", str(path), str(path)])
    printed, said = capsys.readouterr()
    assert printed == "1.0\n0.0\n" and said == "Reply 2 earned 0: wrong answer: it says `6`, and not `5`\n"


def test_a_question_that_opens_with_json_is_text_and_broken_messages_are_refused(write, refused):
    assert read_tasks([write(VERL | {"prompt": '[{"a": 5}]'})])[0].prompt[0].content == '[{"a": 5}]'
    assert "neither valid JSON" in refused("data", "check", write(VERL | {"prompt": json.dumps(CHAT)[:-5]}))


def test_a_recipe_names_the_columns(write, tmp_path, refused, capsys):
    path = write({"query": "Half of 10?", "target": "5", "answer": "B"})
    named = {"prompt_column": "query", "answer_column": "target"}
    tasks = VerifiableTasks(TaskConfig(train=[path], test=[path], **named), False)
    assert tasks.open(0).reset() == "Half of 10?" and tasks.open(0).step("#### 5").reward == 1
    assert named.items() <= tasks.identity.items()

    assert "It has query, target, answer. tasks.prompt_column" in refused("data", "check", path)
    assert "it has no gold, which tasks.answer_column" in refused("data", "check", path, "tasks.answer_column=gold")
    main(["data", "check", str(path), *(f"tasks.{key}={name}" for key, name in named.items())])
    assert "tasks 1" in capsys.readouterr().out

    out = tmp_path / "out.parquet"
    main(["data", "convert", str(path), "--out", str(out), "--prompt-column", "query", "--answer-column", "target"])
    converted = VerifiableTasks(TaskConfig(train=[out], test=[out]), False)
    assert converted.identity == {"test_set": tasks.identity["test_set"], "reward": "maths, format error 0"}


@pytest.mark.parametrize(
    ("record", "tasks", "episodes"),
    [
        ({"question": "Half of 10?", "answer": "5", "conversations": DIALOGUE}, 1, 1),
        ({"question": "Half of 10?", "answer": "5", "messages": CHAT}, 1, 0),
        (VERL | {"prompt": CHAT, "response": ["5"], "reward": [1]}, 1, 0),
        ({"prompt": "Half of 10?", "messages": DIALOGUE}, 0, 1),
    ],
)
def test_check_counts_a_record_as_all_that_a_run_can_read_it_as(record, tasks, episodes, write, capsys):
    main(["data", "check", str(write(record)), "--json"])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["records"], metrics["tasks"], metrics["episodes"]) == (1, tasks, episodes)


def test_check_and_a_run_find_the_same_bad_records(write, refused, capsys):
    good, unfit = VERL | {"prompt": "Half of 10?"}, VERL | {"prompt": "Halve.", "data_source": "codeforces"}
    path = write(good, unfit, {"question": "?", "answer": float("nan")}, good | {"data_source": "poems"})
    assert "record 2: its ground_truth is unfit for the code reward" in refused("data", "check", path)
    main(["data", "check", str(path), "--skip-bad"])
    printed, warned = capsys.readouterr()
    assert "dropped 2" in printed and "No reward is known for the data_source poems" in warned
    assert len(read_tasks([path], skip_bad=True)) == 2


def test_a_solution_with_no_marked_answer_is_refused(write, refused):
    solution = "We split the ten things into two equal heaps, and each of them then has five."
    path = write({"problem": "Half of 10?", "solution": solution, "reply": "#### 5"})
    assert "is a passage" in refused("grade", path, path)


def test_grade_pays_no_reply_that_is_still_thinking_in_a_block_that_the_template_opened(write, capsys, refused):
    replies = ["It may be \\boxed{5}, unless", "Halve it.\n</think>\n\\boxed{5}", "<think>Halve.</think>\\boxed{5}"]
    files = [str(write(*(VERL | {"prompt": "Half of 10?", "reply": reply} for reply in replies)))] * 2
    main(["grade", *files, "prompt.thinking=true"])
    printed, said = capsys.readouterr()
    assert printed == "0.0\n1.0\n1.0\n" and "its think block is not closed" in said
    assert "add prompt.thinking=true" in refused("grade", *files)
