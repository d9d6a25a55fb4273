"""Episodes of several token sequences, and `rollout.history_turns`, which makes them."""

import copy
import random

import pytest
import torch
from helpers import PREAMBLE, make_worker, plain_logprobs, play
from pydantic import ValidationError

from spa_rl.config.rl import PpoConfig
from spa_rl.config.training import LoraConfig
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.group import episodes_in, groups_by_task
from spa_rl.data.renderer import Renderer
from spa_rl.data.tokenizing import tokenize_fitting
from spa_rl.models.estimator import new_estimator, turn_progress
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable
from spa_rl.trainers.rl.learner import Learner


def split(episode):
    """Make each turn a row of its own, which shows the same tokens as before."""
    starts = [span.start for span in episode.reply_spans]
    contexts = [episode.token_ids[:start] for start in starts]
    return episode.with_turn_values(parent=[None] * len(starts), context_ids=contexts)


@pytest.mark.parametrize("micro_batch_tokens", [200, 99999])
@pytest.mark.parametrize("method", [{}, {"advantage": "gigpo", "loss": "gspo"}, {"loss": "episode"}], ids=str)
def test_rows_change_neither_the_advantages_nor_the_gradient(model, renderer, tasks, method, micro_batch_tokens):
    policy = Policy(model, LoraConfig(rank=4))
    torch.nn.init.normal_(policy.value_head.weight, std=0.1)
    played = play(make_worker(policy.language_model, renderer, tasks), [0, 0, 1, 1])
    whole = [one.with_turn_values(reward=[0.0, 0.1 * number, number % 2]) for number, one in enumerate(played)]
    settings = PpoConfig(micro_batch_tokens=micro_batch_tokens, **method)
    results = []
    for episodes in (whole, [split(episode) for episode in whole]):
        learner = Learner(copy.deepcopy(policy), settings, 10, random.Random(0))
        gradients = []
        learner.optimizer._main._step = lambda own=learner, found=gradients: found.extend(
            weight.grad.clone() for weight in trainable(own._policy.language_model)
        )
        update = learner.train_round(groups_by_task(episodes), online=True)
        results.append(([turn.advantage for one in episodes_in(update.groups) for turn in one.turns], gradients))
    assert [len(episode.rows) for episode in episodes] == [3] * 4 and any(one.any() for one in gradients)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_sft_and_the_estimator_read_rows_as_they_read_the_whole(model, renderer, experts, tmp_path):
    whole = renderer.tokenize(experts[0].changed(turns=experts[0].turns[:3]))
    torch.testing.assert_close(*(trained_logprobs(model, model, [one]) for one in (whole, split(whole))))
    model.save_pretrained(tmp_path)
    estimator = new_estimator(tmp_path, model.dtype)
    torch.nn.init.normal_(estimator.score.weight)
    torch.testing.assert_close(*turn_progress(estimator, [whole, split(whole)]))


def test_a_turn_may_extend_any_earlier_turn_and_each_reply_is_in_one_row():
    parents = ["previous", "previous", 0, "previous", None, 1]
    turns = [
        Turn(observation="", reply="", parent=parent, context_ids=[10 + number], reply_ids=[number])
        for number, parent in enumerate(parents)
    ]
    rows = Episode(task=0, turns=turns).rows
    assert [row.token_ids for row in rows] == [[10, 0, 11, 1], [10, 0, 12, 2, 13, 3], [14, 4], [10, 0, 11, 1, 15, 5]]
    assert [row.token_ids[span.start] for row in rows for span in row.reply_spans] == list(range(6))


@pytest.mark.parametrize("history_turns", [0, 2])
def test_with_history_each_token_has_the_probability_of_the_prompt_that_was_shown(
    model, renderer, tasks, history_turns
):
    worker = make_worker(model, renderer, tasks, max_turns=6, history_turns=history_turns)
    submit, prompts = worker.engine.submit, []
    worker.engine.submit = lambda request: (prompts.append(request.prompt_ids), submit(request))
    episodes = play(worker, [0, 0, 1])
    policy = Policy(model, LoraConfig(rank=4))
    for episode in episodes:
        assert len(episode.rows) == 6 - history_turns
        expected = []
        for row in episode.rows:
            assert all(row.token_ids[: span.start] in prompts for span in row.reply_spans)
            tokens = torch.tensor([token for turn in row.turns for token in turn.reply_ids])
            expected += plain_logprobs(model, row).gather(1, tokens[:, None])[:, 0].tolist()
        assert episode.logprobs == pytest.approx(expected, abs=1e-4)
        assert policy([episode])[0].tolist() == pytest.approx(expected, abs=1e-4)
        assert renderer.tokenize(episode, history_turns) == episode


def test_the_model_is_shown_the_task_and_its_last_turns_as_the_template_writes_them(qwen3_tokenizer):
    renderer = Renderer(qwen3_tokenizer, Prompt(preamble=PREAMBLE, thinking=True))
    turns = [Turn(observation=f"Page {number}", reply=f"Reply {number}") for number in range(5)]
    last = renderer.tokenize(Episode(task=0, turns=turns), history_turns=2).turns[-1]
    texts = ["Page 0\n\nPage 2", "Reply 2", "Page 3", "Reply 3", "Page 4"]
    messages = [message.model_dump() for message in PREAMBLE]
    messages += [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    expected = qwen3_tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert qwen3_tokenizer.decode(last.context_ids) == expected and last.recalled == [0, 2, 3]


def test_with_history_a_long_episode_fits_the_context(model, renderer, tasks):
    limit = len(renderer.context_ids([], tasks.open(0).reset())) + 200
    [whole] = play(make_worker(model, renderer, tasks, limit, max_turns=20), [0])
    [recent] = play(make_worker(model, renderer, tasks, limit, max_turns=20, history_turns=1), [0])
    assert (whole.ending, recent.ending) == ("context_full", "max_turns")
    assert tokenize_fitting([recent], renderer, limit, history_turns=1) == [recent]


def test_an_episode_cannot_be_changed_in_place():
    with pytest.raises(ValidationError, match="frozen"):
        Episode(task=0, turns=[Turn(observation="", reply="")]).turns[0].reward = 1.0
