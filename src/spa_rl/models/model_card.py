"""The `README.md` beside a merged model, in the form that model hubs read."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.config.sharing import shareable
from spa_rl.data.renderer import Renderer
from spa_rl.data.tool_calls import Schema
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


_SERVING = """
## Serve it

`spa-rl serve MODEL` answers OpenAI's and Anthropic's APIs with exactly the prompts of training. Another server, such as
`vllm serve`, applies the chat template to whatever the client sends. {differences}
"""


def _how_other_servers_differ(recipe: Recipe, renderer: Renderer, tools: Sequence[Schema]) -> str:
    points = []
    if renderer.prompt.preamble:
        points.append("The client must send the messages of `prompt.json` before its own.")
    if renderer.prompt.rules_in_episodes:
        points.append("The client must send its environment's rules and an `OK` before the task, to either server.")
    if renderer.has_thinking_switch:
        switch = json.dumps({"enable_thinking": renderer.prompt.thinking})
        points.append(f"The client must send `chat_template_kwargs` with `{switch}`.")
    if opening := renderer.opening_that_the_template_drops:
        points.append(f"In training, each earlier reply began with `{json.dumps(opening)}`. The template drops that.")
    if (count := recipe.rollout.history_turns) is not None:
        points.append(f"Training showed only the first message and the last {count} turns.")
    if tools:
        listed = "\n".join(f"    {json.dumps(tool, ensure_ascii=False)}" for tool in tools)
        points.append(f"The client must send these tools, to either server:\n\n{listed}")
    if not points:
        return "For this model, that gives the same text."
    return "That differs in these ways:\n\n" + "\n".join(f"- {point}" for point in points)


def write_model_card(
    folder: Path, recipe: Recipe, tasks: str, stage: str, renderer: Renderer, tools: Sequence[Schema]
) -> None:
    sees = family_of(folder)
    settings, left_out = shareable(recipe)
    card = (_CARD + (_LEFT_OUT if left_out else "") + ("" if sees else _FOR_TEXT + _SERVING)).format(
        differences=_how_other_servers_differ(recipe, renderer, tools),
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
