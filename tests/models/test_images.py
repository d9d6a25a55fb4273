"""Vision-language models against transformers' plain pass, and whole runs on tasks with images."""

import base64
import gzip
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ppo_log
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText
from vision_models import VISION_FAMILIES, noise, save_vision_model

import spa_rl
from spa_rl.config.model import ModelConfig
from spa_rl.config.rollout import RolloutConfig
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.images import content_of
from spa_rl.data.renderer import Renderer
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.models import forward
from spa_rl.models.loading import load_language_model, prepare_for_training
from spa_rl.models.vision import processor_class, vision_of
from spa_rl.pipeline.doctor.report import examine
from spa_rl.pipeline.run import Run
from spa_rl.rollout.engines.local.engine import LocalEngine
from spa_rl.rollout.worker import RolloutWorker, new_episodes

WIDE, TALL = noise(40, 16), noise(24, 32, seed=1)
# Each task's observations.
TASKS = [
    [["What is this?"], ["Compare"]],
    [[WIDE, "What is this?"], ["Compare"]],
    [["Compare", WIDE, " and", TALL], ["What is this?"]],
    [["What is this?"], [TALL], ["Compare", WIDE, "?"]],
]


class Slides:
    source, preamble, state = None, (), ""

    def __init__(self, task):
        self.pages = [content_of(page) for page in TASKS[task]]

    def reset(self):
        return self.pages.pop(0)

    def step(self, reply):
        return Step(self.pages.pop(0) if (more := bool(self.pages)) else "", grounding.well_formed("a"), done=not more)

    def close(self):
        pass


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def family(request, tmp_path_factory):
    return request.param, save_vision_model(request.param, tmp_path_factory.mktemp(request.param))


def opened(folder, **settings):
    model = load_language_model(folder, ModelConfig(**settings))
    return model, Renderer.load(folder, Prompt(preamble=[]), vision_of(model))


def sampled(model, renderer, tasks, **settings):
    slides = SimpleNamespace(waits=False, open=Slides)
    worker = RolloutWorker(LocalEngine(model, 2), renderer, slides, RolloutConfig(max_reply_tokens=4, **settings), 2048)
    return sorted(worker.rollout(new_episodes(tasks, 0.7), seed=0), key=lambda episode: episode.task)


def plain_logprobs(family, episode, token_ids=None):
    """transformers alone finds the pixels and the positions."""
    name, folder = family
    processor = processor_class(name).from_pretrained(folder)
    pictures = [part for page in TASKS[episode.task] for part in page if not isinstance(part, str)]
    inputs = dict(processor.image_processor(images=[pictures], return_tensors="pt")) if pictures else {}
    ids = torch.tensor([token_ids or episode.token_ids])
    if name != "idefics3":
        inputs["mm_token_type_ids"] = (ids == processor.image_token_id).int()
    logits = AutoModelForImageTextToText.from_pretrained(folder)(ids, **inputs).logits[0]
    places = torch.tensor([at for span in episode.reply_spans for at in span])
    return (logits / 0.7).log_softmax(-1)[places - 1, torch.tensor(episode.token_ids)[places]]


@pytest.mark.parametrize("frozen", [False, True])
def test_sampling_and_training_are_transformers_with_none_one_and_two_images(family, frozen):
    model, renderer = opened(family[1])
    model.requires_grad_(not frozen).get_decoder().requires_grad_(True)
    episodes = sampled(model, renderer, range(len(TASKS)))
    assert [len(episode.images_shown) for episode in episodes] == [0, 1, 2, 2]
    plain = torch.cat([plain_logprobs(family, episode) for episode in episodes])
    torch.testing.assert_close(torch.tensor([p for one in episodes for p in one.logprobs]), plain, atol=2e-4, rtol=0)
    prepare_for_training(model, ModelConfig(gradient_checkpointing=True))
    logprobs = forward.reply_outputs(model, episodes).logprobs
    torch.testing.assert_close(logprobs, plain, atol=2e-4, rtol=0)
    logprobs.sum().backward()
    assert len(renderer.vision.features) == 2 * frozen


def test_with_history_each_row_has_the_images_that_its_tokens_show(family):
    model, renderer = opened(family[1])
    episodes = sampled(model, renderer, [2, 3], history_turns=0)
    assert len(episodes[1].rows) == 3
    recorded = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
    torch.testing.assert_close(forward.reply_outputs(model, episodes).logprobs, recorded, atol=2e-4, rtol=0)


@pytest.mark.parametrize("task", range(len(TASKS)))
def test_a_dialogue_has_the_tokens_of_the_models_own_processor(family, task):
    pages = [content_of(page) for page in TASKS[task]]
    images = {found: image for page in pages for found, image in page.images.items()}
    episode = Episode(task=task, turns=[Turn(observation=page, reply="It is red") for page in pages], images=images)
    messages = []
    for page in TASKS[task]:
        parts = [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in page]
        messages.append({"role": "user", "content": parts})
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "It is red"}]})
    processor = processor_class(family[0]).from_pretrained(family[1])
    text = processor.apply_chat_template(messages).removesuffix("\n")
    pictures = [part for page in TASKS[task] for part in page if not isinstance(part, str)]
    theirs = processor(text=[text], images=[pictures] if pictures else None, add_special_tokens=False)["input_ids"][0]
    assert opened(family[1])[1].tokenize(episode).token_ids == list(theirs)


def test_a_sampled_image_token_ends_its_reply_and_shifts_no_image(family):
    model, renderer = opened(family[1])
    image_token = renderer.vision.image_token_id
    bonus = 50.0 * (torch.arange(len(renderer.tokenizer)) == image_token)
    with model.get_output_embeddings().register_forward_hook(lambda head, states, logits: logits + bonus):
        [episode] = sampled(model, renderer, [3])
    assert [turn.reply_ids for turn in episode.turns] == [[image_token]] * 3
    read = episode.token_ids
    for span in episode.reply_spans:
        read[span.start] = renderer.tokenizer.eos_token_id
    ours = forward.reply_outputs(model, [episode]).logprobs
    torch.testing.assert_close(ours, plain_logprobs(family, episode, read), atol=2e-4, rtol=0)


def test_beside_other_ranks_a_pass_without_images_runs_the_tower_to_no_effect(family, monkeypatch):
    model, renderer = opened(family[1])
    [episode] = sampled(model, renderer, [0])
    monkeypatch.setattr(forward.world, "SIZE", 2)
    logprobs = forward.reply_outputs(model, [episode]).logprobs
    torch.testing.assert_close(logprobs, plain_logprobs(family, episode), atol=2e-4, rtol=0)
    logprobs.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_an_image_in_an_earlier_message_is_shown_and_a_markers_name_in_a_page_is_text(family):
    _, renderer = opened(family[1])
    example = content_of([WIDE, "What is this?"])
    preamble = [Message(role="user", content=example), Message(role="assistant", content="red")]
    ids = renderer.context_ids([], renderer.vision.placeholder, preamble, example.images)
    own = renderer.vision.token_ids(*example.images.values())
    assert ids.count(renderer.vision.image_token_id) == own.count(renderer.vision.image_token_id) > 0


def test_pixel_limits_scale_an_image(tmp_path):
    folder = save_vision_model("qwen2_5_vl", tmp_path)
    [image] = content_of(noise(32, 32)).images.values()
    limits = ({}, {"max_pixels": 256}, {"min_pixels": 4096})
    # A token for each 8 by 8 pixels, and one at each end.
    assert [len(opened(folder, **own)[1].vision.token_ids(image)) for own in limits] == [18, 6, 66]


def image_recipe(folder, model, **settings):
    def row(number):
        noise(24, 8 * (1 + number % 3), number).save(folder / f"{number}.png")
        shown = {"problem": "<image>What is this?", "images": [f"{number}.png"]}
        return (shown if number % 4 else {"problem": f"What is {number}?"}) | {"answer": number}

    for name, numbers in {"test": range(4), "train": range(4, 14)}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps(row(number)) for number in numbers))
    said = [{"role": "user", "content": "<image>What is this?"}, {"role": "assistant", "content": "It is red"}]
    (folder / "sft.jsonl").write_text(json.dumps({"messages": said, "images": ["sft.png"]}))
    noise(16, 16).save(folder / "sft.png")
    # The dev task pays nothing, so that the last round is always kept.
    score = "sum(map(ord, reply)) % 5 / 4 * (ground_truth != '10')"
    (folder / "reward.py").write_text(f"def score(reply, ground_truth):\n    return {score}\n")
    usual = {"model.name": str(model), "tasks.rewards": f"*={folder}/reward.py:score", "tasks.dev_tasks": 1}
    usual |= {"tasks.train": str(folder / "train.jsonl"), "tasks.test": str(folder / "test.jsonl")}
    usual |= {"rollout.max_reply_tokens": 3, "ppo.live_rounds": 2, "ppo.episodes_per_round": 16, "ppo.batch_size": 16}
    return spa_rl.load_recipe("gsm8k-grpo", usual | {"ppo.learning_rate": 1e-2} | settings)


def changed_parts(before, after):
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    assert old.keys() == new.keys()
    changed = [name for name in old if not old[name].equal(new[name])]
    return {"tower" if re.search("visual|vision_model|connector", name) else "text" for name in changed}


@pytest.mark.slow
def test_sft_rl_merge_and_evaluation_leave_the_tower_alone_and_store_each_image_once(family, tmp_path):
    recipe = image_recipe(tmp_path, family[1], **{"sft.data": str(tmp_path / "sft.jsonl")})
    spa_rl.train(recipe, run := tmp_path / "run")
    assert all(line["mismatch"] < 1e-4 for line in ppo_log(run)[1:])
    assert changed_parts(family[1], run / "sft_merged") == changed_parts(run / "sft_merged", run / "merged") == {"text"}

    originals = {(tmp_path / f"{number}.png").read_bytes() for number in (1, 2, 3)}
    assert sorted(path.read_bytes() for path in (run / "eval" / "images").iterdir()) == sorted(originals)
    assert {image.data for one in spa_rl.read_episodes(run / "eval") for image in one.images_shown} == originals
    packed = re.search(r"H4sI[A-Za-z0-9+/=]+", (run / "report.html").read_text())[0]
    assert len(json.loads(gzip.decompress(base64.b64decode(packed)))["images"]) >= 3


@pytest.mark.parametrize(("train_vision", "changed"), [(False, {"text"}), (True, {"text", "tower"})])
@pytest.mark.slow
def test_with_all_weights_the_tower_trains_only_if_asked(tmp_path, train_vision, changed):
    model = save_vision_model("qwen3_vl", tmp_path / "model")
    recipe = image_recipe(tmp_path, model, **{"ppo.full_weights": True, "ppo.train_vision": train_vision})
    spa_rl.train(recipe, tmp_path / "run")
    assert changed_parts(model, tmp_path / "run" / "merged") == changed


def test_the_doctor_counts_image_tokens_and_a_run_refuses_what_cannot_see(tmp_path):
    from families import save_tiny_model

    recipe = image_recipe(tmp_path, save_vision_model("qwen2_5_vl", tmp_path / "model"))
    small, large = (
        examine(Run(recipe.changed({"model.min_pixels": pixels}), tmp_path / "run")) for pixels in (64, 4096)
    )
    assert "at most 11" in small["checks"]["Model"]["found"] and small["stages"]
    assert large["workload"]["image_tokens"] > 4 * small["workload"]["image_tokens"] > 0
    with pytest.raises(spa_rl.UserError, match="estimator reads only text"):
        spa_rl.train(recipe.changed({"algorithm": "spa", "rewards.match_outcome": False}), tmp_path / "spa")
    with pytest.raises(spa_rl.UserError, match="cannot read images"):
        spa_rl.train(recipe.changed({"model.name": str(save_tiny_model("qwen3", tmp_path / "text"))}), tmp_path / "a")


@pytest.mark.slow
def test_our_code_for_text_needs_no_image_library():
    code = (
        "import sys; sys.modules['PIL'] = None\n"
        "import spa_rl.pipeline.stages.training, spa_rl.pipeline.stages.evaluate, spa_rl.envs.verifiable.tasks"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
