"""Maths tasks, and a user's own rewards and environments."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import load, summary

from spa_rl.cli import main
from spa_rl.config.tasks import TaskConfig
from spa_rl.data.episode import read_episodes
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import read_task, read_tasks

EQUAL = [("1,000", "$1000.00"), ("1000", "1,000 dollars."), ("0.5", r"\frac{1}{2}"), ("1/2", "0.5"), ("-3", "-3.0")]
EQUAL += [(r"2\sqrt{2}", r"\sqrt{8}"), ("1000", r"\$1{,}000")]
UNEQUAL = [("1000", "1"), ("1,000", "1"), ("3", "-3"), ("0.5", "0.51"), ("2", "2 or 3"), ("2", "2x"), ("18", "")]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def verl(question, truth, source="math", **more):
    prompt = [{"role": "user", "content": question}]
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": truth}} | more


@pytest.fixture
def grades(tmp_path, capsys):
    def run(tasks, replies, *overrides):
        main(["grade", str(tasks), str(write(tmp_path / "replies", [{"reply": one} for one in replies])), *overrides])
        return [float(line) for line in capsys.readouterr().out.split()]

    return run


@pytest.mark.parametrize("name", ["test.jsonl", "test_verl.parquet"])
def test_gsm8ks_own_solutions_score_1_and_0_with_another_answer(name, data, grades):
    solutions = [json.loads(line)["answer"] for line in (data / "gsm8k/test.jsonl").read_text().splitlines()]
    changed = [re.sub(r"#### (.*)", lambda end: f"#### {int(end[1].replace(',', '')) + 1}", one) for one in solutions]
    assert grades(data / "gsm8k" / name, solutions) == [1] * 1319
    assert grades(data / "gsm8k" / name, changed) == [0] * 1319


def test_answers_are_compared_by_value():
    pairs = EQUAL + [pair[::-1] for pair in EQUAL] + UNEQUAL
    grader = Grader([read_task(verl("?", truth)) for truth, _ in pairs], TaskConfig())
    for number, (truth, answer) in enumerate(pairs):
        for reply in (f"So 7.\n#### {answer}\nDone.", rf"#### 7, or rather $\boxed{{{answer}}}$."):
            assert grader.grade(number, reply).reward == (number < 2 * len(EQUAL)), (truth, reply)


def test_a_format_error_has_its_own_reward(tmp_path, grades):
    tasks = write(tmp_path / "tasks", [{"problem": "6 times 7?", "answer": "42"}] * 4)
    replies = ["It is 42.", r"<think>\boxed{42}", r"\boxed{41}", r"\boxed{42}"]
    assert grades(tasks, replies, "tasks.format_reward=-0.5") == [-0.5, -0.5, 0, 1]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_three_schemas_convert_to_one_file(tmp_path, suffix):
    records = [verl("a", "1"), {"problem": "b", "answer": 2}, {"question": "c", "answer": "So.\n#### 3"}]
    files = [write(tmp_path / f"{number}", [record]) for number, record in enumerate(records)]
    main(["data", "convert", *map(str, files), "--out", str(tmp_path / f"all{suffix}")])
    tasks = read_tasks([tmp_path / f"all{suffix}"])
    assert [task.model_dump() for task in tasks] == [task.model_dump() for task in read_tasks(files)]
    assert [(task.data_source, task.reward_model.ground_truth) for task in tasks][1:] == [
        ("math", "2"),
        ("openai/gsm8k", "3"),
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"problem": "<image>How many?", "answer": "2", "images": ["a.png"]}, "its image 1 is not at"),
        (verl([{"type": "image_url", "image_url": "a.png"}], "2"), "a part that is not text"),
        (verl("?", "2", "poems"), "No reward is known for the data_source poems"),
        (verl("?", None), "a maths answer must be text or a number"),
        (verl("?", {"inputs": ["1"], "outputs": []}, "codeforces"), "as many outputs as inputs"),
        ({"problem": "?"}, "record 1: it needs prompt and reward_model"),
    ],
)
def test_an_unfit_task_is_refused(record, message, tmp_path, refused):
    assert message in refused(
        "grade", write(tmp_path / "tasks", [record]), write(tmp_path / "replies", [{"reply": ""}])
    )


REWARDS = """
def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str) / int(ground_truth)}
def easyr1(reward_input):
    return {"overall": float(reward_input["response"] == "ab")}
def raises(reply):
    return 1 / 0
def silent(reply):
    pass
def nan(reply):
    return float("nan")
"""


def test_a_users_reward_is_chosen_by_source_and_named_when_it_fails(tmp_path, grades, refused):
    (tmp_path / "mine.py").write_text(REWARDS)
    tasks = write(tmp_path / "tasks", [verl("Sum?", "8"), verl("Rhyme?", "8", "poems/short")])
    for name, reward in (("verl", 0.25), ("easyr1", 1)):
        assert grades(tasks, ["#### 8", "ab"], f"tasks.rewards=poems/*={tmp_path}/mine.py:{name}") == [1, reward]
    for name, complaint in (
        ("raises", "raised ZeroDivisionError"),
        ("silent", "returned None"),
        ("nan", "returned nan"),
    ):
        message = refused("grade", tasks, tmp_path / "replies", f"tasks.rewards=poems/*={tmp_path}/mine.py:{name}")
        assert f"mine.py:{name} {complaint}" in message and "task 1 (poems/short: 'Rhyme?')" in message


@pytest.mark.slow
def test_ppo_grpo_and_gspo_each_improve_a_tiny_model_on_a_generated_task(tmp_path):
    """The demonstrations give the first digit more often than the last, which is the one asked for."""
    rng = random.Random(0)
    questions = [f"Last of {a} {b} {c}?" for a in range(10) for b in range(10) for c in range(10)]
    rng.shuffle(questions)
    tasks = [verl(text, text[-2], ("math/odd", "math/even")[number % 2]) for number, text in enumerate(questions)]
    shown = [
        {
            "messages": [
                *task["prompt"],
                {"role": "assistant", "content": f"#### {text[-2 if rng.random() < 0.3 else -6]}"},
            ]
        }
        for task, text in zip(tasks, questions, strict=True)
    ]
    (tmp_path / "recipe.toml").write_text(f"""
algorithm = "spa"
tasks.train = "{write(tmp_path / "train", tasks[200:])}"
tasks.test = "{write(tmp_path / "test", tasks[:200])}"
tasks.dev_tasks = 50
pretrain = {{ copy_steps = 0, steps = 300, hidden_size = 48, heads = 2, batch_size = 32, page_weight = 0 }}
sft = {{ data = "{write(tmp_path / "shown", shown)}", epochs = 1, max_episodes = 16 }}
rollout = {{ max_reply_tokens = 8, batch_size = 64 }}
rewards = {{ credit = "outcome", grounding_weight = 0 }}
ppo = {{ advantage = "gae", stored_epochs = 0, live_rounds = 10, learning_rate = 2e-3, dev_every = 5 }}
""")
    (tmp_path / "study.toml").write_text(f"""
recipe = "{tmp_path / "recipe.toml"}"
seeds = [0]
variants.ppo.settings.ppo = {{ advantage = "gae" }}
variants.grpo.settings.ppo = {{ advantage = "grpo" }}
variants.gspo.settings.ppo = {{ advantage = "grpo", loss = "gspo" }}
""")
    main(["study", str(tmp_path / "study.toml"), "--out", str(tmp_path)])
    results = load(tmp_path / "study.json")
    gains = {name: variant["runs"][0]["gain"] for name, variant in results["variants"].items()}
    print(results["baseline"]["avg_reward"], gains)
    assert len(gains) == 3 and all(gain["ci_low"] > 0 for gain in gains.values())
    assert [source["n_tasks"] for source in results["baseline"]["by_source"].values()] == [100, 100]
    assert summary(tmp_path / "shared", "experts")["kept"] == 750


@pytest.fixture
def named_model(model, renderer, tmp_path):
    model.save_pretrained(tmp_path / "model")
    renderer.tokenizer.save_pretrained(tmp_path / "model")
    return f"model.name={tmp_path / 'model'}"


SHORT = (
    "ppo.live_rounds=1 ppo.episodes_per_round=8 ppo.batch_size=8 rollout.max_reply_tokens=3 tasks.dev_tasks=2".split()
)


@pytest.mark.parametrize("recipe", ["gsm8k-ppo", "gsm8k-grpo", "gsm8k-gspo"])
@pytest.mark.slow
def test_the_gsm8k_recipes_skip_what_they_do_not_need(recipe, named_model, renderer, tmp_path, capsys):
    tasks = [verl(f"{number} + 1?", str(number + 1)) for number in range(12)]
    tasks[0]["prompt"].insert(0, {"role": "system", "content": "Count."})
    files = f"tasks.test={write(tmp_path / 'test', tasks[:2])}", f"tasks.train={write(tmp_path / 'train', tasks[1:])}"
    main(["run", recipe, "--out", str(tmp_path / "run"), named_model, *files, *SHORT])
    assert {path.name for path in (tmp_path / "run").iterdir() if path.is_dir()} == {
        "eval_baseline",
        "ppo",
        "merged",
        "eval",
    }
    printed, warned = capsys.readouterr()
    assert "pass@1" in printed and "cut off" in printed and "1 training tasks ask the same" in warned
    assert renderer.tokenizer.decode(read_episodes(tmp_path / "run" / "eval")[0].turns[0].context_ids) == (
        "<|im_start|>system\nCount.<|im_end|>\n<|im_start|>user\n0 + 1?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@pytest.fixture
def example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "environments.md").read_text(encoding="utf-8")
    for language, name in (("python", "guess.py"), ("toml", "guess.toml")):
        (tmp_path / name).write_text(re.search(rf"```{language}\n(# {name}\n.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    return tmp_path / "guess.py"


@pytest.mark.slow
def test_the_example_in_the_docs_passes_the_checker_and_trains(example, named_model, capsys):
    main(["check-env", "guess.py:Guess"])
    assert "kept to the protocol" in capsys.readouterr().out
    main(["run", "guess.toml", named_model, *SHORT, "tasks.test_tasks=3", "model.max_context=2048"])
    episodes = read_episodes(Path("runs/guess/eval"))
    assert [len(episode.turns) for episode in episodes] == [6] * 3 and Path("runs/guess/report.html").is_file()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("n_tasks = None", "needs n_tasks"),
        ("def reset(self): return 5", "as the observation of reset"),
        ("def reset(self): return str(random.random())", "different results for the same replies"),
        ("def step(self, reply): return 'ok'", "Return (observation, reward, done)"),
        ("def step(self, reply): return 'ok', 'good', True", "as a reward"),
        ("def step(self, reply): return 'ok', 0, False, {'metrics': {'a': 'b'}}", "as its metrics"),
        ("def step(self, reply): return 'ok', int(reply), True", "on task 0, raised ValueError"),
    ],
)
def test_the_checker_names_what_an_environment_does_wrong(example, refused, change, message):
    example.write_text(f"{example.read_text()}\nclass Broken(Guess):\n    {change}\n")
    assert message in refused("check-env", "guess.py:Broken")


@pytest.mark.slow
def test_the_trainers_the_rollout_loop_and_the_report_import_nothing_from_the_shop():
    modules = "pipeline.runner study.runner credit.methods.progress".split()
    program = "".join(f"import spa_rl.{name}\n" for name in modules) + "import sys; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "spa_rl.rollout.worker" in imported and "webshop" not in imported
