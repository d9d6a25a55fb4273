"""No key is stored or printed, and a shared model runs nothing on its reader's machine."""

import json
import os
import tomllib
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from spa_rl import load_recipe
from spa_rl.config.recipe import Recipe
from spa_rl.config.sharing import shareable
from spa_rl.data.chat_template import Prompt
from spa_rl.pipeline.run import Run
from spa_rl.rollout.endpoint import ChatEndpoint
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.secrets import expand, hide

KEY = "k3y/with+odd-marks99"
ENVIRONMENT = """
class Paid:
    n_tasks = 30

    def __init__(self, task, api_key, secret="elephant"):
        self.task, self.api_key = task, api_key

    def reset(self):
        return f"Task {self.task} has a key of {len(self.api_key)} characters."

    def step(self, reply):
        if self.task == 0:
            raise OSError(f"refused {self.api_key}")
        return "", len(reply) % 2, True
"""


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vllm.arguments", ["--api-key", KEY, "--seed", "1"]),
        ("vllm.arguments", [f"--hf-token={KEY}"]),
        ("vllm.command", ["env", f"HF_TOKEN={KEY}", "vllm", "serve"]),
        ("vllm.urls", ["http://me:hunter2hunter2@host:8000"]),
        ("tasks.environment_options", {"url": f"https://host/v1?key={KEY}&n=1"}),
        ("tasks.environment_options", {"headers": {"Authorization": f"Bearer {KEY}"}}),
        ("vllm.arguments", ["--api-key", "first", KEY]),
        ("vllm.arguments", [f"--api-key {KEY}"]),
        ("tasks.environment_options", {"api_keys": [KEY], "keys": [KEY], "api_key_judge": KEY, "pwd": KEY}),
        ("tasks.environment_options", {"headers": [f"Authorization: Bearer {KEY}", f"X-API-Key: {KEY}"]}),
        (
            "tasks.environment_options",
            {"url": "https://hunter2hunter2@host/v1", "config": json.dumps({"api_key": KEY})},
        ),
        ("tasks.environment_options", {"judge_key": "hunterTwoAndThree"}),
        ("rollout.engine_options", {"judge": "sk-abcdefghijklmnop"}),
    ],
)
def test_a_typed_key_is_moved_to_the_environment_and_still_reaches_its_user(key, value):
    recipe = Recipe().changed({key: value})
    assert not any(secret in recipe.as_toml() for secret in (KEY, "hunter", "sk-abc"))
    section, name = key.split(".")
    assert expand(getattr(getattr(recipe, section), name)) == value


def test_ordinary_options_are_left_as_they_are():
    options = {"secret": "elephant", "eos_token": "<|endoftext|>", "answer_key": "ground_truth", "max_tokens": 5}
    options["rules"] = "Find the password quickly. Password: a word."
    assert Recipe().changed({"tasks.environment_options": options}).tasks.environment_options == options
    assert expand("$${HOME} costs $5") == "${HOME} costs $5"
    with pytest.raises(UserError, match="export NO_SUCH_KEY="):
        expand("${NO_SUCH_KEY}")


@pytest.mark.parametrize("given", [KEY, "${MY_CREDIT}"])
@pytest.mark.slow
def test_no_file_of_a_run_and_no_message_holds_the_key(given, smoke_run, tmp_path, capsys):
    from spa_rl import train

    os.environ["MY_CREDIT"] = KEY
    (tmp_path / "paid.py").write_text(ENVIRONMENT)
    settings = {"algorithm": "grpo", "model.name": str(smoke_run[0] / "base"), "rollout.max_reply_tokens": 2}
    settings |= {"tasks": {"environment": f"{tmp_path}/paid.py:Paid", "test_tasks": 8, "dev_tasks": 4}}
    train(load_recipe("smoke", settings | {"tasks.environment_options.api_key": given}), tmp_path / "run")
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()] and KEY not in "".join(capsys.readouterr())
    assert f"a key of {len(KEY)} characters" in (tmp_path / "run/eval/episodes.jsonl").read_text()


def test_a_key_is_hidden_however_a_server_escapes_it():
    os.environ["OPENAI_API_KEY"] = KEY
    as_json = json.dumps(KEY).replace("/", r"\/").replace("+", r"\u002B")
    for echoed in (KEY, as_json, json.dumps(as_json), repr(as_json), quote(KEY, safe="")):
        assert "marks99" not in hide(f"bad key {echoed}") + str(UserError(echoed))


@pytest.mark.parametrize(
    ("url", "sent"),
    [("https://host.invalid", "paid"), ("http://127.0.0.1:1", "paid"), ("http://host.invalid", "plain")],
)
def test_the_openai_key_goes_over_plain_http_only_to_this_machine(url, sent):
    os.environ.update(OPENAI_API_KEY="paid", SPA_RL_HTTP_API_KEY="plain")
    with closing(ChatEndpoint(url, "model", Prompt(preamble=[]), 1)) as endpoint:
        assert endpoint._client.api_key == sent


def test_a_shared_recipe_runs_no_code_and_lowers_no_guard(tmp_path, smoke_run):
    unsafe = {"tasks.sandbox": "none", "tasks.packages": ["numpy"], "tasks.code_memory_mb": 99_999}
    unsafe |= {"vllm.command": ["sh"], "vllm.tolerance": 9, "shop.tagger": "evil", "repair.image": "evil"}
    unsafe |= {"ppo.advantage": "evil.py:a", "model.family": "evil.py:f", "tasks.rewards": ["a=evil.py:r", "b=maths"]}
    unsafe |= {"tasks.environment": "gymnasium", "tasks.environment_options": {"id": "evil:Env"}}
    text, left_out = shareable(Recipe().changed(unsafe, {"rollout.max_turns": 7, "prompt.system": "Hi"}))
    shared = Recipe.model_validate(tomllib.loads(text))
    assert "evil" not in text and len(left_out) == len(unsafe)
    assert (shared.tasks.sandbox, shared.tasks.code_memory_mb, shared.vllm) == ("bubblewrap", 1024, Recipe().vllm)
    assert (shared.rollout.max_turns, shared.prompt.system) == (7, "Hi")
    with pytest.raises(UserError, match="Name your own"):
        _ = Run(shared, Path()).source.tasks
    assert load_recipe(smoke_run[0] / "merged/recipe.toml") == load_recipe("smoke")
