"""The ways in which models write tool calls. A model's chat template decides which one applies."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from spa_rl.data.tool_calls import Call, Schema

# As in vLLM's parsers, the last call may lack its closing tag.
_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")
_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*")
# A value may hold the closing tag as text, so only a tag that the call's next part follows ends the value.
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class ParsedReply(NamedTuple):
    # The reply without its well-formed calls.
    text: str
    # None stands for a malformed call.
    calls: list[Call | None]


class ToolFormat(ABC):
    # A regular expression for the start of a call.
    start: str
    # What stands between a reply's text and its first call.
    gap = "\n"
    # What a model is told after a malformed call.
    rule: str

    @abstractmethod
    def opening(self, name: str | None) -> str:
        """Return the start of a call, of this tool or of any."""

    @abstractmethod
    def write_call(self, name: str, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def read_call(self, reply: str, position: int, tools: Sequence[Schema]) -> tuple[Call, int]:
        """Return the call whose `start` ends at this position, and the call's end. Raises `ValueError`."""

    def write(self, text: str, calls: Sequence[Call]) -> str:
        written = "\n".join(self.write_call(*call) for call in calls)
        return self.gap.join(part for part in (text, written) if part)

    def read(self, reply: str, tools: Sequence[Schema] = ()) -> ParsedReply:
        """Find the calls after the last think block. A tag inside an argument is only text."""
        tags = re.compile(f"</?think>|{self.start}", re.MULTILINE)
        found: list[tuple[Call | None, int, int]] = []
        thinking = False
        position = 0
        while tag := tags.search(reply, position):
            position = tag.end()
            if tag[0] == "</think>":
                found, thinking = [], False
            elif tag[0] == "<think>":
                thinking = True
            elif not thinking:
                try:
                    call, end = self.read_call(reply, position, tools)
                    json.dumps(call, ensure_ascii=False).encode()  # Half a surrogate pair could not be stored.
                    found.append((call, tag.start(), end))
                    position = end
                except (ValueError, RecursionError):
                    found.append((None, position, position))
        text = reply
        for _, start, end in reversed(found):
            text = text[:start] + text[end:]
        return ParsedReply(text.strip() if found else text, [call for call, _, _ in found])


class Hermes(ToolFormat):
    """JSON between tags, as Qwen2.5 and Qwen3 write it."""

    start = r"<tool_call>\s*"
    rule = 'A call must be one JSON object, with "name" and "arguments", between <tool_call> and </tool_call>.'

    def opening(self, name: str | None) -> str:
        return '<tool_call>\n{"name":' + (f' {_json(name)}, "arguments":' if name else "")

    def write_call(self, name: str, arguments: dict[str, Any]) -> str:
        return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"

    def read_call(self, reply: str, position: int, tools: Sequence[Schema]) -> tuple[Call, int]:
        call, end = _json_call(reply, position, "arguments")
        return call, _match(_CLOSING, reply, end).end()


class QwenXml(ToolFormat):
    """A tag for each argument, as Qwen3-Coder and Qwen3.5 write it. Only the tool's schema tells 5 from "5"."""

    start = r"<tool_call>\s*"
    gap = "\n\n"
    rule = (
        "A call must have this form: "
        "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>"
    )

    def opening(self, name: str | None) -> str:
        return "<tool_call>\n<function" + (f"={name}>\n" if name else "")

    def write_call(self, name: str, arguments: dict[str, Any]) -> str:
        values = {key: _json(value) if isinstance(value, dict | list) else value for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"{self.opening(name)}{parameters}</function>\n</tool_call>"

    def read_call(self, reply: str, position: int, tools: Sequence[Schema]) -> tuple[Call, int]:
        function = _match(_FUNCTION, reply, position)
        name = function[1].strip()
        schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
        arguments = {}
        position = function.end()
        while not reply.startswith("</function>", position):
            parameter = _match(_PARAMETER, reply, position)
            key = parameter[1].strip()
            declared = (schema or {}).get("properties", {}).get(key)
            arguments[key] = _typed(parameter[2], _types_of(declared, schema))
            position = parameter.end()
        return (name, arguments), _match(_CLOSING, reply, position + len("</function>")).end()


class LlamaJson(ToolFormat):
    """Bare JSON at the start of a line, as Llama 3.1 to 3.3 write it."""

    start = (
        r"^[ \t]*(?:<\|python_tag\|>)?"
        r'\{(?=\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
    )
    rule = 'A call must be one JSON object, with "name" and "parameters", on a line of its own.'

    def opening(self, name: str | None) -> str:
        return '{"name":' + (f' {_json(name)}, "parameters":' if name else "")

    def write_call(self, name: str, arguments: dict[str, Any]) -> str:
        return _json({"name": name, "parameters": arguments})

    def read_call(self, reply: str, position: int, tools: Sequence[Schema]) -> tuple[Call, int]:
        return _json_call(reply, position - 1, "parameters", "arguments")  # `start` ends after the brace.


HERMES = Hermes()
TOOL_FORMATS = (HERMES, QwenXml(), LlamaJson())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _match(pattern: re.Pattern[str], reply: str, position: int) -> re.Match[str]:
    if found := pattern.match(reply, position):
        return found
    raise ValueError("the call is malformed")


def _json_call(reply: str, position: int, *argument_keys: str) -> tuple[Call, int]:
    call, end = json.JSONDecoder().raw_decode(reply, position)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        for key in argument_keys:
            if isinstance(call.get(key), dict):
                return (call["name"], call[key]), end
    raise ValueError("the call has no name or no arguments")


def _types_of(declared: Any, whole_schema: Any) -> set[str]:
    """Return the JSON types that a parameter's schema allows. The set is empty if the schema does not say."""
    if not isinstance(declared, dict):
        return set()
    if reference := declared.get("$ref"):
        return _types_of(whole_schema.get("$defs", {}).get(reference.rpartition("/")[2]), whole_schema)
    named = declared.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    if any(isinstance(value, str) for value in declared.get("enum", [declared.get("const")])):
        types.add("string")
    for option in (*declared.get("anyOf", ()), *declared.get("oneOf", ())):
        types |= _types_of(option, whole_schema)
    return types


def _typed(text: str, types: set[str]) -> Any:
    """Text that fits no other type stays text. The tool's own check then says what is wrong with it."""
    with suppress(ValueError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        fitting = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}
        if "string" not in types or types & ({"null"} if value is None else fitting.get(type(value), set())):
            return value
    return text
