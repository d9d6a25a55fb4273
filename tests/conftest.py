"""Shared fixtures. Every model, tokenizer and shop here is the real component, at a small size.

torch is imported only by the fixtures that need it, so that `run_all.py` stays quick.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from spa_rl.cli import main
from spa_rl.data.experts import DEMONSTRATIONS_FILE, read_experts
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks

# These files take longest, so they start first. Otherwise one process would finish them while the other is idle.
LONGEST = ("test_tutorial", "test_resume", "test_slurm", "test_ranks", "test_scripts", "test_nodes")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    for item in items:
        if {"smoke_run", "shopper", "adder_run", "unbroken", "data"} & set(item.fixturenames):
            item.add_marker("integration")


def made_once(tmp_path_factory, name, make):
    """Return this process's own copy of a folder that only one of the parallel test processes makes."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    with FileLock(shared / f"{name}.lock"):
        if not (shared / f"{name}.done").exists():
            (shared / name).mkdir(exist_ok=True)
            make(shared / name)
            (shared / f"{name}.done").touch()
    return shutil.copytree(shared / name, tmp_path_factory.mktemp(name), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def unavailable():
    """CI provides everything, so there a skip would hide a test that never ran."""
    return pytest.fail if os.environ.get("SPA_RL_TEST_STRICT") else pytest.skip


@pytest.fixture(scope="session")
def data(unavailable):
    folder = Path(os.environ.get("SPA_RL_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not (folder / "webshop-1k").is_dir():
        unavailable("WebShop's real data is absent. Point SPA_RL_TEST_DATA at it.")
    return folder.resolve()


@pytest.fixture(scope="session")
def spacy_model(unavailable):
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
    return list(read_experts(shop_folder / DEMONSTRATIONS_FILE, tasks.read_dialogue))


@pytest.fixture(scope="session")
def qwen3_tokenizer(experts, tasks):
    """Qwen3's real chat template, and its think tokens, which are added but not special."""
    import trl

    from spa_rl.models.tokenizer import train_tokenizer

    texts = [text for episode in experts[:100] for turn in episode.turns for text in (turn.observation, turn.reply)]
    tokenizer = train_tokenizer(texts, tasks.stock_phrases, 600)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    return tokenizer


@pytest.fixture(scope="session")
def renderer(qwen3_tokenizer):
    from helpers import PREAMBLE

    from spa_rl.data.chat_template import Prompt
    from spa_rl.data.renderer import Renderer

    return Renderer(qwen3_tokenizer, Prompt(preamble=PREAMBLE))


@pytest.fixture
def model(renderer):
    from helpers import untrained_model

    return untrained_model(renderer)


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """The folder and the printed output of `spa-rl run smoke`, in a process of its own."""

    def run(folder):
        command = [sys.executable, "-m", "spa_rl", "run", "smoke", "--out", "run"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        assert result.returncode == 0, result.stderr
        (folder / "printed").write_text(result.stdout)

    folder = made_once(tmp_path_factory, "smoke", run)
    return folder / "run", (folder / "printed").read_text()


@pytest.fixture
def copied_run(smoke_run, tmp_path):
    return shutil.copytree(smoke_run[0], tmp_path / "run")


@pytest.fixture
def refused(capsys):
    """Run a command that must end as a user's mistake does, and return its message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def step(tmp_path, monkeypatch, capsys):
    """Run one of the manual's Python commands in an empty folder, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SPA_") and not name.startswith("SPA_RL_")]:
        monkeypatch.delenv(name)

    def run(script, *flags, status=0, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [script, *map(str, flags)])
            for name, value in variables.items():
                patch.setenv(name, str(value))
            try:
                runpy.run_path(str(Path(__file__).parents[1] / script), run_name="__main__")
                ended = 0
            except SystemExit as stop:
                ended = stop.code
        printed = "".join(capsys.readouterr())
        assert ended == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def shopper(tmp_path_factory):
    """A finished run of a model that really buys, and a function that trains it anew under other settings."""
    recipe = str(Path(__file__).with_name("shopper.toml"))
    folder = made_once(tmp_path_factory, "shopper", lambda out: main(["run", recipe, "--out", str(out)]))

    def train(*overrides):
        copy = shutil.copytree(folder, tmp_path_factory.mktemp("variant") / "run")
        main(["ppo", recipe, "--out", str(copy), "--overwrite", *overrides])
        return copy

    return SimpleNamespace(recipe=recipe, folder=folder, train=train)


@pytest.fixture(scope="session")
def adder_run(tmp_path_factory):
    """The folder of a finished run, in which an agent program adds by a tool, with a tiny model."""
    import agent_helpers

    import spa_rl

    def run(folder):
        spa_rl.train(spa_rl.load_recipe("smoke", agent_helpers.write_sums(folder)), folder / "run")

    return made_once(tmp_path_factory, "adder", run) / "run"
