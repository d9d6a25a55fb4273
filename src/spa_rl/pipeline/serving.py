"""`spa-rl serve`: any model behind the APIs that agents were trained through."""

import os
from pathlib import Path
from queue import SimpleQueue

from spa_rl.chat.inbox import Inbox, PendingCall
from spa_rl.chat.server import ChatServer
from spa_rl.config.loading import Overrides, load_for_evaluation, with_overrides
from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.any_model import as_run, enclosing_run
from spa_rl.pipeline.execution import RECIPE_FILE
from spa_rl.pipeline.rendering import load_renderer
from spa_rl.rollout.factory import open_engine
from spa_rl.rollout.serving import answer_calls
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import is_loopback

KEY_VARIABLE = "SPA_RL_SERVE_KEY"
_SHORTEST_KEY = 16
# A model's folder may be a stranger's, so only settings that run no code are taken from its recipe.
_KEPT_SETTINGS = (
    *("model.max_context", "model.precision", "rollout.max_reply_tokens", "rollout.history_turns"),
    *("prompt.system", "prompt.thinking", "eval.temperature", "eval.top_p", "eval.top_k"),
)


def serve(model: str, overrides: Overrides, host: str, port: int) -> None:
    """Serve until the process is interrupted."""
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    is_local = is_loopback(f"http://{f'[{host}]' if ':' in host else host}")
    if (key or not is_local) and len(key or "") < _SHORTEST_KEY:
        raise UserError(
            f"Set {KEY_VARIABLE} to a secret of {_SHORTEST_KEY} characters or more, and give it to each client as its "
            "API key. Only a server on a loopback address may go without one."
        )
    recipe = with_overrides(_settings_of(model), overrides)
    server = ChatServer(host, port)
    calls: SimpleQueue[PendingCall | None] = SimpleQueue()
    address = server.add(Inbox(key, calls.put, {}), for_an_episode=False)
    with as_run(model, recipe, with_tasks=False) as run:
        renderer = load_renderer(run, run.path("merged"))
        with open_engine(recipe, run.path("merged"), run.folder) as engine:
            say(f"Serving {model}. Set OPENAI_BASE_URL={address}/v1 or ANTHROPIC_BASE_URL={address}")
            answer_calls(calls, engine, renderer, recipe)


def _settings_of(model: str) -> Recipe:
    if run := enclosing_run(model):
        trained_with = run.recipe
    elif (Path(model) / RECIPE_FILE).is_file():
        trained_with = load_for_evaluation(Path(model) / RECIPE_FILE)
    else:
        trained_with = Recipe()
    values = trained_with.flat()
    # A model with no saved prompt gets no rules. With no SFT, none is expected to have one.
    return Recipe().changed({key: values[key] for key in _KEPT_SETTINGS}, {"prompt.rules": "", "sft.epochs": 0})
