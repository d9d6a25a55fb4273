"""Build a tiny Qwen3 and pre-train all its weights on the text of the expert episodes.

LoRA adapts what a model already knows. A base that was never downloaded knows nothing, so it first
learns to copy, and then the language of pages and replies. Without the copying drill, whether it ever
learns to copy an option from a page into a reply depends on the seed.
"""

import random
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, Qwen3Config, Qwen3ForCausalLM, set_seed

from spa_rl.chat import Renderer
from spa_rl.config import PretrainSettings
from spa_rl.console import say, track
from spa_rl.episode import Episode, read_episodes
from spa_rl.pretrain.tokenizer import train_tokenizer
from spa_rl.run import Run, Summary
from spa_rl.training.batches import Batch, micro_batches, shuffled_batches
from spa_rl.training.experts import build_prompt, tokenise_fitting
from spa_rl.training.log import log_figures
from spa_rl.training.models import prepare_for_training
from spa_rl.training.optimiser import Optimiser
from spa_rl.training.ranks import DEVICE

_DRILL_ROWS, _DRILL_LENGTH = 32, 32


def pretrain(run: Run, out: Path) -> Summary:
    say("  No model.name is set, so a tiny Qwen3 is built and pre-trained on the training tasks' expert episodes.")
    settings, max_context = run.recipe.pretrain, run.recipe.model.max_context
    experts, prompt = read_episodes(run.path("experts")), build_prompt(run)
    texts = [text for episode in experts for turn in episode.turns for text in (turn.observation, turn.reply)]
    texts += [message.content for message in prompt.preamble]
    renderer = Renderer(train_tokenizer(texts, run.tasks.stock_phrases, settings.vocabulary), prompt)
    episodes = tokenise_fitting(experts, renderer, max_context)

    set_seed(run.seed("base"))
    model = Qwen3ForCausalLM(tiny_config(settings, len(renderer.tokenizer), max_context, renderer.end_id)).to(DEVICE)
    prepare_for_training(model, run.recipe.model)
    optimiser = Optimiser(model, settings, settings.copy_steps + settings.steps)
    rng = run.rng("copying")
    for _ in track(range(settings.copy_steps), "learning to copy"):
        rows = _repeating_rows(len(renderer.tokenizer), rng)
        optimiser.step([rows], lambda rows: {"loss": model(rows, labels=rows, use_cache=False).loss})
    batches = shuffled_batches(episodes, settings.batch_size, settings.steps, run.rng("base"))
    for step, batch in enumerate(track(islice(batches, settings.steps), "pre-training", settings.steps), 1):
        parts = micro_batches(batch, settings.micro_batch_size)
        loss = optimiser.step(parts, partial(_loss, model, settings.page_weight, batch))["loss"]
        log_figures(out, step=step, loss=loss)

    model.save_pretrained(out)
    renderer.save(out)
    return {
        "parameters": model.num_parameters(),
        "episodes": len(episodes),
        "left_out_too_long": len(experts) - len(episodes),
        "loss": loss,
        "skipped_steps": optimiser.skipped_steps,
    }


def tiny_config(
    settings: PretrainSettings, vocabulary: int, max_context: int, end_id: int | None = None
) -> Qwen3Config:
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
    """Each row repeats a few random tokens, so it can be predicted only by looking back."""
    phrases = [rng.choices(range(vocabulary), k=rng.randint(3, 12)) for _ in range(_DRILL_ROWS)]
    return torch.tensor([list(islice(cycle(phrase), _DRILL_LENGTH)) for phrase in phrases], device=DEVICE)


def _loss(
    model: PreTrainedModel, page_weight: float, whole: Sequence[Episode], part: Sequence[Episode]
) -> dict[str, Tensor]:
    """The part's share of the mean loss on replies, plus `page_weight` times the mean loss on the rest."""
    n_replies = sum(episode.n_reply_tokens for episode in whole)
    n_others = sum(episode.n_tokens for episode in whole) - n_replies
    batch = Batch.of(part)
    weights = torch.zeros(batch.token_ids.shape, device=DEVICE)
    for row, episode in enumerate(part):
        weights[row, 1 : episode.n_tokens] = page_weight / n_others
    weights = weights.flatten().index_fill(0, batch.reply_tokens, 1 / n_replies)
    positions = weights.nonzero().squeeze(1)
    return {"loss": -(batch.logprobs(model, batch.hidden_states(model), positions) * weights[positions]).sum()}
