"""A run on several environments."""

import json
import random
import tomllib
from collections import Counter

import pytest
from helpers import load, ppo_log

import spa_rl
from spa_rl.config.sharing import shareable
from spa_rl.data.renderer import Renderer
from spa_rl.envs.task_pool import TaskPool
from spa_rl.pipeline.rendering import build_prompt, load_renderer
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.experts import gather_experts


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def sums(path, numbers):
    return write(path, [{"question": f"What is {number} plus 1?", "answer": str(number + 1)} for number in numbers])


def task_files(name, folder, train, test):
    tasks = {"train": sums(folder / f"{name}-train.jsonl", train), "test": sums(folder / f"{name}-test.jsonl", test)}
    return {f"environments.{name}.tasks": tasks | {"dev_tasks": 4}}


def test_one_run_mixes_the_shop_with_a_task_file_in_their_shares_and_scores_each(shopper, tmp_path):
    settings = {"algorithm": "grpo", "model.name": str(shopper.folder / "merged"), "ppo.group_size": 2}
    settings |= {"environments.shop.weight": 3, "environments.shop.max_turns": 5, "ppo.staleness": 1}
    settings |= task_files("sums", tmp_path, range(100, 130), range(6)) | {"rollout.history_turns": 2}
    comparison = spa_rl.train(spa_rl.load_recipe(shopper.recipe, settings), tmp_path / "run")

    lines = ppo_log(tmp_path / "run")
    assert [sum(line.get(f"sampled/{name}", 0) for line in lines) for name in ("shop", "sums")] == [36, 12]
    assert {"dev_score/shop", "dev_score/sums", "outcome/shop"} <= lines[-1].keys()
    episodes = spa_rl.read_episodes(tmp_path / "run" / "eval")
    assert Counter(episode.source for episode in episodes) == {"shop": 8, "sums": 6}
    assert max(len(one.turns) for one in episodes) <= 5 and max(len(one.rows) for one in episodes) > 1
    assert {name: own["n_tasks"] for name, own in comparison["by_environment"].items()} == {"shop": 8, "sums": 6}
    report = (tmp_path / "run" / "report.html").read_text()
    assert "shop: score" in report and "sums: score" in report and "Score in sums" in report
    assert load(tmp_path / "run" / "experts" / "stage.json")["summary"]["shop"]["left_out_test"] == 8
    assert spa_rl.train(tmp_path / "run" / "recipe.toml", tmp_path / "run") == comparison


def test_no_environment_trains_on_the_test_tasks_of_another(tmp_path):
    said = [
        {"messages": [{"role": "user", "content": f"What is {number} plus 1?"}, {"role": "assistant", "content": "A"}]}
        for number in (5, 200)
    ]
    settings = task_files("a", tmp_path, range(100, 130), range(10)) | task_files("b", tmp_path, range(40), [77])
    settings["environments.b.sft_data"] = write(tmp_path / "said.jsonl", said)
    run = Run(spa_rl.load_recipe("smoke", settings), tmp_path / "run")
    asked = {run.source.tasks.open(task).reset() for task in run.source.splits.train}
    assert asked and not asked & {f"What is {number} plus 1?" for number in range(10)}
    [expert] = gather_experts(run)[0]
    assert (expert.source, expert.turns[0].observation) == ("b", "What is 200 plus 1?")


def test_each_environment_shows_its_own_rules_and_has_its_own_limit(shop_folder, tmp_path):
    settings = {"environments.shop": {"shop": {"path": str(shop_folder)}, "max_turns": 9}}
    run = Run(spa_rl.load_recipe("smoke", settings | task_files("sums", tmp_path, range(9, 30), [1])), tmp_path)
    shop, question = (run.source.tasks.open(task) for task in run.source.splits.test[:2])
    assert "click[" in shop.preamble[0].content and not question.preamble and not run.source.rules
    assert (shop.max_turns, question.max_turns) == (9, run.recipe.rollout.max_turns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["environments.a.wieght=2"], "Did you mean environments.a.weight?"),
        (["environments.a.ppo.clip=1"], "unknown recipe key"),
        (["environments.a.weight=0"], "greater than 0"),
        (
            ["environments.a.weight=1", "tasks.environment=mine.py:Mine"],
            "give either environments or tasks.environment",
        ),
        (["environments.a.weight=1", "sft.data=mine.jsonl"], "environments.NAME.sft_data"),
        (["environments.shop.weight=1", "environments.b.shop.products=50"], "would each make a shop"),
        (["environments.shop.weight=1", "environments.shpo.weight=2"], "environments.shpo names no tasks"),
        (["shop.protocol=1k", "environments.b.shop.test_tasks=9"], "In environments.b: "),
    ],
)
def test_a_mistake_in_the_mixture_is_named(refused, settings, message):
    assert message in refused("run", "smoke", *settings, "--dry-run")


def test_a_mixed_environments_key_and_code_stay_out_of_what_is_stored_and_shared():
    own = {"environment": "mine.py:Mine", "environment_options": {"api_key": "sk-0123456789abcdefghij"}}
    recipe = spa_rl.load_recipe("smoke", {"environments.mine.tasks": own})
    assert "sk-0123" not in recipe.as_toml()
    shared = tomllib.loads(shareable(recipe)[0])["environments"]["mine"]["tasks"]
    assert shared["environment"] == "name-your-own" and "environment_options" not in shared


def test_a_model_that_moves_into_or_out_of_a_mixture_sees_the_rules_once(shop_folder, qwen3_tokenizer, tmp_path):
    alone = Run(spa_rl.load_recipe("smoke", {"shop.path": str(shop_folder)}), tmp_path)
    mixed = Run(alone.recipe.changed({"environments.shop.weight": 1}), tmp_path)
    for trained, evaluated in ((alone, mixed), (mixed, alone)):
        Renderer(qwen3_tokenizer, build_prompt(trained)).save(tmp_path / "model")
        prompt = load_renderer(evaluated, tmp_path / "model").prompt
        shown = prompt.followed_by(evaluated.source.tasks.open(0).preamble)
        assert [message.content for message in shown].count(alone.source.rules) == 1


def test_an_environments_key_overrides_only_that_key_of_the_recipe():
    mixed = spa_rl.load_recipe("smoke", ["shop.results=3", "environments.shop.shop.title_words=4"])
    own = mixed.changed({"shop.list_actions": True}).for_environment("shop").shop
    assert (own.results, own.title_words, own.list_actions) == (3, 4, True)
    assert tomllib.loads(mixed.as_toml())["environments"]["shop"]["shop"] == {"title_words": 4}


def test_two_environments_cannot_share_the_name_of_a_helper_module(tmp_path, refused):
    settings = []
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "words.py").write_text(f"WORD = {name!r}")
        (tmp_path / name / "game.py").write_text(
            "import words\nclass Game:\n n_tasks = 9\n def __init__(self, task): pass"
        )
        settings.append(f"environments.{name}.tasks.environment={tmp_path / name}/game.py:Game")
    assert "words.py have the same name" in refused("run", "smoke", *settings, "model.name=x", "--dry-run")


def test_exploration_takes_no_task_twice_and_keeps_the_shares_while_it_can():
    pool = TaskPool([range(3), range(100, 200)], [1, 1])
    assert sum(task < 100 for task in pool.draw_distinct(4, random.Random(0))) == 2
    assert sorted(pool.draw_distinct(103, random.Random(0))) == [*range(3), *range(100, 200)]
