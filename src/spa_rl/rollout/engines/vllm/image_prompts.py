"""A prompt with images, for vLLM's chat route. Version 0.19.1 takes images on no route that takes token ids.

So the prompt goes as text, through a template that only repeats it, and the server's tokens are compared with ours.
"""

import json
from typing import Any

from spa_rl.config.model import ModelConfig
from spa_rl.data.images import as_png, data_url
from spa_rl.models.vision import Vision
from spa_rl.rollout.engine import Request
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError


class ImagePrompts:
    def __init__(self, vision: Vision, settings: ModelConfig) -> None:
        self._vision = vision
        self._options = settings.processor_options
        self._has_warned = False

    def prompt(self, request: Request) -> dict[str, Any]:
        urls = [data_url(as_png(self._vision.fitted(image)), "png") for image in request.images]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {
            "messages": [{"role": "user", "content": parts}],
            "chat_template": "{{ whole_prompt }}",
            "chat_template_kwargs": {"whole_prompt": self._vision.as_text(request.prompt_ids, request.images)},
            "add_special_tokens": False,
        }

    def require_same(self, request: Request, read: list[int], url: str) -> None:
        ours, theirs = (token_ids.count(self._vision.image_token_id) for token_ids in (request.prompt_ids, read))
        if ours != theirs:
            raise UserError(
                f"{url} makes {theirs} tokens of a prompt's images, and we make {ours}. "
                f"Start it with --mm-processor-kwargs '{json.dumps(self._options)}', which is model.processor_options."
            )
        if read != request.prompt_ids and not self._has_warned:
            self._has_warned = True
            warn(
                "Beside images, vLLM takes a prompt as text, and has split one into other tokens than ours. "
                "That happens to earlier replies. The log's `mismatch` shows how much it matters."
            )
