"""Shared fixtures. Every model, tokenizer and shop here is the real component, at a small size."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from helpers import PREAMBLE
from transformers import Qwen3ForCausalLM

from spa_rl.chat import Prompt, Renderer
from spa_rl.cli import main
from spa_rl.config import PretrainSettings
from spa_rl.envs.webshop.generator import DEMONSTRATIONS_FILE
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.formats.experts import read_experts
from spa_rl.pretrain.stage import tiny_config
from spa_rl.pretrain.tokenizer import train_tokenizer


def unavailable(reason):
    """CI provides everything, so there a skip would hide a test that never ran."""
    (pytest.fail if os.environ.get("SPA_RL_TEST_STRICT") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("SPA_RL_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not (folder / "webshop-1k").is_dir():
        unavailable("WebShop's real data is absent. Point SPA_RL_TEST_DATA at it.")
    return folder


@pytest.fixture(scope="session")
def spacy_model():
    def find(name):
        import spacy

        if not spacy.util.is_package(name):
            unavailable(f"The spaCy model is absent. Run `python -m spacy download {name}`.")
        return name

    return find


@pytest.fixture(scope="session")
def real_shop_folders(data, spacy_model, tmp_path_factory):
    folders = {goals: tmp_path_factory.mktemp(goals) for goals in ("synthetic", "human")}
    tagger = spacy_model("en_core_web_sm")
    for goals, folder in folders.items():
        main(["shop", "import", str(data / "webshop-1k"), "--out", str(folder), "--goals", goals, "--tagger", tagger])
    return folders


@pytest.fixture(scope="session")
def shop_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    main(["shop", "generate", "--out", str(folder), "--products", "60"])
    return folder


@pytest.fixture(scope="session")
def shop(shop_folder):
    return Shop(shop_folder)


@pytest.fixture(scope="session")
def tasks(shop):
    return WebShopTasks(shop)


@pytest.fixture(scope="session")
def experts(shop_folder, tasks):
    return list(read_experts(shop_folder / DEMONSTRATIONS_FILE, tasks))


@pytest.fixture(scope="session")
def qwen3_tokenizer(experts, tasks):
    """Qwen3's real chat template, and its think tokens, which are added but not special."""
    texts = [text for episode in experts[:100] for turn in episode.turns for text in (turn.observation, turn.reply)]
    tokenizer = train_tokenizer(texts, tasks.stock_phrases, 600)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    return tokenizer


@pytest.fixture(scope="session")
def renderer(qwen3_tokenizer):
    return Renderer(qwen3_tokenizer, Prompt(preamble=PREAMBLE))


@pytest.fixture
def model(renderer):
    """Untrained, with grouped key heads as in Qwen3-8B, and weights large enough for context to matter."""
    config = tiny_config(PretrainSettings(hidden_size=32), renderer, 2048)
    config.num_key_value_heads, config.initializer_range = 2, 0.2
    torch.manual_seed(0)
    return Qwen3ForCausalLM(config)


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """The folder and the printed output of `spa-rl run smoke`, in a process of its own."""
    folder = tmp_path_factory.mktemp("smoke")
    command = [sys.executable, "-m", "spa_rl", "run", "smoke", "--out", str(folder)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout


@pytest.fixture
def refused(capsys):
    """Run a command that must end as a user's mistake does, and return its message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run
