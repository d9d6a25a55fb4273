"""Tools and their calls in recorded dialogues. We keep those calls in Hermes's format, whatever the model writes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

# In OpenAI's layout: {"type": "function", "function": {"name", "description", "parameters"}}.
Schema = dict[str, Any]
Call = tuple[str, dict[str, Any]]

OPENING = "<tool_call>"
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
# Anthropic's and MCP's names for `parameters`.
_SCHEMA_KEYS = ("input_schema", "inputSchema")


def with_calls(text: str, calls: Sequence[Mapping[str, Any]]) -> str:
    """A reply's whole text, from a message's `content` and `tool_calls`. Raises `ValueError`."""
    parts = [text] if text else []
    for call in calls:
        function = call.get("function") or call if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError("one of its tool calls has no name")
        name = json.dumps(function["name"], ensure_ascii=False)
        arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
        parts.append(f'{OPENING}\n{{"name": {name}, "arguments": {_as_json_object(arguments, name)}}}\n</tool_call>')
    return "\n".join(parts)


def _as_json_object(arguments: Any, name: str) -> str:
    """Text that is an object already stays as it was written, as it does in a chat template."""
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    try:
        decoded = json.loads(written)
    except ValueError as error:
        raise ValueError(f"the arguments of its call of {name} are not JSON") from error
    if isinstance(decoded, str):
        return _as_json_object(decoded, name)
    if not isinstance(decoded, dict):
        raise ValueError(f"the arguments of its call of {name} are not a JSON object")
    return written


def as_schema(given: Any) -> Schema:
    """Read a tool's schema, with or without OpenAI's outer layer. Raises `ValueError`."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a tool's schema needs a name")
    if "function" in given:
        return dict(given)
    own = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items() if key != "type"}
    return {"type": "function", "function": own}
