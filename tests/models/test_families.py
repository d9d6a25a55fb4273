"""Every family, on whichever path it takes, against transformers' plain pass over one episode at a time."""

import json
import random
import re
import shlex

import pytest
import torch
from families import FAMILIES, FAST, save_tiny_model
from helpers import generate, plain_logprobs, ppo_log, related_episodes, summary
from safetensors.torch import load_file, save_file
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
)
from trl import SFTConfig

from spa_rl.cli import main
from spa_rl.config.model import ModelConfig
from spa_rl.config.recipe import Recipe
from spa_rl.config.training import LoraConfig
from spa_rl.data.episode import Episode, Turn
from spa_rl.models.batches import plan_passes
from spa_rl.models.checks import check_model
from spa_rl.models.estimator import load_estimator, new_estimator, turn_progress
from spa_rl.models.loading import load_model, prepare_for_training, save_through_ram
from spa_rl.models.policy import Policy
from spa_rl.models.weights import trainable
from spa_rl.rollout.engine import Request
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.runtime.errors import UserError
from spa_rl.trainers.sft.packed import PackedTrainer

TEMPERATURE = 0.7


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return request.param, save_tiny_model(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture
def episodes():
    return [one.model_copy(update={"temperature": TEMPERATURE}) for one in related_episodes(random.Random(1), 4, 40)]


def recipe_with(modules, max_context=2048):
    return Recipe().changed(
        {"model.max_context": max_context, "sft.lora.modules": modules, "ppo.lora.modules": modules}
    )


def offered_settings(message):
    return shlex.split(message.partition("For all of them, add ")[2])


def policy_and_plain_copy(folder):
    model, untouched = (load_model(folder, torch.float32) for _ in range(2))
    prepare_for_training(model, ModelConfig(gradient_checkpointing=True))
    names = {path.rpartition(".")[2] for path, _ in model.named_modules()}
    lora = LoraConfig(rank=2, modules=sorted(names & {"q_proj", "v_proj", "qkv_proj", "out_proj"}))
    policy, plain = Policy(model, lora), Policy(untouched, lora).eval()
    for weight in trainable(policy):
        weight.data.normal_(std=0.05)
    plain.load_state_dict(policy.state_dict())
    return policy, plain


def plain_pass(model, episode, temperature=1.0):
    """The log-probability of each reply token, and every final state."""
    ids, replies = torch.tensor(episode.token_ids), torch.tensor([at for span in episode.reply_spans for at in span])
    output = model(ids[None], output_hidden_states=True)
    return (output.logits[0] / temperature).log_softmax(-1)[replies - 1, ids[replies]], output.hidden_states[-1][0]


def assert_same_with_gradients(ours, our_model, theirs, their_model):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
    shares = torch.randn_like(ours)
    found, expected = (
        torch.cat([part.flatten() for part in torch.autograd.grad((metrics * shares).sum(), trainable(model))])
        for metrics, model in ((ours, our_model), (theirs, their_model))
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_the_model_is_accepted_and_its_path_is_said(family, capsys):
    name, folder = family
    check_model(str(folder), recipe_with(["qkv_proj" if name == "phi-3" else "q_proj"]))
    assert ("takes the fast path" if name in FAST else "transformers' own forward pass") in capsys.readouterr().err


def test_ppos_log_probabilities_values_and_gradients_are_transformers(family, episodes):
    policy, plain = policy_and_plain_copy(family[1])
    expected, states = zip(*(plain_pass(plain.adapted, one, TEMPERATURE) for one in episodes), strict=True)
    logprobs, values = policy(episodes)
    assert_same_with_gradients(logprobs, policy.adapted, torch.cat(expected), plain.adapted)
    before = [own[span.start - 1] for one, own in zip(episodes, states, strict=True) for span in one.reply_spans]
    torch.testing.assert_close(values, plain.value_head(torch.stack(before))[:, 0], atol=1e-4, rtol=0)


def test_sfts_loss_and_gradients_are_transformers(family, episodes, qwen3_tokenizer, tmp_path):
    policy, plain = policy_and_plain_copy(family[1])
    arguments = SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    trainer = PackedTrainer(episodes, 4, 999, model=policy.adapted, args=arguments, processing_class=qwen3_tokenizer)
    loss = trainer.compute_loss(trainer.model, {"episodes": episodes, "weight": 1})
    expected = -sum(plain_pass(plain.adapted, episode)[0].sum() for episode in episodes)
    assert_same_with_gradients(loss, policy.adapted, expected, plain.adapted)


def test_sampling_over_several_turns_is_transformers(family):
    policy, plain = policy_and_plain_copy(family[1])
    modes = [module.training for module in policy.modules()]
    engine, rng = LocalEngine(policy.language_model, 2), random.Random(0)
    episodes = [Episode(task=0, temperature=temperature) for temperature in (TEMPERATURE, 0)]
    for _ in range(2):
        for key, episode in enumerate(episodes):
            page = [1, 2, 3, *rng.choices(range(40), k=rng.randint(1, 9))]
            episode.turns.append(Turn(observation="", reply="", context_ids=page))
            engine.submit(Request(key, episode.token_ids, 3 + key, frozenset(), episode.temperature, key))
        for key, sample in (engine.collect() | engine.collect()).items():
            turns = episodes[key].turns
            turns[-1] = turns[-1].changed(reply_ids=sample.token_ids, logprobs=sample.logprobs)
    # Neither a slot that was freed nor one that starts over may keep anything of what it held.
    engine.release(1)
    for sample in generate(engine, [Request(key, [1, 2, 7], 2, frozenset(), 1.0, key) for key in (0, 2)]):
        turn = Turn(observation="", reply="", context_ids=[1, 2, 7], reply_ids=sample.token_ids)
        episodes.append(Episode(task=0, temperature=1, turns=[turn.model_copy(update={"logprobs": sample.logprobs})]))
    assert [module.training for module in policy.modules()] == modes

    for episode in episodes:
        expected = plain_logprobs(plain.adapted, episode)
        tokens = [token for turn in episode.turns for token in turn.reply_ids]
        assert episode.logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=2e-4)
        assert episode.temperature or tokens == expected.argmax(-1).tolist()


def test_the_scalar_head_reads_transformers_states_and_survives_saving(family, episodes, tmp_path):
    estimator, plain = new_estimator(family[1], torch.float32), AutoModelForCausalLM.from_pretrained(family[1])
    prepare_for_training(estimator, ModelConfig(gradient_checkpointing=True))
    for weight in estimator.score.parameters():
        weight.data.normal_()
    states = [plain_pass(plain, one)[1][[span[-1] for span in one.reply_spans]] for one in episodes]
    expected = estimator.score(torch.cat(states))[:, 0]
    assert_same_with_gradients(
        torch.cat(turn_progress(estimator, episodes)), estimator.model, expected, plain.get_decoder()
    )

    save_through_ram(estimator, tmp_path)
    loaded = torch.cat(turn_progress(load_estimator(tmp_path, torch.float32), episodes))
    torch.testing.assert_close(loaded, expected, atol=2e-4, rtol=1e-4)
    if type(estimator.config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        logits = AutoModelForTokenClassification.from_pretrained(tmp_path)(torch.tensor([episodes[0].token_ids])).logits
        torch.testing.assert_close(logits[0, episodes[0].reply_spans[0][-1], 0], expected[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [1, 200])
def test_a_padded_pass_counts_its_padding_and_shared_starts_in_the_budget(budget, tmp_path):
    model = load_model(save_tiny_model("granite", tmp_path), torch.float32)
    episodes = related_episodes(random.Random(0), 100)
    passes = plan_passes(model, episodes, budget)
    assert sorted(number for part in passes for number in part) == list(range(100))
    assert all(len(part) * max(episodes[at].n_tokens for at in part) <= budget for part in passes if len(part) > 1)
    assert (len(passes) < 50) == (budget == 200)


def test_positions_that_depend_on_an_episodes_length_are_refused(tmp_path):
    positions = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
    save_tiny_model("phi-3", tmp_path, rope_parameters=positions, original_max_position_embeddings=512)
    check_model(str(tmp_path), recipe_with(["o_proj"], 512))
    with pytest.raises(UserError, match="is 512 tokens before it rescales"):
        check_model(str(tmp_path), recipe_with(["o_proj"], 513))


def test_a_layer_that_peft_cannot_adapt_is_refused_before_training(tmp_path):
    AutoConfig.for_model("mamba", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"peft cannot adapt .*out_proj.* Change sft\.lora\.modules"):
        check_model(str(tmp_path), recipe_with(["in_proj", "out_proj"]))


def test_a_weight_that_a_folder_lacks_is_not_left_random(tmp_path):
    weights = load_file(path := save_tiny_model("phi", tmp_path) / "model.safetensors")
    del weights["lm_head.bias"]
    save_file(weights, path)
    with pytest.raises(UserError, match=re.escape("lm_head.bias")):
        load_model(tmp_path, torch.float32)


@pytest.mark.slow
def test_a_family_off_the_fast_path_goes_through_every_stage(renderer, shop_folder, tmp_path, refused, capsys):
    """Qwen3-Next has recurrent layers and stacked experts, and so needs other LoRA modules than the default."""
    renderer.tokenizer.save_pretrained(save_tiny_model("qwen3-next", tmp_path / "model", len(renderer.tokenizer)))
    run = tmp_path / "run"
    settings = f"""smoke --out {run} shop.path={shop_folder} model.name={tmp_path / "model"} model.max_context=2048
    rollout.max_turns=2 rollout.max_reply_tokens=3 sft.max_episodes=2 explore.tasks=2 prm.validation_share=0.5
    ppo.live_rounds=1 ppo.episodes_per_round=4 ppo.dev_tasks=1 eval.tasks=2""".split()
    settings += offered_settings(refused("run", *settings))
    main(["doctor", *settings, "--json"])
    assert "cannot tell whether this one fits" in json.loads(capsys.readouterr().out)["checks"]["Plan"]["found"]

    main(["run", *settings])
    assert "does not cover the qwen3_next family" in capsys.readouterr().err
    assert summary(run, "sft")["mean_loss"] > 0 and (run / "comparison.json").is_file()
    assert ppo_log(run)[-1]["mismatch"] < 1e-4
    adapted = load_file(run / "sft" / "adapter_model.safetensors")
    assert any("linear_attn" in name for name in adapted) and not any(".experts." in name for name in adapted)
