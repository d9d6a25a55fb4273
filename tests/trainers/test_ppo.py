import copy
import math
import random
from statistics import fmean

import pytest
import torch
from helpers import make_worker, paying, play, with_turn
from transformers import AutoModelForCausalLM

from spa_rl.config.model import ModelConfig
from spa_rl.config.rl import PpoConfig
from spa_rl.config.training import LoraConfig
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.group import groups_by_task
from spa_rl.models.loading import prepare_for_training
from spa_rl.models.merging import folded, merge
from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable
from spa_rl.runtime.errors import UserError
from spa_rl.trainers.rl.learner import Learner


@pytest.fixture
def policy(model):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    prepare_for_training(model, ModelConfig())
    return Policy(model, LoraConfig(rank=4))


@pytest.fixture
def sample(policy, renderer, tasks):
    worker = make_worker(policy.language_model, renderer, tasks)

    def rewarded(**options):
        return [paying(episode, episode.task == episode.rollout == 0) for episode in play(worker, **options)]

    return rewarded


def train(policy, episodes, online=False, stale=False, **settings):
    settings = PpoConfig(**{"batch_size": 4, "micro_batch_tokens": 600, "learning_rate": 1e-3} | settings)
    trainer = Learner(policy, settings, total_steps=100, rng=random.Random(0))
    update = trainer.train_round(groups_by_task(episodes), online, stale)
    return update.metrics | {"groups_with_gradient": update.n_groups_with_gradient}, trainer


def weights(policy):
    return torch.cat([parameter.detach().flatten() for parameter in trainable(policy)])


@pytest.mark.parametrize("temperature", [0.6, 1.0])
@pytest.mark.parametrize("policy_version", [0, 1])
def test_before_any_update_the_ratio_is_one_and_the_kl_is_zero(policy, sample, temperature, policy_version):
    metrics, _ = train(policy, sample(temperature=temperature, policy_version=policy_version))
    assert metrics["ratio_error"] < 1e-4
    assert 0 <= metrics["kl"] < 1e-7


def test_stored_episodes_keep_the_old_probabilities_of_the_policy_that_sampled_them(policy, sample):
    stored = sample()
    train(policy, stored, passes=5)
    assert train(policy, stored)[0]["ratio_error"] > 0.01
    online, _ = train(policy, sample(policy_version=2), online=True)
    assert online["ratio_error"] < 1e-4 < online["kl"] and online["mismatch"] < 1e-4


@pytest.mark.parametrize("loss", ["token", "gspo"])
@pytest.mark.parametrize("advantage", ["gae", "grpo", "gigpo"])
def test_a_rewarded_episode_becomes_more_likely_and_the_others_less(policy, sample, advantage, loss):
    episodes = sample(tasks=[0] * 4)
    train(policy, episodes, passes=5, advantage=advantage, loss=loss)
    gains = [policy([episode])[0].sum().item() - sum(episode.logprobs) for episode in episodes]
    assert gains[0] > 0 > sum(gains[1:])
    assert (policy(episodes[:1])[1].mean() > 0) == (advantage == "gae")


def test_a_group_that_scores_alike_gives_no_gradient_and_is_counted(policy, sample):
    episodes, before = sample(tasks=[0, 0, 1, 1]), weights(policy)
    assert train(policy, episodes[2:], advantage="grpo", kl_weight=0)[0]["groups_with_gradient"] == 0
    assert torch.equal(weights(policy), before)
    assert train(policy, episodes, advantage="grpo")[0]["groups_with_gradient"] == 1


def test_a_stale_token_that_has_moved_far_from_its_sampler_is_pushed_no_further(policy, sample):
    stale = sample(tasks=[0] * 4)
    train(policy, stale, passes=10)
    ratios = [(policy([episode])[0] - torch.tensor(episode.logprobs)).exp() for episode in stale]
    returns = torch.tensor([sum(episode.step_rewards) for episode in stale])
    gains = returns - returns.mean()
    clipped = [(ratio * gain).minimum(ratio.clamp(0.8, 1.2) * gain) for ratio, gain in zip(ratios, gains, strict=True)]
    metrics, _ = train(policy, stale, online=True, stale=True, advantage="grpo")
    assert metrics["policy_loss"] == pytest.approx(-torch.cat(clipped).mean().item(), abs=1e-4)
    assert metrics["clipped_share"] > 0.1


@pytest.mark.parametrize("cap", [1.0, 2.0, 1000.0])
def test_a_loss_that_recomputes_gets_stale_tokens_weighted_by_the_capped_ratio(policy, sample, cap, monkeypatch):
    monkeypatch.setattr(PpoConfig().part("loss").definition, "recomputes_old_logprobs", True, raising=False)
    stale = sample(tasks=[0] * 4)
    train(policy, stale, passes=10)
    ratios = [(policy([episode])[0] - torch.tensor(episode.logprobs)).exp() for episode in stale]
    returns = torch.tensor([sum(episode.step_rewards) for episode in stale])
    weighted = [ratio.clamp(max=cap) * gain for ratio, gain in zip(ratios, returns - returns.mean(), strict=True)]
    metrics, _ = train(policy, stale, online=True, stale=True, advantage="grpo", importance_cap=cap)
    assert torch.cat(ratios).max() > 2
    assert metrics["policy_loss"] == pytest.approx(-torch.cat(weighted).mean().item(), abs=1e-4)
    assert metrics["mismatch"] == pytest.approx(torch.cat(ratios).log().abs().mean().item(), abs=1e-4)
    assert metrics["clipped_share"] == 0


@pytest.mark.parametrize("loss", ["token", "gspo"])
@pytest.mark.parametrize("source", [{}, {"online": True, "stale": True}], ids=["stored", "stale"])
@pytest.mark.parametrize("cap", [1000, 1.5])
def test_off_policy_the_kl_and_its_gradient_are_those_of_the_policys_own_tokens(policy, source, loss, cap):
    # The sampler chose evenly, so one episode for each token is an exact sample of it.
    size, context = policy.language_model.config.vocab_size, [5, 6, 7]
    said = {"observation": "", "reply": "", "context_ids": context, "logprobs": [-math.log(size)], "reward": 0.0}
    episodes = [
        Episode(task=0, turns=[Turn(reply_ids=[token], **said)], temperature=1, policy_version=1)
        for token in range(size)
    ]
    for weight in trainable(policy):
        weight.data.normal_(std=0.05)
    own = policy.adapted(torch.tensor([context])).logits[0, -1].log_softmax(-1)
    with policy.adapted.disable_adapter(), torch.no_grad():
        reference = policy.adapted(torch.tensor([context])).logits[0, -1].log_softmax(-1)
    gap = reference - own
    expected = own.detach().exp().clamp(max=cap / size) @ (gap.expm1() - gap)
    assert 1.5 < size * own.exp().max() < 1000

    settings = PpoConfig(advantage="grpo", loss=loss, kl_weight=1, importance_cap=cap)
    trainer = Learner(policy, settings, 1, random.Random(0))
    experiences = trainer.make_experience(groups_by_task(episodes), **source)
    metrics = trainer.compute_loss(experiences, experiences)
    assert metrics["kl"].item() == pytest.approx(expected.item(), rel=1e-3)
    gradients = (torch.autograd.grad(one, trainable(policy.adapted)) for one in (metrics["loss"], expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("loss", ["token", "gspo"])
@pytest.mark.parametrize("its_logprobs", [[], [-9.0] * 6], ids=["written", "sampled"])
def test_a_turn_that_is_not_trained_is_a_time_step_whose_tokens_are_in_no_loss(policy, sample, loss, its_logprobs):
    episodes = sample(tasks=[0, 1], temperature=0.7)
    episodes[1].turns.pop()
    torch.nn.init.normal_(policy.value_head.weight, std=0.1)
    trainer = Learner(policy, PpoConfig(loss=loss), 1, random.Random(0))
    values, whole = policy(episodes)[1], trainer.make_experience(groups_by_task(episodes))
    gains = [turn.advantage for experience in whole for turn in experience.episode.turns]
    untrained = {"trained": False, "logprobs": its_logprobs}
    episodes = [with_turn(episodes[0], 1, **untrained), with_turn(episodes[1], 0, **untrained)]

    torch.testing.assert_close(policy(episodes)[1], values)
    experiences = trainer.make_experience(groups_by_task(episodes))
    turns = [turn for experience in experiences for turn in experience.episode.turns]
    assert [turn.advantage for turn in turns] == pytest.approx(gains)
    metrics, trained = trainer.compute_loss(experiences, experiences), [turn for turn in turns if turn.trained]
    shares = [1 if loss == "gspo" else len(turn.reply_ids) for turn in trained]
    assert metrics["policy_loss"].item() == pytest.approx(-fmean([one.advantage for one in trained], shares), abs=1e-4)
    assert metrics["mismatch"] < 1e-4 and metrics["kl"] < 1e-7
    errors = policy([one.episode for one in whole])[1] - torch.cat([one.returns for one in whole])
    torch.testing.assert_close(metrics["value_loss"], errors.square().mean() / 2)

    with pytest.raises(UserError, match="trained=false"):
        trainer.make_experience(groups_by_task([with_turn(episodes[1], 1, trained=False)]))


@pytest.mark.parametrize(("target", "factor"), [(None, 1), (1e-9, 1.5), (100, 1 / 1.5)])
def test_the_kl_weight_follows_its_target(policy, sample, target, factor):
    episodes = sample()
    _, trainer = train(policy, episodes, passes=3, kl_weight=0.1, kl_target=target)
    assert trainer.train_round(groups_by_task(episodes)).metrics["kl_weight"] == pytest.approx(0.1 * factor)


@pytest.mark.parametrize(
    ("settings", "options", "passes"),
    [
        ({"advantage": "grpo", "kl_weight": 0}, {"online": True}, 1),
        ({"advantage": "grpo"}, {}, 1),
        ({"advantage": "grpo"}, {"online": True}, 2),
        ({"advantage": "gae"}, {"online": True}, 3),
    ],
)
def test_no_pass_is_made_for_a_figure_that_is_on_record_or_unused(policy, sample, settings, options, passes):
    episodes, seen = sample(tasks=[0] * 4), []
    policy.language_model.get_input_embeddings().register_forward_hook(lambda *_: seen.append(1))
    train(policy, episodes, micro_batch_tokens=9999, **options, **settings)
    assert len(seen) == passes


def test_the_samplers_figures_give_the_update_that_a_pass_of_the_trainer_would(policy, sample):
    episodes, twin = sample(tasks=[0] * 4), copy.deepcopy(policy)
    unrecorded = [episode.with_turn_values(logprobs=[[]] * len(episode.turns)) for episode in episodes]
    for model, own in ((policy, episodes), (twin, unrecorded)):
        train(model, own, online=True, advantage="grpo", passes=2, kl_weight=0)
    torch.testing.assert_close(weights(policy), weights(twin), atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", [{}, {"advantage": "gigpo", "loss": "gspo"}], ids=str)
def test_micro_batches_and_checkpointing_change_no_update(policy, sample, method):
    episodes = sample(tasks=[0] * 4)
    episodes[1].turns.pop()
    twin = copy.deepcopy(policy)
    prepare_for_training(twin.language_model, ModelConfig(gradient_checkpointing=True))
    train(policy, episodes, micro_batch_tokens=9999, passes=2, **method)
    train(twin, episodes, micro_batch_tokens=1, passes=2, **method)
    torch.testing.assert_close(weights(policy), weights(twin), atol=2e-5, rtol=0)


def test_a_step_that_is_not_finite_leaves_the_weights_alone_and_is_reported(policy, sample, capsys):
    episodes, before = sample(), weights(policy)
    episodes[0] = with_turn(episodes[0], 0, reward=float("nan"))
    _, trainer = train(policy, episodes)
    assert torch.equal(weights(policy), before)
    assert trainer.optimizer.skipped_steps == 1
    assert "not finite" in capsys.readouterr().err


def test_the_merged_model_equals_base_plus_adapter_and_not_the_base(model, renderer, tasks, tmp_path):
    model.save_pretrained(tmp_path / "base")
    episodes = [paying(episode, episode.task) for episode in play(make_worker(model, renderer, tasks))]
    ids = torch.tensor([episodes[0].token_ids])
    base_logits = model(ids).logits
    policy = Policy(model, LoraConfig(rank=4))
    train(policy, episodes, passes=5)
    policy.save(tmp_path / "adapter")
    renderer.save(tmp_path / "adapter")

    merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged", torch.float32, renderer)
    merged_logits = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(merged_logits, policy.adapted(ids).logits, atol=1e-4, rtol=0)
    assert (merged_logits - base_logits).abs().max() > 0.01
    assert Prompt.saved_in(tmp_path / "merged") == renderer.prompt


def test_an_update_too_small_for_bf16_survives_the_merge(model):
    policy = Policy(model.bfloat16(), LoraConfig(rank=4))
    layers = [layer.mlp.up_proj for layer in model.model.layers]
    for layer in layers:
        layer.lora_B["default"].weight.data.normal_(std=1e-4)
    weights = [layer.get_base_layer().weight for layer in layers]
    before = torch.cat(weights).float()
    update = torch.cat([layer.get_delta_weight("default") for layer in layers])

    def surviving_share(after):
        return ((after.float() - before) * update).sum() / update.square().sum()

    assert surviving_share((before + update).bfloat16()) < 0.7
    folded(policy.adapted)
    assert 0.9 < surviving_share(torch.cat(weights)) < 1.1


@pytest.mark.parametrize("policy_version", [0, 1], ids=["stored", "live"])
def test_missing_probabilities_are_those_of_the_policy_that_sampled(policy, sample, policy_version):
    stored = sample(temperature=0.7)
    _, trainer = train(policy, stored, passes=5)
    episodes = sample(temperature=0.7, policy_version=1) if policy_version else stored
    recorded = {episode.task: episode.logprobs for episode in episodes}
    episodes = [episode.with_turn_values(logprobs=[[]] * len(episode.turns)) for episode in episodes]
    for experience in trainer.make_experience(groups_by_task(episodes), online=bool(policy_version)):
        assert experience.old_logprobs.tolist() == pytest.approx(recorded[experience.episode.task], abs=1e-4)
