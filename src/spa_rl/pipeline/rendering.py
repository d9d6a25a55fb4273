"""A run's prompt, and what reads and samples a model under it."""

from pathlib import Path

from spa_rl.data.episode import Message
from spa_rl.data.renderer import Prompt, Renderer
from spa_rl.models.vision import load_vision
from spa_rl.pipeline.run import Run
from spa_rl.rollout.factory import RolloutFactory
from spa_rl.runtime.console import say


def build_prompt(run: Run) -> Prompt:
    settings = run.recipe.prompt
    preamble = [Message(role="system", content=settings.system)] if settings.system else []
    rules = run.source.rules if settings.rules is None else settings.rules
    if rules:
        preamble += [Message(role="user", content=rules), Message(role="assistant", content="OK")]
    return Prompt(preamble=preamble, thinking=settings.thinking)


def load_renderer(run: Run, model: Path, *other_homes: Path) -> Renderer:
    """The model's tokenizer, with the prompt saved in the first of these folders that has one."""
    prompt = next(filter(None, map(Prompt.saved_in, (*other_homes, model))), None)
    if prompt is None and run.recipe.uses_sft:
        say(f"  {model} has no saved prompt, so the recipe's is used.")
    return Renderer.load(model, prompt or build_prompt(run), load_vision(model, run.recipe.model))


def rollouts_of(run: Run, model: Path) -> RolloutFactory:
    return RolloutFactory(run.recipe, run.source, model, load_renderer(run, model))
