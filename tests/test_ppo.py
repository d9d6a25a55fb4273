import copy
import random

import pytest
import torch
from helpers import make_player, play
from transformers import AutoModelForCausalLM

from spa_rl.chat import Prompt
from spa_rl.config import LoraSettings, ModelSettings, PpoSettings
from spa_rl.ppo import objectives
from spa_rl.ppo.policy import Policy
from spa_rl.ppo.trainer import PpoTrainer
from spa_rl.training.batches import Batch
from spa_rl.training.merging import folded, merge
from spa_rl.training.models import prepare_for_training
from spa_rl.training.optimiser import trainable


@pytest.fixture
def policy(model):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    prepare_for_training(model, ModelSettings())
    return Policy(model, LoraSettings(rank=4))


@pytest.fixture
def sample(policy, renderer, tasks):
    def rewarded(**options):
        episodes = play(make_player(policy.language_model, renderer, tasks), **options)
        for episode in episodes:
            for turn in episode.turns:
                turn.reward = float(episode.task == 0)
        return episodes

    return rewarded


def train(policy, episodes, **settings):
    settings = PpoSettings(**{"batch_size": 4, "micro_batch_size": 2, "learning_rate": 1e-3} | settings)
    trainer = PpoTrainer(policy, settings, total_steps=100, rng=random.Random(0))
    return trainer.train_round(episodes), trainer


def weights(policy):
    return torch.cat([parameter.detach().flatten() for parameter in trainable(policy)])


def test_advantages_equal_a_worked_example_with_a_zero_reward():
    # The deltas are 0.2 + 0.9 * 0.4 - 0.5 = 0.06, then 0 + 0.9 * 0.7 - 0.4 = 0.23, then 1 - 0.7 = 0.3.
    advantages = objectives.turn_advantages([0.2, 0.0, 1.0], [0.5, 0.4, 0.7], gamma=0.9, lam=0.5)
    assert advantages == pytest.approx([0.06 + 0.45 * 0.365, 0.23 + 0.45 * 0.3, 0.3])


def test_losses_equal_worked_examples():
    ratios, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2.0, -2.0, -2.0])
    assert objectives.clipped_policy_loss(ratios, advantages, 0.2).tolist() == pytest.approx([-2.4, -1, 3, 1.6])
    kl = objectives.kl_to_reference(torch.tensor([0.25, 0.5]).log(), torch.tensor([0.5, 0.25]).log())
    assert kl.tolist() == pytest.approx([0.306853, 0.193147], abs=1e-6)
    assert objectives.value_loss(torch.tensor(3.0), torch.tensor(1.0)) == 2


def test_extreme_log_ratios_give_finite_gradients():
    logprobs = torch.tensor([200.0, -200.0, 200.0, -200.0], requires_grad=True)
    old, advantages = torch.zeros(4), torch.tensor([1.0, 1.0, -1.0, -1.0])
    policy_loss = objectives.clipped_policy_loss(objectives.ratio(logprobs, old), advantages, 0.2)
    (policy_loss + objectives.kl_to_reference(logprobs, old)).sum().backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("temperature", [0.6, 1.0])
@pytest.mark.parametrize("policy_version", [0, 1])
def test_before_any_update_the_ratio_is_one_and_the_kl_is_zero(policy, sample, temperature, policy_version):
    figures, _ = train(policy, sample(temperature=temperature, policy_version=policy_version))
    assert figures["ratio_error"] < 1e-4
    assert 0 <= figures["kl"] < 1e-7


def test_stored_episodes_keep_the_old_probabilities_of_the_policy_that_sampled_them(policy, sample):
    stored = sample()
    train(policy, stored, passes=5)
    assert train(policy, stored)[0]["ratio_error"] > 0.01
    live, _ = train(policy, sample(policy_version=2))
    assert live["ratio_error"] < 1e-4 < live["kl"]


def test_a_rewarded_episode_becomes_more_likely_and_the_others_less(policy, sample):
    episodes = sample()
    train(policy, episodes, passes=5)
    gains = [policy([episode])[0].sum().item() - sum(episode.logprobs) for episode in episodes]
    assert gains[0] > 0 > sum(gains[1:])
    assert policy(episodes[:1])[1].mean() > 0


def test_no_probability_of_an_observation_token_reaches_the_loss(policy, sample, monkeypatch):
    """Scrambling every state that predicts an observation token changes no figure and no update."""
    episodes = sample(policy_version=1)
    train(policy, episodes)
    twin = copy.deepcopy(policy)
    expected, _ = train(twin, episodes)
    hidden_states = Batch.hidden_states

    def scrambled(batch, model):
        hidden = hidden_states(batch, model)
        return hidden + torch.randn_like(hidden).index_fill(0, batch.reply_tokens - 1, 0)

    monkeypatch.setattr(Batch, "hidden_states", scrambled)
    assert train(policy, episodes)[0] == pytest.approx(expected)
    torch.testing.assert_close(weights(policy), weights(twin))


def test_micro_batches_and_checkpointing_change_no_update(policy, sample):
    episodes = sample()
    episodes[1].turns.pop()
    twin = copy.deepcopy(policy)
    prepare_for_training(twin.language_model, ModelSettings(gradient_checkpointing=True))
    train(policy, episodes, micro_batch_size=4, passes=2)
    train(twin, episodes, micro_batch_size=1, passes=2)
    torch.testing.assert_close(weights(policy), weights(twin), atol=2e-5, rtol=0)


def test_a_step_that_is_not_finite_leaves_the_weights_alone_and_is_reported(policy, sample, capsys):
    episodes, before = sample(), weights(policy)
    episodes[0].turns[0].reward = float("nan")
    _, trainer = train(policy, episodes)
    assert torch.equal(weights(policy), before)
    assert trainer.optimiser.skipped_steps == 1
    assert "not finite" in capsys.readouterr().err


def test_the_merged_model_equals_base_plus_adapter_and_not_the_base(model, renderer, tasks, tmp_path):
    model.save_pretrained(tmp_path / "base")
    episodes = play(make_player(model, renderer, tasks))
    for episode in episodes:
        for turn in episode.turns:
            turn.reward = float(episode.task)
    ids = torch.tensor([episodes[0].token_ids])
    base_logits = model(ids).logits
    policy = Policy(model, LoraSettings(rank=4))
    train(policy, episodes, passes=5)
    policy.save(tmp_path / "adapter")
    renderer.save(tmp_path / "adapter")

    merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged", torch.float32, renderer)
    merged_logits = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(merged_logits, policy.adapted(ids).logits, atol=1e-4, rtol=0)
    assert (merged_logits - base_logits).abs().max() > 0.01
    assert Prompt.saved_in(tmp_path / "merged") == renderer.prompt


def test_an_update_too_small_for_bf16_survives_the_merge(model):
    policy = Policy(model.bfloat16(), LoraSettings(rank=4))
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
    for episode in episodes:
        for turn in episode.turns:
            turn.logprobs = []
    for experience in trainer.assess(episodes):
        assert experience.old_logprobs.tolist() == pytest.approx(recorded[experience.episode.task], abs=1e-4)
