"""No test task reaches training, however its question is wrapped or its number differs."""

import json
import random
from pathlib import Path

import pytest

from spa_rl import load_recipe
from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import read_episodes
from spa_rl.envs.wording import QuestionFinder, without_shared_instruction
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import select_experts
from spa_rl.runtime.errors import UserError

QUESTIONS = [f"Ann has {n} apples and buys {n + 7} more. How many has she now?" for n in range(60)]
WRAPPINGS = {
    "verl": '{} Let\'s think step by step and output the final answer after "####".',
    "both sides": "Solve this problem. The last line is the answer.\n\n{}\n\nRemember to box it.",
    "label": "Question: {}\nAnswer:",
    "tags": "Solve this. <question>{}</question>",
    "quotes": 'Solve the problem "{}" and box the answer.',
    "markup": "[INST]**{}**[/INST]",
    "no full stop": "Please solve {}",
    "Chinese": "\u8bf7\u89e3\u7b54\uff1a{}\u8bf7\u628a\u7b54\u6848\u653e\u5728\u6846\u4e2d\u3002",
    "numbered": "Problem {number}: {}",
}
GUESS = """
import random

class Guess:
    n_tasks = 600

    def __init__(self, task, keyed=True):
        rng = random.Random(task)
        self.top = rng.randint(10, 40)
        self.secret = rng.randint(1, self.top)
        if keyed:
            self.task_key = (self.top, self.secret)

    def reset(self):
        return f"It is from 1 to {self.top}."

    def step(self, reply):
        guess = int(reply)
        return "Higher." if guess < self.secret else "Lower.", guess == self.secret, guess == self.secret
"""


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def wrapped(questions, wrapping):
    truth = {"data_source": "math", "reward_model": {"ground_truth": "1"}}
    return [
        {"prompt": [{"role": "user", "content": wrapping.format(one, number=n)}], **truth}
        for n, one in enumerate(questions)
    ]


def dialogue(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def experts_of(run):
    run.path("experts").mkdir()
    return select_experts(run, run.path("experts")), read_episodes(run.path("experts"))


@pytest.mark.parametrize("wrapping", WRAPPINGS.values(), ids=WRAPPINGS)
@pytest.mark.parametrize("wrapped_side", ["test", "train"])
def test_a_question_is_held_out_whatever_instruction_is_around_it(wrapping, wrapped_side, tmp_path):
    sides = {"test": QUESTIONS[:20], "train": QUESTIONS}
    rows = {name: [{"question": one, "answer": "1"} for one in own] for name, own in sides.items()}
    rows[wrapped_side] = wrapped(sides[wrapped_side], wrapping)
    settings = {f"tasks.{name}": write(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()}
    # Both sides may have an instruction only if the held-out side's is made of whole sentences.
    is_apart = wrapping in list(WRAPPINGS.values())[:3]
    forms = ["{}", "Be exact. {} Thanks."] if is_apart else ["{}"]
    dialogues = [dialogue(form.format(one), "1") for one in QUESTIONS for form in forms]
    settings |= {"tasks.dev_tasks": 6, "sft.data": write(tmp_path / "sft.jsonl", dialogues)}
    run = Run(Recipe().changed(settings), tmp_path)
    splits = run.source.splits
    trained = {task - 20 for task in splits.train}
    assert trained == set(range(20, 60)) - {task - 20 for task in splits.dev}
    _, kept = experts_of(run)
    assert {n for n, one in enumerate(QUESTIONS) for episode in kept if one in episode.turns[0].observation} == trained


def test_questions_that_only_look_alike_stay_apart():
    finder = QuestionFinder({0: "Compute 17*23", 1: "2 + 2", 2: "小明有十二个苹果和三个梨和一个桃子。"})
    assert finder.asked_in("Please compute 17*23.") == [0] and finder.asked_in(
        "请回答小明有十二个苹果和三个梨和一个桃子。"
    ) == [2]
    assert finder.asked_in("Compute 17*23+5") == finder.asked_in("Compute 17*231") == finder.asked_in("2 + 2 + 2") == []
    assert without_shared_instruction(["Halve this: 4", "Halve this: 6"]) == ["Halve this: 4", "Halve this: 6"]


@pytest.fixture
def guess(tmp_path):
    (tmp_path / "guess.py").write_text(GUESS)
    settings = {"tasks.environment": f"{tmp_path}/guess.py:Guess", "tasks.test_tasks": 100, "tasks.dev_tasks": 50}
    return lambda **more: Run(Recipe().changed(settings, more), tmp_path)


def game(task):
    rng = random.Random(task)
    return (top := rng.randint(10, 40)), rng.randint(1, top)


@pytest.mark.slow
def test_an_environments_task_key_keeps_its_test_tasks_out_of_training_and_of_sft(guess, tmp_path):
    def played(top, secret):
        steps = [text for number in range(1, secret) for text in (str(number), "Higher.")]
        return dialogue(f"It is from 1 to {top}.", *steps, str(secret + 1), "Lower.", str(secret))

    run = guess(**{"sft.data": write(tmp_path / "sft.jsonl", [played(*game(task)) for task in range(300)])})
    splits = run.source.splits
    held_out = {game(task) for task in splits.test + splits.dev}
    assert splits.train == [task for task in range(150, 600) if game(task) not in held_out] and splits.n_left_out
    counts, _ = experts_of(run)
    assert counts["kept"] == sum(game(task) not in held_out for task in range(300))


def test_an_environment_that_hides_what_its_tasks_differ_in_is_refused_with_the_line_to_add(guess):
    with pytest.raises(UserError, match=r"self\.task_key = "):
        _ = guess(**{"tasks.environment_options.keyed": False}).source.splits
    unchecked = guess(**{"tasks.environment_options.keyed": False, "tasks.check_overlap": False})
    assert unchecked.source.splits.train == list(range(150, 600))


def test_dialogues_that_open_as_test_tasks_do_are_left_out(guess, tmp_path):
    (tmp_path / "guess.py").write_text(GUESS.replace("rng.randint(10, 40)", "task + 10"))
    dialogues = [dialogue(f"It is from 1 to {task + 10}.", "1") for task in range(200)]
    run = guess(**{"tasks.environment_options.keyed": False, "sft.data": write(tmp_path / "sft.jsonl", dialogues)})
    counts, _ = experts_of(run)
    assert (counts["left_out_same_wording"], counts["kept"]) == (150, 50)


def test_a_run_from_before_the_check_keeps_its_splits_when_it_resumes(guess, tmp_path):
    written = guess(**{"tasks.environment_options.keyed": False}).recipe.as_toml()
    (tmp_path / "recipe.toml").write_text(written.replace("check_overlap = true\n", ""))
    assert load_recipe(tmp_path / "recipe.toml").tasks.check_overlap  # With no stage beside it, it starts a new run.
    (tmp_path / "experts").mkdir()
    (tmp_path / "experts" / "stage.json").touch()
    assert Run(load_recipe(tmp_path / "recipe.toml"), Path()).source.splits.train == list(range(150, 600))


def test_the_manuals_sft_refuses_expert_data_that_it_cannot_check(step, shop_folder, smoke_run):
    flags = "--model_name_or_path", smoke_run[0] / "base", "--data_path", shop_folder / "webshop_sft.json"
    assert "needs the shop" in step("sft/train_sft_lora_qwen3.py", *flags, status=2, SPA_SET="model.max_context=2048")
