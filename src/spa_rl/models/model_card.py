"""The `README.md` beside a merged model, in the form that model hubs read."""

from importlib.metadata import version
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.runtime.files import write_text

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [spa-rl, agent]
---

# An agent for {tasks}

spa-rl {version} merged a LoRA adapter from {stage} into its base, which goes back to {base}.

`prompt.json` has the messages that came before each task, and whether thinking was on. Use the same, and keep earlier
turns exactly as they were sampled. It was trained on these tasks alone. Its scores are in its run's `report.html`.

## Recipe

```toml
{recipe}```
"""


def write_model_card(folder: Path, recipe: Recipe, tasks: str, stage: str) -> None:
    card = _CARD.format(
        tasks=tasks,
        version=version("spa-rl"),
        stage=stage,
        base=f"{recipe.model.name}, whose licence applies" if recipe.model.name else "a tiny Qwen3 that the run built",
        recipe=recipe.as_toml(),
    )
    write_text(folder / "README.md", card)
