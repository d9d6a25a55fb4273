"""Answering a reply's tool calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from spa_rl.data.images import Content, is_image
from spa_rl.data.tool_calls import Schema, calls_in
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.tool_schemas import fault_in

_MALFORMED = 'A call must be one JSON object, with "name" and "arguments", between <tool_call> and </tool_call>.'


def answer_calls(reply: str, tools: Sequence[Schema], call: Callable[[str, dict[str, Any]], Step]) -> Step | None:
    """In order, up to one that ends the episode. If any is malformed, none is made. None for a reply with no call."""
    if not (calls := calls_in(reply)):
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
        grounding=min(
            (step.grounding for step in steps if step.grounding), key=lambda check: check.score, default=None
        ),
        reward=sum(step.reward for step in steps),
        success=next((step.success for step in reversed(steps) if step.success is not None), None),
        metrics={name: value for step in steps for name, value in step.metrics.items()},
    )


def as_results(results: Sequence[str]) -> Content:
    images = {found: image for result in results for found, image in getattr(result, "images", {}).items()}
    return Content("\n".join(results), images, [str(result) for result in results])


def _fault(name: str, arguments: dict[str, Any], tools: Sequence[Schema]) -> str | None:
    by_name = {tool["function"]["name"]: tool for tool in tools}
    if name not in by_name:
        return f"There is no tool {name}. The tools are: {', '.join(by_name)}."
    return fault_in(arguments, by_name[name])


def as_observation(result: Any) -> Any:
    """What a tool returned, as JSON unless it is text or has an image."""
    parts = result if isinstance(result, list) else [result]
    if isinstance(result, str) or any(map(is_image, parts)):
        return result
    return json.dumps(result, ensure_ascii=False, default=partial(as_plain_data, fallback=str))


def as_plain_data(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """For `json.dumps`, of a user's value. With no `fallback`, an unknown type raises `ValueError`."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value, fallback=fallback)
