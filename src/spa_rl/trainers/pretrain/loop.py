"""Build a tiny Qwen3 and pre-train all its weights on the text of the expert episodes.

LoRA adapts what a model already knows. A base that was never downloaded knows nothing, so it first
learns to copy, and then the language of pages and replies. Without the copying drill, whether it ever
learns to copy an option from a page into a reply depends on the seed.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, Qwen3Config, Qwen3ForCausalLM, set_seed

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import PretrainConfig
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Episode, rows_of
from spa_rl.data.images import MARK
from spa_rl.data.renderer import Renderer
from spa_rl.data.tokenizing import tokenize_fitting
from spa_rl.envs.protocol import TaskSet
from spa_rl.models.batches import micro_batches, shuffled_batches
from spa_rl.models.family import takes_fast_path
from spa_rl.models.forward import trained_logprobs
from spa_rl.models.heads import logprobs_of
from spa_rl.models.loading import prepare_for_training
from spa_rl.models.packing import Pack
from spa_rl.models.tokenizer import train_tokenizer
from spa_rl.optim.checkpoints import train_in_steps
from spa_rl.optim.optimizer import Optimizer
from spa_rl.runtime import world
from spa_rl.runtime.console import say, track
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics, read_log
from spa_rl.runtime.ranks import DEVICE
from spa_rl.trainers.pretrain import tiny_vision
from spa_rl.trainers.pretrain.swapping import Swapper
from spa_rl.trainers.pretrain.word_sharing import sharing_words

_DRILL_ROWS = 32
_DRILL_LENGTH = 32


def pretrain(recipe: Recipe, tasks: TaskSet, prompt: Prompt, experts: list[Episode], out: Path) -> Metrics:
    if world.SIZE > 1:
        raise UserError(
            "One process pre-trains the tiny model. Run `spa-rl sft` without a launcher, or set model.name."
        )
    say("  No model.name is set, so a tiny Qwen3 is built and pre-trained on the training tasks' expert episodes.")
    settings = recipe.pretrain
    max_context = recipe.model.max_context
    texts = [text for episode in experts for turn in episode.turns for text in (turn.observation, turn.reply)]
    texts += [message.content for message in prompt.preamble]
    has_images = any(episode.images for episode in experts)
    if has_images:
        if settings.page_weight or settings.swap_share:
            raise UserError("The episodes have images. Set pretrain.page_weight=0 and pretrain.swap_share=0.")
        texts = [piece for text in texts for piece in MARK.split(text)[::2]]
    tokenizer = train_tokenizer(
        texts, tasks.stock_phrases, settings.vocabulary, tasks.passage_patterns, settings.passages, settings.template
    )
    vision = tiny_vision.save_processor(tokenizer, recipe.model, out) if has_images else None
    renderer = Renderer(vision.tokenizer if vision else tokenizer, prompt, vision)
    episodes = tokenize_fitting(experts, renderer, max_context, recipe.skip_bad_records, recipe.rollout.history_turns)

    set_seed(recipe.seed_for("base"))
    config = tiny_config(settings, len(renderer.tokenizer), max_context, renderer.end_id)
    model = (tiny_vision.new_model(config, vision) if vision else Qwen3ForCausalLM(config)).to(DEVICE)
    prepare_for_training(model, recipe.model)
    with sharing_words(model, renderer.tokenizer) if settings.share_words else nullcontext():
        optimizer = _train(model, episodes, recipe, out)
    model.save_pretrained(out)
    renderer.save(out)
    return {
        "parameters": model.num_parameters(),
        "episodes": len(episodes),
        "left_out_too_long": len(experts) - len(episodes),
        "loss": read_log(out)[-1]["loss"],
        "skipped_steps": optimizer.skipped_steps,
    }


def _train(model: PreTrainedModel, episodes: list[Episode], recipe: Recipe, out: Path) -> Optimizer:
    settings = recipe.pretrain
    vocabulary = model.get_input_embeddings().num_embeddings
    optimizer = Optimizer(model, settings, settings.copy_steps + settings.steps)

    def update(batch: Tensor | Sequence[Episode]) -> dict[str, float]:
        if isinstance(batch, Tensor):
            return optimizer.step([batch], lambda rows: {"loss": model(rows, labels=rows, use_cache=False).loss})
        rows = rows_of(batch)
        split = micro_batches(model, rows, settings.micro_batch_tokens)
        return optimizer.step(split, partial(_loss, model, settings.page_weight, rows))

    rng = recipe.rng("copying")
    drills = (_repeating_rows(vocabulary, rng) for _ in range(settings.copy_steps))
    text: Iterator[Sequence[Episode]]
    text = islice(shuffled_batches(episodes, settings.batch_size, settings.steps, recipe.rng("base")), settings.steps)
    if settings.swap_share:
        swapper = Swapper(episodes, vocabulary, settings.swap_share, recipe.rng("swapping"))
        text = ([swapper.swap(episode) for episode in batch] for batch in text)
    batches: Iterator[Any] = track(chain(drills, text), "pre-training", settings.copy_steps + settings.steps)
    train_in_steps(optimizer, out, settings.checkpoint_minutes, batches, update)
    return optimizer


def tiny_config(settings: PretrainConfig, vocabulary: int, max_context: int, end_id: int | None = None) -> Qwen3Config:
    return Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=settings.hidden_size,
        intermediate_size=2 * settings.hidden_size,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        num_key_value_heads=settings.heads,
        head_dim=settings.hidden_size // settings.heads,
        max_position_embeddings=max_context,
        tie_word_embeddings=True,
        eos_token_id=end_id,
    )


def _repeating_rows(vocabulary: int, rng: random.Random) -> Tensor:
    """Make rows that each repeat a few random tokens, so that the model can predict them only by looking back."""
    phrases = [rng.choices(range(vocabulary), k=rng.randint(3, 12)) for _ in range(_DRILL_ROWS)]
    return torch.tensor([list(islice(cycle(phrase), _DRILL_LENGTH)) for phrase in phrases], device=DEVICE)


def _loss(
    model: PreTrainedModel, page_weight: float, batch: Sequence[Episode], micro_batch: Sequence[Episode]
) -> dict[str, Tensor]:
    """The micro-batch's share of the mean loss on replies, plus `page_weight` times the mean loss on the rest."""
    n_replies = sum(len(span) for episode in batch for span in episode.trained_spans)
    if not takes_fast_path(model):
        return {"loss": -trained_logprobs(model, model, micro_batch).sum() / n_replies}
    if not page_weight:
        pack, targets = Pack.predicting_replies(micro_batch)
        logprobs = logprobs_of(model, pack.hidden_states(model), targets)
        return {"loss": -logprobs.sum() / n_replies}
    n_others = sum(episode.n_tokens for episode in batch) - n_replies
    rows = [episode.token_ids for episode in micro_batch]
    weights = []
    for episode in micro_batch:
        replies = {position for span in episode.trained_spans for position in span}
        weights += [1 / n_replies if at in replies else page_weight / n_others for at in range(1, episode.n_tokens)]
    hidden = Pack(rows, [range(len(row) - 1) for row in rows]).hidden_states(model)
    logprobs = logprobs_of(model, hidden, torch.tensor([token for row in rows for token in row[1:]], device=DEVICE))
    return {"loss": -logprobs @ logprobs.new_tensor(weights)}
