"""A run's prompt, and a model's chat template, which is run on placeholders to learn how it writes a dialogue."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from jinja2 import TemplateError
from pydantic import BaseModel, Field
from transformers import PreTrainedTokenizerBase

from spa_rl.data.episode import Message
from spa_rl.data.tool_calls import Schema
from spa_rl.data.tool_formats import TOOL_FORMATS, ToolFormat
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, validate, write_json

_PROMPT_FILE = "prompt.json"


def placeholder() -> str:
    """Make a mark with a random part, so that no user's text can hold it."""
    return f"\ue000{secrets.token_hex(8)}\ue000"


FIRST_PAGE, REPLY, NEXT_PAGE = placeholder(), placeholder(), placeholder()


class Prompt(BaseModel):
    """The messages before the first observation. They are saved with the model, so evaluation uses the same ones."""

    version: Literal[1] = 1
    preamble: list[Message]
    thinking: bool = False
    # True for a mixture of environments. Each episode then opens with its own rules, and `preamble` has none.
    rules_in_episodes: bool = False
    # It takes the place of the model's own template, and is saved with the tokenizer.
    chat_template: str | None = Field(default=None, exclude=True)

    def followed_by(self, messages: Sequence[Message]) -> list[Message]:
        """A task's own system message takes the place of ours."""
        own_system = [message for message in messages if message.role == "system"]
        system = own_system or [message for message in self.preamble if message.role == "system"]
        return system + [message for message in (*self.preamble, *messages) if message.role != "system"]

    @classmethod
    def saved_in(cls, folder: Path) -> "Prompt | None":
        path = folder / _PROMPT_FILE
        return validate(cls, read_json(path), str(path)) if path.is_file() else None

    def save(self, folder: Path) -> None:
        write_json(folder / _PROMPT_FILE, self.model_dump())


class ChatTemplate:
    """A tokenizer's chat template under a prompt. A vision model's template takes a message's content as parts."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, content_as_parts: bool) -> None:
        tokenizer.chat_template = prompt.chat_template or tokenizer.chat_template
        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template. Use a chat model.")
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._content_as_parts = content_as_parts
        self.around_messages = lru_cache(64)(self._around_messages)
        self.keeps_reasoning = lru_cache(2)(self._keeps_reasoning)

    def render(self, *messages: Message, more: Sequence[Any] = (), tools: list[Schema] | None = None) -> str:
        dialogue = [*(message.model_dump() for message in self._prompt.followed_by(messages)), *more]
        for message in dialogue if self._content_as_parts else ():
            message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            text = self._tokenizer.apply_chat_template(
                dialogue, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=self._prompt.thinking
            )
        except TemplateError as error:
            has_system = dialogue[0]["role"] == "system"
            remedy = (
                "Unset prompt.system, and move any task's system message into its question, or use"
                if has_system
                else "Use"
            )
            raise UserError(
                f"The chat template of {self._tokenizer.name_or_path} refuses the dialogue: {error}. "
                f"{remedy} another model."
            ) from error
        return str(text)

    @cached_property
    def tool_format(self) -> ToolFormat:
        """The format in which the chat template writes a call."""
        call = {"type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
        more = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": NEXT_PAGE}]
        text = self.render(Message(role="user", content=FIRST_PAGE), more=more)
        for tool_format in TOOL_FORMATS:
            if tool_format.write_call("look", {"at": "it"}) in text and NEXT_PAGE in text:
                return tool_format
        raise UserError(
            f"The tasks have tools, and the chat template of {self._tokenizer.name_or_path or 'the model'} "
            "has no supported format for tool calls. Use a Qwen or Llama model, "
            "or set prompt.chat_template=chatml-tools."
        )

    @cached_property
    def quotes_results(self) -> bool:
        """Llama's template writes a tool's result as a JSON string."""
        return f'{NEXT_PAGE}\\"' in self._after_a_reply({"role": "tool", "content": f'{NEXT_PAGE}"'})

    def _keeps_reasoning(self, before_user: bool) -> bool:
        reply = {"role": "assistant", "content": "Yes.", "reasoning_content": REPLY}
        more = [reply, {"role": "user" if before_user else "tool", "content": NEXT_PAGE}]
        return REPLY in self.render(Message(role="user", content=FIRST_PAGE), more=more)

    def _after_a_reply(self, *messages: dict[str, str]) -> str:
        more = [{"role": "assistant", "content": REPLY}, *messages]
        return self.render(Message(role="user", content=FIRST_PAGE), more=more).split(REPLY)[1]

    def _around_messages(self, *roles: str) -> list[list[str | int]]:
        """Return the text and control tokens before, between and after the messages that follow a reply."""
        if "system" in roles and not self._shows_a_late_system_message():
            roles = tuple("user" if role == "system" else role for role in roles)
        text = self._after_a_reply(*({"role": role, "content": NEXT_PAGE} for role in roles))
        if text.count(NEXT_PAGE) != len(roles):
            raise UserError(
                f"The chat template of {self._tokenizer.name_or_path} leaves out one of these messages: "
                f"{', '.join(roles)}. Give it another template with prompt.chat_template."
            )
        added = self._tokenizer.get_added_vocab()
        markers = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")
        pieces = [[added.get(one, one) for one in markers.split(markup) if one] for markup in text.split(NEXT_PAGE)]
        return [pieces[0][1:], *pieces[1:]]

    def _shows_a_late_system_message(self) -> bool:
        try:
            return NEXT_PAGE in self._after_a_reply({"role": "system", "content": NEXT_PAGE})
        except UserError:
            return False
