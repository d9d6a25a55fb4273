"""The teacher of distillation, which gives its log-probability for each token that the student has sampled."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

import httpx
import torch
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from spa_rl.config.recipe import Recipe
from spa_rl.credit.policies import reply_logprobs
from spa_rl.data.episode import Episode, rows_of
from spa_rl.data.renderer import Renderer
from spa_rl.models.hubs import fetch_model
from spa_rl.models.loading import load_language_model
from spa_rl.models.policy import Policy
from spa_rl.optim.optimizer import Optimizer
from spa_rl.rollout.engines.vllm.servers import Server
from spa_rl.runtime import ranks
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import is_passing_failure

# It takes episodes, and returns the log-probabilities by episode, turn and token.
Teacher = Callable[[Sequence[Episode]], list[list[list[float]]]]

_TOKENS_TO_COMPARE = 2000
_USE_SFT = "To learn from it, train by SFT on its episodes, as docs/baselines.md shows under 'Another vocabulary'."


def open_teacher(recipe: Recipe, renderer: Renderer, policy: Policy, optimizer: Optimizer) -> Teacher:
    """Every rank makes the same calls, and gets the same results."""
    budget = recipe.ppo.micro_batch_tokens
    name = recipe.teacher.model
    assert name
    if name == "self":

        def with_hints(episodes: Sequence[Episode]) -> list[list[list[float]]]:
            hinted = [renderer.tokenize(_with_hint(episode), recipe.rollout.history_turns) for episode in episodes]
            return reply_logprobs(policy.language_model, hinted, budget, optimizer.read)

        return with_hints
    ranks.run_on_rank_zero(lambda: check_teacher(recipe, renderer.tokenizer))
    if recipe.teacher.is_server:
        return lambda episodes: ranks.run_on_rank_zero(lambda: _ask_server(recipe, episodes))
    ranks.run_on_rank_zero(lambda: fetch_model(name))  # One download.
    model = load_language_model(fetch_model(name), recipe.model)
    return torch.no_grad()(partial(reply_logprobs, model, micro_batch_tokens=budget, map_gather=ranks.map_gather))


def check_teacher(recipe: Recipe, student: PreTrainedTokenizerBase) -> None:
    """Refuse a teacher that would read the student's token ids as other text."""
    name = recipe.teacher.model
    if not name or name == "self":
        return
    if recipe.teacher.is_server:
        token_ids = random.Random(0).choices(range(len(student)), k=_TOKENS_TO_COMPARE)
        token_ids += sorted(student.added_tokens_decoder)
        with closing(Server(name, recipe.vllm)) as server:
            if not server.check_health():
                raise UserError(f"The teacher at {server.url} does not answer. Start vLLM there. {_USE_SFT}")
            response = server.post("/detokenize", {"tokens": token_ids})
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise UserError(f"The teacher at {server.url} answered {response.status_code}. Set VLLM_API_KEY.")
        is_same = response.is_success and response.json()["prompt"] == student.decode(token_ids)
    else:
        folder = fetch_model(name, weights=False)
        if not (folder / "tokenizer_config.json").is_file():
            raise UserError(
                f"The teacher {name} has no tokenizer. Name a whole model, such as a run's folder `merged`."
            )
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab()
        is_same = student.get_vocab().items() <= theirs.items()
    if not is_same:
        raise UserError(
            f"The teacher {name} has a different vocabulary from the student, "
            f"so it cannot score the student's tokens. {_USE_SFT}"
        )


def _with_hint(episode: Episode) -> Episode:
    if not episode.hint:
        raise UserError(
            f"teacher.model=self shows the policy a hint, and task {episode.task} gave none. "
            "Give your environment a text attribute `hint`, or your task file a column `hint`."
        )
    first, *later = episode.turns
    return episode.changed(turns=[first.changed(observation=f"{first.observation}\n\nHint: {episode.hint}"), *later])


def _ask_server(recipe: Recipe, episodes: Sequence[Episode]) -> list[list[list[float]]]:
    if any(episode.images for episode in episodes):
        raise UserError("A teacher on a server cannot be shown images. Name the teacher's folder in teacher.model.")
    if odd := {episode.temperature for episode in episodes} - {0, 1}:
        raise UserError(
            f"A server scores tokens at temperature 1, and these were sampled at {min(odd):g}. "
            "Set ppo.temperature=1 and explore.temperature=1, or name the teacher's folder."
        )
    assert recipe.teacher.model
    server = Server(recipe.teacher.model, recipe.vllm)
    with closing(server), ThreadPoolExecutor(recipe.vllm.episodes_per_server) as threads:
        by_row = list(threads.map(partial(_score_row, server, recipe.vllm.patience_seconds), rows_of(episodes)))
    logprobs = chain.from_iterable(by_row)
    return [[list(islice(logprobs, len(turn.reply_ids))) for turn in episode.turns] for episode in episodes]


def _score_row(server: Server, patience_seconds: float, row: Episode) -> list[float]:
    token_ids = row.token_ids

    def ask() -> Any:
        response = server.post("/v1/completions", {"prompt": token_ids, "max_tokens": 1, "prompt_logprobs": 0})
        if is_passing_failure(response):
            response.raise_for_status()
        if not response.is_success:
            raise UserError(
                f"The teacher at {server.url} refused an episode of {len(token_ids)} tokens: {response.text:.300}. "
                "Its --max-model-len must be larger than model.max_context."
            )
        return response.json()["choices"][0]["prompt_logprobs"]

    attempts = Retrying(
        retry=retry_if_exception_type(httpx.HTTPError),
        wait=wait_exponential(0.25, max=8),
        stop=stop_after_delay(patience_seconds),
        reraise=True,
    )
    try:
        scored = attempts(ask)
    except httpx.HTTPError as error:
        raise UserError(f"The teacher at {server.url} failed ({error!r}). The same command continues.") from error
    return [scored[at][str(token_ids[at])]["logprob"] for span in row.reply_spans for at in span]
