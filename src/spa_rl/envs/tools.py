"""Answering a reply's tool calls."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from errno import ENAMETOOLONG
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from spa_rl.data.images import Content, is_image
from spa_rl.data.tool_calls import Schema
from spa_rl.data.tool_formats import HERMES
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.tool_schemas import fault_in

_IMAGE_FILE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|II\*\0|MM\0\*", re.DOTALL)
_ERRORS_OF_A_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
# The statuses below 500 that no other arguments would have avoided.
_STATUSES_OF_THE_HARNESS = (401, 407, 408, 429)


def answer_calls(reply: str, tools: Sequence[Schema], call: Callable[[str, dict[str, Any]], Step]) -> Step | None:
    """Make a reply's calls in order, up to one that ends the episode.

    If any call is malformed, none is made. Return None for a reply with no call.
    """
    tool_format = getattr(reply, "tool_format", HERMES)
    if not (calls := tool_format.read(reply, tools).calls):
        return None
    action = "; ".join(f"{one[0]}({json.dumps(one[1], ensure_ascii=False)})" if one else "?" for one in calls)
    faults = [_fault(one[0], one[1], tools) if one else tool_format.rule for one in calls]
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


def is_about_arguments(error: BaseException) -> bool:
    """Whether the model named a file or a page that cannot be had."""
    if status := _status_of(error):
        return status < 500 and status not in _STATUSES_OF_THE_HARNESS
    return isinstance(error, _ERRORS_OF_A_PATH) or getattr(error, "errno", None) == ENAMETOOLONG


# The errors of Python, httpx and aiohttp. They go by name, since a user may have any of these clients or none.
_LOST_CONNECTIONS = {
    *("ConnectionError", "TimeoutError", "gaierror"),
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ClientConnectionError"),
}


def is_outage(error: BaseException) -> bool:
    """Whether the machine or a server failed. Clients such as httpx wrap that in errors which are no `OSError`."""
    if isinstance(error, OSError) or _status_of(error):
        return not is_about_arguments(error)
    causes: list[BaseException] = []
    # A built-in error, such as `ValueError`, is the tool's own word on what happened.
    cause = None if type(error).__module__ == "builtins" else error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    names = {kind.__name__ for one in causes for kind in type(one).__mro__}
    return bool(names & _LOST_CONNECTIONS)


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP status of an error from requests, httpx, urllib or aiohttp."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def as_step_values(result: Any) -> tuple[Any, ...] | None:
    """Bring a tool's result to the form that `step` returns. Return None for a tuple that could be a row or a step."""
    if isinstance(result, tuple) and {"reward", "done"} & set(getattr(result, "_fields", ["reward"])):
        if len(result) in (3, 4) and _is_flag(result[2]):
            return _as_observation(result[0]), *result[1:]
        if len(result) > 1 and hasattr(result[1], "__float__"):
            return None
    return _as_observation(result), 0.0, False


def _is_flag(value: Any) -> bool:
    return value is None or (not hasattr(value, "__len__") and value in (0, 1))


def _as_observation(result: Any) -> Any:
    """JSON, unless it is text or has an image."""
    if isinstance(result, str):
        return result
    parts = result if isinstance(result, list) else [result]
    others = [part for part in parts if not _is_picture(part)]
    # A listing of files is not meant to be looked at, though some of them may be images.
    if len(others) < len(parts) and not any(isinstance(part, Path) for part in others):
        return [part if _is_picture(part) else _as_observation(part) for part in parts]
    plain = _plain(result)
    return plain if isinstance(result, bytes | Path) else json.dumps(plain, ensure_ascii=False)


def _is_picture(part: Any) -> bool:
    """`is_image` takes any path, bytes or table for one, and a tool has other reasons to return those."""
    if isinstance(part, Path):
        with suppress(OSError):
            if part.is_file():
                with part.open("rb") as file:
                    return _is_picture(file.read(16))
        return False
    if isinstance(part, bytes):
        return bool(_IMAGE_FILE.match(part))
    if is_image(part) and len(getattr(part, "shape", ())) == 2:
        return getattr(getattr(part, "dtype", None), "kind", None) in ("u", "b")
    return is_image(part)


def _plain(value: Any) -> Any:
    """Convert a value to data that JSON can hold. Its `repr` might show the model an address and not the content."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, BaseModel):
        return _plain(value.model_dump(by_alias=True))
    if is_dataclass(value):
        return {one.name: _plain(getattr(value, one.name)) for one in fields(value)}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if hasattr(value, "iterrows"):
        return _plain(value.to_dict("records"))
    if callable(getattr(value, "keys", None)):
        return {str(_plain(key)): _plain(inner) for key, inner in dict(value).items()}
    if hasattr(value, "tolist") or isinstance(value, set | frozenset):
        return _plain(as_plain_data(value))
    if isinstance(value, Iterable):
        return [_plain(inner) for inner in value]
    if hasattr(value, "__dict__") and str(value) == object.__repr__(value):
        return {name: _plain(inner) for name, inner in vars(value).items() if not name.startswith("_")}
    return to_jsonable_python(value, fallback=str)


def as_plain_data(value: Any) -> Any:
    """Convert a user's value for `json.dumps`. An unknown type raises `ValueError`."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)
