"""The examples that bring other people's tasks, each through a short real run."""

import json
from pathlib import Path

import pytest
from agent_helpers import write_rows
from uneven_steps import save_tiny_model

import spa_rl
from spa_rl.pipeline.run import Run
from spa_rl.runtime.log import read_log

ROOT = Path(__file__).parents[2]
QUICK = {
    "ppo": {"live_rounds": 1, "episodes_per_round": 6, "batch_size": 6, "group_size": 2, "dev_tasks": 2},
    "eval": {"tasks": 4, "timed_episodes": 0},
    "rollout.max_reply_tokens": 4,
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    save_tiny_model(tmp_path / "model")
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 4096}))
    return {"model.name": str(tmp_path / "model"), "model.max_context": 4096}


@pytest.mark.parametrize("name", ["search/search_qa.py", "suites/suites.py"])
def test_an_example_is_under_40_lines(name):
    assert len((ROOT / "examples" / name).read_text().splitlines()) < 40


def test_the_search_tool_finds_the_answer_in_a_corpus(model, tmp_path):
    corpus = write_rows(tmp_path / "corpus", [{"text": f"Town{n} lies on River{n}."} for n in range(200)])
    rows = [{"question": f"Which river is Town{n} on?", "answer": f"River{n}"} for n in range(200)]
    files = {"corpus": corpus, "questions": write_rows(tmp_path / "questions", rows)}
    settings = QUICK | model | {"tasks.environment_options": files, "prompt.chat_template": "chatml-tools"}
    recipe = spa_rl.load_recipe("examples/search/recipe.toml", settings)
    env = Run(recipe, tmp_path).source.tasks.open(7)
    call = json.dumps({"name": "search", "arguments": {"query": env.reset()}})
    assert "River7." in env.step(f"<tool_call>{call}</tool_call>").observation and env.step("River7").reward == 1
    assert spa_rl.train(recipe, tmp_path / "run")["n_tasks"] == 4


def test_two_suites_are_mixed_in_one_run(model, tmp_path):
    recipe = spa_rl.load_recipe("examples/suites/recipe.toml", QUICK | model | {"environments.arena.max_turns": 2})
    env = Run(recipe, tmp_path).source.tasks.open(0)
    total = eval(env.reset().rpartition(":")[2].strip(" ="))
    assert env.step(f"<answer>{total}</answer>").reward == 1
    assert set(spa_rl.train(recipe, tmp_path / "run")["by_environment"]) == {"reasoning", "arena"}
    last = read_log(tmp_path / "run" / "ppo")[-1]
    assert (last["sampled/reasoning"], last["sampled/arena"]) == (4, 2)
