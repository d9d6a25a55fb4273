"""The `README.md` beside a merged model, in the form that model hubs read."""

from importlib.metadata import version
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.config.sharing import shareable
from spa_rl.models.vision import family_of
from spa_rl.runtime.files import write_text

_CARD = """\
---
library_name: transformers
pipeline_tag: {pipeline}
tags: [spa-rl, agent]
---

# An agent for {tasks}

spa-rl {version} made it by {stage} from its base, which goes back to {base}.

It was trained on these tasks alone. Its scores are in its run's `report.html`.

## Run the agent

With this folder as `MODEL`, and the recipe's files in place:

```bash
spa-rl evaluate MODEL MODEL/recipe.toml --out scores
```

```python
import spa_rl

for turn in spa_rl.sample("MODEL", "MODEL/recipe.toml", tasks=1, temperature=0)[0].turns:
    print(turn.observation, turn.reply, sep="\\n")
```
"""
_LEFT_OUT = """
`recipe.toml` holds nothing that runs code or lowers a guard on your machine. So it lacks the run's values for these
keys: {keys}. Where it says `name-your-own`, add your own value to the command, as `key=value`.
"""
_FOR_TEXT = """
With transformers alone, this gives its first reply. `prompt.json` has the messages that came before each task. In later
turns, keep the earlier tokens exactly as they were sampled.

```python
import json

from transformers import AutoModelForCausalLM, AutoTokenizer

prompt = json.load(open("MODEL/prompt.json"))
tokenizer = AutoTokenizer.from_pretrained("MODEL")
messages = [*prompt["preamble"], {{"role": "user", "content": input("Observation: ")}}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, enable_thinking=prompt["thinking"], return_dict=True, return_tensors="pt"
)
tokens = AutoModelForCausalLM.from_pretrained("MODEL").generate(**inputs, max_new_tokens={reply}, do_sample=False)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```
"""


def write_model_card(folder: Path, recipe: Recipe, tasks: str, stage: str) -> None:
    sees = family_of(folder)
    settings, left_out = shareable(recipe)
    card = (_CARD + (_LEFT_OUT if left_out else "") + ("" if sees else _FOR_TEXT)).format(
        keys=", ".join(f"`{key}`" for key in left_out),
        pipeline="image-text-to-text" if sees else "text-generation",
        tasks=Path(tasks).name,
        version=version("spa-rl"),
        stage=stage,
        reply=recipe.rollout.max_reply_tokens,
        base=f"{recipe.model.name}, whose licence applies" if recipe.model.name else "a tiny Qwen3 that the run built",
    )
    write_text(folder / "README.md", card)
    write_text(folder / "recipe.toml", settings)
