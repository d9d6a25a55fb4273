"""A policy and its server on one device, taking turns."""

import os
import signal

import pytest
import torch
from helpers import plain_logprobs, producer_link

from spa_rl.config.recipe import Recipe
from spa_rl.envs.registry import open_source
from spa_rl.models.policy import load_policy
from spa_rl.models.weights import trainable

SMALL = {"model.precision": "fp32", "model.max_context": 2048, "rollout.max_turns": 2, "rollout.max_reply_tokens": 4}


@pytest.mark.parametrize("full_weights", [False, True], ids=["lora", "full_weights"])
def test_each_version_is_sampled_after_a_sleep_and_after_a_crash(
    sharing, shop_folder, model_folder, renderer, tmp_path, full_weights
):
    recipe = Recipe().changed(SMALL, sharing, {"shop.path": str(shop_folder), "ppo.full_weights": full_weights})
    policy = load_policy(model_folder, recipe)
    source = open_source(recipe, lambda name: shop_folder)

    def sample_and_compare(version):
        episodes = sample([0, 1], 0.7, version)
        assert is_asleep()
        for episode in episodes:
            tokens = torch.tensor([token for turn in episode.turns for token in turn.reply_ids])
            expected = plain_logprobs(policy.language_model, episode).gather(1, tokens[:, None])[:, 0]
            assert episode.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        return episodes

    def is_asleep():
        return server.client.get(f"{server.url}/is_sleeping").json()["is_sleeping"]

    with producer_link(recipe, source, model_folder, renderer, policy, tmp_path) as (link, sample):
        (server,) = link.producer.worker.engine._servers
        assert is_asleep() and "--enable-sleep-mode" in server._command
        first = sample_and_compare(0)
        for weight in trainable(policy.language_model):
            weight.data += 0.02 * torch.randn_like(weight)
        assert sample_and_compare(1)[0].logprobs != first[0].logprobs

        policy.reference_logprobs(first)
        with link.shared_devices.lent_to_servers():
            assert not is_asleep()
            assert {weight.numel() for _, weight in policy.frozen_weights()} == {0}
        recorded = [logprob for episode in first for logprob in episode.logprobs]
        assert policy.reference_logprobs(first).tolist() == pytest.approx(recorded, abs=1e-3)

        if full_weights:
            # It comes back with the baseline's weights, and under the same name.
            os.killpg(server.process.pid, signal.SIGKILL)
            sample_and_compare(1)
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
