"""A call of the model by an agent program, in one normal form for all APIs."""

import json
from typing import Literal

from pydantic import BaseModel, Field

from spa_rl.data.tool_calls import Call, Schema


class ChatMessage(BaseModel, frozen=True):
    """A chat message with no call ids. The results of an assistant's calls follow it in the order of the calls."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    calls: list[Call] = []
    reasoning: str = ""

    @property
    def as_text(self) -> str:
        """The message for a person to read."""
        thought = [f"<think>{self.reasoning}</think>"] if self.reasoning else []
        calls = [f"{name}({json.dumps(arguments, ensure_ascii=False)})" for name, arguments in self.calls]
        return "\n".join(filter(None, [*thought, self.content, *calls]))


class ChatRequest(BaseModel, frozen=True):
    # The last one is not the assistant's.
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Schema] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # With "required": the tool to call, if the client names one.
    tool_name: str | None = None
    # The start of the reply, if the client has written that itself.
    prefill: str = ""
    stop: list[str] = []
    max_tokens: int | None = Field(None, gt=0)
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None


class ChatReply(BaseModel, frozen=True):
    message: ChatMessage
    # Whether a limit on tokens ended it.
    cut_off: bool
    stop_string: str | None
    n_prompt_tokens: int
    n_reply_tokens: int


def split_reasoning(reply: str) -> tuple[str, str]:
    """Return the text of the think block that opens a reply, and the rest of the reply."""
    if not reply.lstrip().startswith("<think>"):
        return "", reply
    reasoning, _, rest = reply.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), rest.lstrip()
