"""Four ways to play the workload. Each returns, for each episode, its turns as they were sampled."""

from dataclasses import replace
from unittest.mock import patch

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.episode import Episode
from spa_rl.envs.grounding import well_formed
from spa_rl.envs.protocol import Step
from spa_rl.rollout.attempt import Attempt
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.worker import RolloutWorker, in_task_order, new_episodes
from speed.workload import CONTEXT, Workload

AT_ONCE = 32
_SAMPLING = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "pad_token_id": 0}


class _Replay:
    source, preamble, state = None, (), ""

    def __init__(self, episode: Episode) -> None:
        self._pages = (turn.observation for turn in episode.turns)

    def reset(self) -> str:
        return next(self._pages)

    def step(self, reply: str) -> Step:
        page = next(self._pages, None)
        return Step(page or "", well_formed(reply), len(reply) % 2, page is None)

    def close(self) -> None:
        pass


def ours(work: Workload) -> list[Episode]:
    class Tasks:
        waits = False

        def open(self, task: int) -> _Replay:
            return _Replay(work.episodes[task])

    usual_request = Attempt.request

    def request(attempt, *arguments):
        length = work.reply_length(attempt.episode.task, len(attempt.episode.turns))
        return replace(usual_request(attempt, *arguments), max_tokens=length)

    engine = LocalEngine(work.model, min(AT_ONCE, len(work.episodes)))
    worker = RolloutWorker(engine, work.renderer, Tasks(), RolloutConfig(max_turns=99), CONTEXT)
    with patch.object(Attempt, "request", request):
        return in_task_order(worker.rollout(new_episodes(range(len(work.episodes)), 1.0), 0))


def one_at_a_time(work: Workload) -> list[Episode]:
    return batched_generate(work, at_once=1)


def batched_generate(work: Workload, at_once: int = AT_ONCE) -> list[Episode]:
    """Each turn sends the whole history of the episodes that go on, padded on the left."""
    played = [episode.model_copy(deep=True) for episode in work.episodes]
    work.model.generation_config.eos_token_id = None
    for first in range(0, len(played), at_once):
        batch = played[first : first + at_once]
        for turn in range(max(len(episode.turns) for episode in batch)):
            going = [episode for episode in batch if turn < len(episode.turns)]
            prompts = [episode.token_ids[: episode.reply_spans[turn].start] for episode in going]
            width, most = max(map(len, prompts)), max(len(episode.turns[turn].reply_ids) for episode in going)
            ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
            mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
            replies = work.model.generate(ids, attention_mask=mask, max_new_tokens=most, use_cache=True, **_SAMPLING)
            for episode, reply in zip(going, replies[:, width:].tolist(), strict=True):
                planned = episode.turns[turn]
                episode.turns[turn] = planned.changed(reply_ids=reply[: len(planned.reply_ids)])
    return played


def continuous_batching(work: Workload) -> list[Episode]:
    """transformers' own, with its prefix cache. An episode's next turn goes in as soon as its last is out."""
    played = [episode.model_copy(deep=True) for episode in work.episodes]
    waiting, page = list(range(len(played)))[::-1], 64
    blocks = 2 * sum(sorted(episode.n_tokens // page + 2 for episode in played)[-AT_ONCE:])
    cache = ContinuousBatchingConfig(page_size=page, num_blocks=blocks, max_batch_tokens=256)
    sampling = GenerationConfig(eos_token_id=-1, max_new_tokens=1, **_SAMPLING)
    with work.model.continuous_batching_context_manager(sampling, continuous_batching_config=cache) as manager:

        def ask(number: int, turn: int) -> None:
            prompt = played[number].token_ids[: played[number].reply_spans[turn].start]
            manager.add_request(prompt, f"{number} {turn}", work.reply_length(number, turn))

        for _ in range(min(AT_ONCE, len(waiting))):
            ask(waiting.pop(), 0)
        for _ in range(sum(len(episode.turns) for episode in played)):
            result = manager.get_result(timeout=3600)
            assert not result.error, result.error
            number, turn = map(int, result.request_id.split())
            played[number].turns[turn] = played[number].turns[turn].changed(reply_ids=result.generated_tokens)
            if turn + 1 < len(played[number].turns):
                ask(number, turn + 1)
            elif waiting:
                ask(waiting.pop(), 0)
    return played
