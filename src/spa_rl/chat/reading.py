"""Helpers that the three APIs share to bring a request into the normal form."""

import json
from typing import Any

from spa_rl.data.chat import ChatMessage, ChatRequest
from spa_rl.data.images import without_false_marks
from spa_rl.data.tool_calls import Schema, as_schema

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def text_of(content: Any) -> str:
    """Join the parts of a message's content. Raises `ValueError` for a part that is no text."""
    if content is None or isinstance(content, str):
        return without_false_marks(content or "", {})
    for part in content:
        if part.get("type", "text") not in _TEXT_PARTS:
            raise ValueError(f"a message has a part of the type {part['type']}, and only text is supported")
    return text_of("\n".join(part["text"] for part in content))


def function_schema(tool: dict[str, Any]) -> Schema:
    """Keep what a chat template shows of a tool. Flags such as `strict` are for the server, not for the model."""
    if tool.get("type") not in (None, "function", "custom"):
        raise ValueError(f"it has a tool of the type {tool['type']}, and only functions are supported")
    function = as_schema(tool)["function"]
    shown = {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
    return {"type": "function", "function": shown}


class Dialogue:
    """Collects a request's messages, in order."""

    def __init__(self) -> None:
        self._messages: list[ChatMessage] = []
        self._call_ids: list[Any] = []
        # For each result since the last reply: the position of its call.
        self._answered: list[int] = []

    def add(self, role: str, content: Any) -> None:
        if role == "assistant":
            self._extend_reply(content=text_of(content))
        else:
            role = "system" if role == "developer" else role
            self._messages.append(ChatMessage.model_validate({"role": role, "content": text_of(content)}))
            self._answered = []

    def add_reasoning(self, reasoning: Any) -> None:
        self._extend_reply(reasoning=text_of(reasoning).strip())

    def add_call(self, call_id: Any, name: str, arguments: Any) -> None:
        try:
            parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
        except ValueError as error:
            raise ValueError(f"the arguments of an earlier call of {name} are not JSON") from error
        self._extend_reply(calls=[(name, parsed)])
        self._call_ids.append(call_id)

    def add_result(self, call_id: Any, content: Any) -> None:
        """Results of parallel calls may come in any order. The model sees no ids, so it gets the calls' order."""
        position = self._call_ids.index(call_id) if call_id in self._call_ids else len(self._call_ids)
        n_later = sum(other > position for other in self._answered)
        self._messages.insert(len(self._messages) - n_later, ChatMessage(role="tool", content=text_of(content)))
        self._answered.append(position)

    def ask_for_format(self, wanted: dict[str, Any] | None) -> None:
        """Ask for JSON in the system message. Masking logits would hide the policy's distribution from the trainer."""
        if not wanted or wanted["type"] == "text":
            return
        schema = wanted.get("json_schema", wanted).get("schema")
        instruction = "Answer with a JSON object alone."
        if schema:
            instruction += f" It must fit this schema: {json.dumps(schema, ensure_ascii=False)}"
        if self._messages and self._messages[0].role == "system":
            instruction = f"{self._messages.pop(0).content}\n\n{instruction}"
        self._messages.insert(0, ChatMessage(role="system", content=instruction))

    def as_request(self, body: dict[str, Any], stop: Any = None, **fields: Any) -> ChatRequest:
        messages = list(self._messages)
        prefill = ""
        if messages and messages[-1].role == "assistant":
            if messages[-1].calls:
                raise ValueError("its last message calls a tool, and no result follows")
            prefill = messages.pop().content
        tools = [function_schema(tool) for tool in body.get("tools") or ()]
        if not tools:
            fields |= {"tool_choice": "none", "tool_name": None}
        fields |= {key: body.get(key) for key in ("temperature", "top_p", "seed")}
        stop = [one for one in ([stop] if isinstance(stop, str) else stop or ()) if one]
        return ChatRequest(messages=messages, tools=tools, prefill=prefill, stop=stop, **fields)

    def _extend_reply(self, **parts: Any) -> None:
        """Add a part to the last reply, since some APIs send a reply's thinking, text and calls as separate items."""
        if not self._messages or self._messages[-1].role != "assistant":
            self._messages.append(ChatMessage(role="assistant"))
            self._call_ids = []
            self._answered = []
        reply = dict(self._messages.pop())
        for key, part in parts.items():
            gap = "\n" if isinstance(part, str) and part and reply[key] else part[:0]
            reply[key] = reply[key] + gap + part
        self._messages.append(ChatMessage(**reply))


def openai_tool_choice(choice: Any) -> dict[str, Any]:
    if isinstance(choice, dict):
        if choice.get("type", "function") != "function":
            raise ValueError(
                f"its tool_choice has the type {choice['type']}. Give auto, none, required or one function"
            )
        return {"tool_choice": "required", "tool_name": choice.get("function", choice)["name"]}
    return {"tool_choice": choice or "auto"}
