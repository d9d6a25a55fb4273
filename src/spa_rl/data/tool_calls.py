"""Tool calls as Qwen's chat templates write them, in what is known as Hermes's format."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

# In OpenAI's layout: {"type": "function", "function": {"name", "description", "parameters"}}.
Schema = dict[str, Any]

OPENING = "<tool_call>"
# Calls are read as vLLM's `hermes` parser reads them, so that a trained model works the same when it is served.
# The last call may lack its closing tag, and every call needs `arguments`.
_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def with_calls(text: str, calls: Sequence[Mapping[str, Any]]) -> str:
    """A reply's whole text, from a message's `content` and `tool_calls`. Raises `ValueError`."""
    parts = [text] if text else []
    for call in calls:
        function = call.get("function") or call if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError("one of its tool calls has no name")
        arguments = function.get("arguments") or {}
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        parts.append(f'{OPENING}\n{{"name": "{function["name"]}", "arguments": {written}}}\n</tool_call>')
    return "\n".join(parts)


def calls_in(reply: str) -> list[tuple[str, dict[str, Any]] | None]:
    """Each one's name and arguments, or None where it is malformed."""
    return [_parsed(body) for body in _CALL.findall(reply)]


def as_schema(given: Any) -> Schema:
    """With or without OpenAI's outer layer. Raises `ValueError`."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool's schema needs a name")
    return dict(given) if "function" in given else {"type": "function", "function": dict(given)}


def _parsed(body: str) -> tuple[str, dict[str, Any]] | None:
    try:
        call = json.loads(body)
        json.dumps(call, ensure_ascii=False).encode()  # Half a surrogate pair could be neither run nor stored.
    except (ValueError, RecursionError):
        return None
    if isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict):
        return call["name"], call["arguments"]
    return None
