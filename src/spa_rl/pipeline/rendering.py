"""A run's prompt, and what reads and samples a model under it."""

from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.data.chat_template import Prompt
from spa_rl.data.episode import Message
from spa_rl.data.renderer import Renderer
from spa_rl.models.vision import load_vision
from spa_rl.pipeline.run import Run
from spa_rl.rollout.factory import RolloutFactory
from spa_rl.runtime.console import say
from spa_rl.runtime.files import read_text


def build_prompt(run: Run) -> Prompt:
    settings = run.recipe.prompt
    preamble = [Message(role="system", content=settings.system)] if settings.system else []
    rules = run.source.rules if settings.rules is None else settings.rules
    if rules:
        preamble += [Message(role="user", content=rules), Message(role="assistant", content="OK")]
    return Prompt(
        preamble=preamble,
        thinking=settings.thinking,
        rules_in_episodes=_has_rules_in_episodes(run),
        chat_template=chat_template_of(run.recipe),
    )


def chat_template_of(recipe: Recipe) -> str | None:
    file = recipe.prompt.chat_template_file
    return read_text(file) if file else None


def _has_rules_in_episodes(run: Run) -> bool:
    return bool(run.recipe.environments) and run.recipe.prompt.rules is None


def load_renderer(run: Run, model: Path, *other_homes: Path) -> Renderer:
    """The model's tokenizer, with the prompt saved in the first of these folders that has one."""
    prompt = next(filter(None, map(Prompt.saved_in, (*other_homes, model))), None)
    if prompt is None and run.recipe.starts_from_sft:
        say(f"  {model} has no saved prompt, so the recipe's is used.")
    if prompt and (prompt.rules_in_episodes != _has_rules_in_episodes(run) or run.recipe.source_key == "agent"):
        # In or out of a mixture, the model must see its environment's rules exactly once. An agent brings its own.
        own = build_prompt(run)
        system = [message for message in prompt.preamble if message.role == "system"]
        rules = [message for message in own.preamble if message.role != "system"]
        prompt = Prompt(preamble=system + rules, thinking=prompt.thinking, rules_in_episodes=own.rules_in_episodes)
    prompt = prompt and prompt.model_copy(update={"chat_template": chat_template_of(run.recipe)})
    return _renderer_with(run, model, prompt or build_prompt(run))


def rollouts_of(run: Run, model: Path, prompt: Prompt | None = None) -> RolloutFactory:
    """Prepare to sample a model, under the prompt that it has saved unless another is given."""
    renderer = _renderer_with(run, model, prompt) if prompt else load_renderer(run, model)
    return RolloutFactory(run.recipe, run.source, model, renderer)


def _renderer_with(run: Run, model: Path, prompt: Prompt) -> Renderer:
    return Renderer.load(model, prompt, load_vision(model, run.recipe.model))
