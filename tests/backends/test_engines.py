"""One suite for every engine."""

import copy
import time
from contextlib import closing

import pytest
import torch
from helpers import generate, plain_logprobs, play, replies
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from spa_rl.config.recipe import Recipe
from spa_rl.config.rollout import RolloutConfig
from spa_rl.config.training import LoraConfig
from spa_rl.models.policy import Policy
from spa_rl.rollout.engine import EngineSetup, Request
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.engines.vllm import Vllm
from spa_rl.rollout.worker import RolloutWorker
from spa_rl.runtime.errors import UserError

IN_FLIGHT = 300


@pytest.fixture(scope="module")
def recipe(server_command):
    settings = {"vllm.command": server_command, "vllm.episodes_per_server": IN_FLIGHT}
    return Recipe().changed(settings | {"model.precision": "fp32", "model.max_context": 2048})


@pytest.fixture(scope="module")
def served(recipe, model_folder, tmp_path_factory):
    setup = EngineSetup(recipe, model_folder, tmp_path_factory.mktemp("logs"), gpus=["0"], lora_rank=4)
    with closing(Vllm(setup)) as engine:
        yield engine


@pytest.fixture
def vllm(served):
    yield served
    served._adapter = None


@pytest.fixture
def model(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture(params=["local", "vllm"])
def engine(request, model):
    return LocalEngine(model, IN_FLIGHT) if request.param == "local" else request.getfixturevalue("vllm")


@pytest.fixture
def worker(engine, renderer, tasks):
    # A third of all tokens stop a reply, so that replies end at different times.
    renderer = copy.copy(renderer)
    renderer.stop_ids = frozenset(range(0, len(renderer.tokenizer), 3)) | {renderer.end_id}
    return RolloutWorker(engine, renderer, tasks, RolloutConfig(max_turns=3, max_reply_tokens=5), 2048)


def expected_logprobs(model, episode):
    tokens = torch.tensor([token for turn in episode.turns for token in turn.reply_ids])
    return pytest.approx(plain_logprobs(model, episode).gather(1, tokens[:, None])[:, 0].tolist(), abs=1e-3)


def test_greedy_replies_are_the_models_most_likely_tokens(worker, model):
    for episode in play(worker, temperature=0):
        tokens = [token for turn in episode.turns for token in turn.reply_ids]
        assert tokens == plain_logprobs(model, episode).argmax(-1).tolist()


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_log_probabilities_hold_at_the_sampling_temperature(worker, model, temperature):
    for episode in play(worker, temperature=temperature):
        assert episode.logprobs == expected_logprobs(model, episode)


def test_a_reply_ends_with_its_first_stop_token_or_at_the_limit(worker):
    turns = [turn for episode in play(worker, range(16)) for turn in episode.turns]
    for turn in turns:
        stops = [token in worker._setup.renderer.stop_ids for token in turn.reply_ids]
        assert stops == ([False] * 5 if turn.cut_off else [False] * (len(stops) - 1) + [True])
    assert {turn.cut_off for turn in turns} == {True, False}


def test_hundreds_of_samples_follow_the_whole_distribution_whatever_the_models_own_defaults(engine, model):
    requests = [Request(seed, [5, 6], 1, frozenset(), 1.0, seed) for seed in range(IN_FLIGHT)]
    drawn = torch.tensor([sample.token_ids[0] for sample in generate(engine, requests)])
    probabilities = model(torch.tensor([[5, 6]])).logits[0, -1].softmax(-1).detach()
    for tokens in probabilities.argsort().chunk(4):
        assert abs(torch.isin(drawn, tokens).float().mean() - probabilities[tokens].sum()) < 0.08


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 3), (0.1, None), (0.5, 8)])
def test_top_p_and_top_k_leave_the_tokens_that_transformers_leaves(engine, model, top_p, top_k):
    logits = model(torch.tensor([[5, 6]])).logits[:, -1].detach() / 0.7
    left = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or logits.shape[1])(None, logits))[0].isfinite()
    assert 1 < left.sum() < 8
    samples = generate(engine, [Request(seed, [5, 6], 1, frozenset(), 0.7, seed, top_p, top_k) for seed in range(60)])
    assert {sample.token_ids[0] for sample in samples} == set(left.nonzero()[:, 0].tolist())
    for (token,), logprobs in samples:
        assert logprobs in ([], pytest.approx([logits.log_softmax(-1)[0, token].item()], abs=1e-3))


def test_an_episode_depends_on_its_seed_and_not_on_its_company(worker):
    together = replies(play(worker, [0, 0, 1, 2]))
    assert replies(play(worker, [2])) == together[3:] != replies(play(worker, [2], seed=1))
    assert together[0] != together[1]


def test_each_new_adapter_is_sampled_as_from_a_cold_start(worker, model, tmp_path):
    policy, first_replies = Policy(model, LoraConfig(rank=4)), []
    for version in range(2):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
        if isinstance(worker.engine, Vllm):
            policy.save(tmp_path / str(version) / "adapter")
            worker.engine.use_adapter(tmp_path / str(version) / "adapter")
        episodes = play(worker)
        for episode in episodes:
            assert episode.logprobs == expected_logprobs(model, episode)
        first_replies.append(episodes[0].logprobs)
    assert first_replies[0] != first_replies[1]


def test_an_adapter_that_the_server_refuses_stops_the_stage_at_once(vllm, model, tmp_path):
    Policy(model, LoraConfig(rank=32)).save(tmp_path)
    vllm.use_adapter(tmp_path)
    started = time.monotonic()
    with pytest.raises(UserError, match=r"answered [45]00.*--max-lora-rank"):
        generate(vllm, [Request(0, [5, 6], 1, frozenset(), 1.0, 0)])
    assert time.monotonic() - started < 30
