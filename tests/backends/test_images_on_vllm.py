"""Prompts with images on a server, against our own pass."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from helpers import producer_link
from test_images import Slides, opened
from vision_models import VISION_FAMILIES, noise, save_vision_model

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import LoraConfig
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.images import content_of, images_in
from spa_rl.models.policy import Policy, load_policy
from spa_rl.models.weights import trainable
from spa_rl.rollout.engine import EngineSetup, Request
from spa_rl.rollout.engines.vllm import Vllm
from spa_rl.runtime.errors import UserError

PAGES = [["What is this?"], [noise(40, 16), "What is this?"], ["Compare", noise(80, 64), " and", noise(24, 32)]]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_server_sees_the_images_as_we_do_with_and_without_an_adapter(family, server_command, tmp_path):
    folder = save_vision_model(family, tmp_path / "model")
    settings = {"vllm.command": server_command, "model.precision": "fp32", "model.max_context": 512}
    recipe = Recipe().changed(settings | {"model.max_pixels": 1024})
    model, renderer = opened(folder, max_pixels=1024)
    policy = Policy(model, LoraConfig(rank=4))

    def check(engine, page):
        context = renderer.context_ids([], page, (), page.images)
        request = Request(0, context, 4, renderer.stop_ids, 0.7, 0, images=images_in([page], page.images))
        engine.submit(request)
        reply = engine.collect()[0]
        turn = Turn(observation=page, reply="", context_ids=context, reply_ids=reply.token_ids)
        ours, _ = policy([Episode(task=0, turns=[turn], temperature=0.7, images=page.images)])
        # vLLM resizes with torchvision, and we may with Pillow.
        torch.testing.assert_close(torch.tensor(reply.logprobs), ours, atol=0.02, rtol=0)
        return request

    with closing(Vllm(EngineSetup(recipe, folder, tmp_path / "logs", gpus=["0"], lora_rank=4))) as engine:
        for page in PAGES:
            check(engine, content_of(page))
        for weight in trainable(policy):
            weight.data.normal_(std=0.05)
        policy.save_weights(tmp_path / "adapter")
        engine.use_adapter(tmp_path / "adapter")
        request = check(engine, content_of(PAGES[2]))

        read = [token for token in request.prompt_ids if token != renderer.vision.image_token_id]
        with pytest.raises(UserError, match="makes 0 tokens of a prompt's images"):
            engine._images.require_same(request, read, "A server")


def test_all_weights_reach_a_shared_server_with_their_frozen_tower_and_the_processors_options(sharing, tmp_path):
    folder = save_vision_model("idefics3", tmp_path / "model")
    options = {"do_image_splitting": False}
    settings = {"model.precision": "fp32", "model.max_context": 512, "model.processor_options": options}
    recipe = Recipe().changed(sharing, settings, {"ppo.full_weights": True, "rollout.max_reply_tokens": 3})
    recipe = recipe.changed({"rollout.max_turns": 1})
    policy = load_policy(folder, recipe)
    source = SimpleNamespace(tasks=SimpleNamespace(open=Slides, waits=False))
    renderer = opened(folder, processor_options=options)[1]
    with producer_link(recipe, source, folder, renderer, policy, tmp_path) as (_, sample):
        for weight in trainable(policy.language_model):
            weight.data += 0.05 * torch.randn_like(weight)
        episodes = sample([1], 1.0, version=1)
    torch.testing.assert_close(torch.tensor(episodes[0].logprobs), policy(episodes)[0], atol=0.02, rtol=0)
