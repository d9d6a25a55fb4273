import copy
import threading

import pytest
import torch
from helpers import generate, make_worker, plain_logprobs, play, replies
from transformers import LlamaConfig, LlamaForCausalLM

from spa_rl.eval.metrics import compute_metrics
from spa_rl.rollout.engine import Request
from spa_rl.rollout.engines.local import kv_cache
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.worker import ending_metrics, in_task_order, new_episodes


@pytest.mark.parametrize("family", ["qwen3", "llama"])
@pytest.mark.parametrize(("temperature", "padding"), [(0, 10**9), (0.6, 300), (1, 0)])
def test_cached_sampling_equals_a_plain_forward_pass(model, renderer, tasks, temperature, padding, family, monkeypatch):
    monkeypatch.setitem(kv_cache._NUMBERS_WORTH_A_CALL, "cpu", padding)
    # The cache grows many times.
    monkeypatch.setitem(kv_cache._RESERVED, "cpu", 1)
    monkeypatch.setattr(kv_cache, "GROWTH_TOKENS", 5)
    if family == "llama":
        sizes = {"hidden_size": 36, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=len(renderer.tokenizer), num_hidden_layers=2, initializer_range=0.2, **sizes)
        )
    # A third of all tokens stop a reply, so that replies and episodes end at different times.
    renderer = copy.copy(renderer)
    renderer.stop_ids = frozenset(range(0, len(renderer.tokenizer), 3)) | {renderer.end_id}
    worker = make_worker(copy.deepcopy(model), renderer, tasks, max_turns=8)
    # Memory that was never written may hold anything.
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *size, **kind: like.new_full(size, torch.nan, **kind))
    for episode in play(worker, [0, 0, 1, 2, 2, 2, 3], temperature):
        expected = plain_logprobs(model, episode)
        tokens = torch.tensor([token for turn in episode.turns for token in turn.reply_ids])
        assert episode.logprobs == pytest.approx(expected.gather(1, tokens[:, None])[:, 0].tolist(), abs=1e-4)
        assert temperature or tokens.tolist() == expected.argmax(-1).tolist()


def test_no_token_goes_through_the_model_twice_nor_a_start_that_episodes_share(model, renderer, tasks):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    episodes = play(make_worker(model, renderer, tasks), [0, 0, 1])
    first, _, other = (episode.turns[0].context_ids for episode in episodes)
    preamble = next(at for at, token in enumerate(first) if token != other[at])
    assert preamble > 20
    assert sum(seen) == sum(episode.n_tokens - 1 for episode in episodes) - preamble - (len(first) - 1)


def test_a_groups_replies_are_computed_once_while_they_agree(model):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    # The first three have one seed, and so draw the same reply.
    requests = [Request(key, [5, 6, 7], 10, frozenset(), 1.0, seed) for key, seed in enumerate([0, 0, 0, 1])]
    together = generate(LocalEngine(model, 4), requests)
    assert together[0].token_ids[0] != together[3].token_ids[0]
    assert seen == [1 + 3] + [2] * 9
    for request, found in zip(requests, together, strict=True):
        [alone] = generate(LocalEngine(model, 1), [request])
        assert found.token_ids == alone.token_ids and found.logprobs == pytest.approx(alone.logprobs, abs=1e-5)


def test_a_short_reply_does_not_wait_for_a_long_one(model):
    engine = LocalEngine(model, 2)
    for length in (30, 2):
        engine.submit(Request(length, [5, 6, 7], length, frozenset(), 1.0, 0))
    assert [list(engine.collect()) for _ in range(3)] == [[2], [30], []]


def test_sampling_goes_on_while_an_environment_waits(model, renderer, tasks):
    released = threading.Event()

    class Stalling:
        waits = True

        def open(self, task):
            assert task or released.wait(60)
            return tasks.open(task)

    episodes = []
    for episode in make_worker(model, renderer, Stalling()).rollout(new_episodes(range(4), 1.0), 0):
        episodes.append(episode)
        if len(episodes) == 3:
            released.set()
    assert episodes[-1].task == 0
    assert replies(in_task_order(episodes)) == replies(play(make_worker(model, renderer, tasks)))


def test_new_weights_on_a_used_engine_equal_a_cold_start(model, renderer, tasks):
    warm = make_worker(model, renderer, tasks)
    before = play(warm)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(-1)
    after, cold = play(warm), play(make_worker(model, renderer, tasks))
    assert [e.logprobs for e in after] == [e.logprobs for e in cold] != [e.logprobs for e in before]


def test_a_run_of_zeros_says_why_its_episodes_ended(model, renderer, tasks, capsys):
    episodes = play(make_worker(model, renderer, tasks), temperature=0)
    assert ending_metrics(episodes) == {
        "endings": {"max_turns": 4},
        "replies": 12,
        "replies_without_action": 12,
        "replies_cut_off": 12,
    }
    assert "No episode earned a reward. Endings: {'max_turns': 4}. Of 12 replies, 12 held no" in capsys.readouterr().err


def test_a_prompt_that_fills_the_context_is_not_the_agents_zero(model, renderer, tasks):
    first = renderer.context_ids([], tasks.open(0).reset())
    [episode] = play(make_worker(model, renderer, tasks, max_context=len(first)), [0])
    assert (episode.ending, episode.outcome) == ("harness_error", None) and "model.max_context" in episode.error


def test_an_episode_that_outgrows_the_context_ends_and_is_reported(model, renderer, tasks, capsys):
    first = renderer.context_ids([], tasks.open(0).reset())
    [episode] = play(make_worker(model, renderer, tasks, max_context=len(first) + 2), [0])
    assert (episode.ending, episode.outcome, len(episode.turns)) == ("context_full", 0, 1)
    assert episode.n_reply_tokens == 2
    assert ending_metrics([episode])["endings"] == {"context_full": 1}
    assert "1 episodes reached model.max_context" in capsys.readouterr().err


class Unreliable:
    """The real shop, with a connection that drops on a task's second step a set number of times."""

    waits = False

    def __init__(self, tasks, failures):
        self.tasks, self.failures = tasks, failures

    def open(self, task):
        env = self.tasks.open(task)
        first_step = env.step

        def drop(reply):
            self.failures[task] -= 1
            raise ConnectionError("dropped")

        def step(reply):
            env.step = drop if self.failures.get(task) else first_step
            return first_step(reply)

        env.step = step
        return env


def test_a_harness_error_is_retried_then_counted_apart(model, renderer, tasks):
    healthy = play(make_worker(model, renderer, tasks))
    episodes = play(make_worker(model, renderer, Unreliable(tasks, {1: 2, 2: 99})))
    assert replies(episodes)[:2] == replies(healthy)[:2]
    assert [episode.trainable for episode in episodes] == [True, True, False, True]
    assert (episodes[2].ending, episodes[2].outcome) == ("harness_error", None)
    metrics = compute_metrics(episodes)
    assert (metrics["n_tasks"], metrics["n_harness_errors"]) == (3, 1)


def test_ctrl_c_closes_every_environment_in_flight(model, renderer, tasks, monkeypatch):
    worker = make_worker(model, renderer, tasks)
    closed = []

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(worker.engine, "collect", interrupt)
    monkeypatch.setattr(type(tasks.open(0)), "close", lambda env: closed.append(env))
    with pytest.raises(KeyboardInterrupt):
        play(worker)
    assert len(set(map(id, closed))) == worker.engine.capacity
