"""Answering a reply's tool calls."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import create_model

from spa_rl.data.images import Content
from spa_rl.data.tool_calls import Schema, calls_in
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.replies import without_thinking

_MALFORMED = 'A call must be one JSON object, with "name" and "arguments", between <tool_call> and </tool_call>.'
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


def schema_of(function: Callable[..., Any]) -> Schema:
    """From its annotations and its docstring, in which `Args:` may describe each parameter."""
    return _schema_of(getattr(function, "__func__", function), inspect.ismethod(function))


@cache
def _schema_of(function: Callable[..., Any], is_method: bool) -> Schema:
    summary, _, about = (inspect.getdoc(function) or "").partition("Args:")
    descriptions = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", about, re.MULTILINE))
    fields: dict[str, Any] = {}
    for one in list(inspect.signature(function, eval_str=True).parameters.values())[is_method:]:
        if one.annotation is one.empty:
            raise ValueError(f"the parameter {one.name} of {function.__name__} needs a type")
        fields[one.name] = one.annotation, ... if one.default is one.empty else one.default
    parameters = create_model(function.__name__, **fields).model_json_schema()
    del parameters["title"]
    for name, own in parameters["properties"].items():
        own.pop("title", None)
        own |= {"description": descriptions[name]} if name in descriptions else {}
    described = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    return {"type": "function", "function": described}


def answer_calls(reply: str, tools: Sequence[Schema], call: Callable[[str, dict[str, Any]], Step]) -> Step | None:
    """In order, up to one that ends the episode. If any is malformed, none is made. None for a reply with no call."""
    if not (calls := calls_in(without_thinking(reply))):
        return None
    action = "; ".join(f"{one[0]}({json.dumps(one[1], ensure_ascii=False)})" if one else "?" for one in calls)
    faults = [_fault(*one, tools) if one else _MALFORMED for one in calls]
    if any(faults):
        errors = [f"Error: {fault}" if fault else "Not run, since another call is wrong." for fault in faults]
        return Step(as_results(errors), grounding.unparseable(action))
    steps = []
    for name, arguments in filter(None, calls):
        steps.append(call(name, arguments))
        if steps[-1].done:
            break
    return replace(
        steps[-1],
        observation=as_results([step.observation for step in steps]),
        grounding=min((step.grounding for step in steps), key=lambda check: check.score),
        reward=sum(step.reward for step in steps),
        success=next((step.success for step in reversed(steps) if step.success is not None), None),
        metrics={name: value for step in steps for name, value in step.metrics.items()},
    )


def as_results(results: Sequence[str]) -> Content:
    images = {found: image for result in results for found, image in getattr(result, "images", {}).items()}
    return Content("\n".join(results), images, [str(result) for result in results])


def _fault(name: str, arguments: dict[str, Any], tools: Sequence[Schema]) -> str | None:
    """It checks names, and each argument's own type and choices. What lies deeper is for the tool to check."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if name not in functions:
        return f"There is no tool {name}. The tools are: {', '.join(functions)}."
    parameters = functions[name].get("parameters") or {}
    properties = parameters.get("properties", {})
    if missing := [key for key in parameters.get("required", ()) if key not in arguments]:
        return f"{name} needs the argument {missing[0]}."
    for key, value in arguments.items():
        if key not in properties and not parameters.get("additionalProperties"):
            return f"{name} has no argument {key}."
        if not _fits(value, properties.get(key, {})):
            return f"The argument {key} of {name} must fit {json.dumps(properties[key])}."
    return None


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, choice) for choice in schema["anyOf"])
    kinds = schema.get("type", list(_TYPES))
    allowed = [kind for name in ([kinds] if isinstance(kinds, str) else kinds) for kind in _TYPES.get(name, ())]
    return type(value) in allowed and value in schema.get("enum", [value])
