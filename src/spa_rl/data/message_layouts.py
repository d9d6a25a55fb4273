"""Other projects' messages with calls, results and reasoning, brought to one text for each side of a turn."""

import json
from typing import Any

from spa_rl.data.tool_calls import OPENING, with_calls

Fields = dict[str, Any]

_RESULT_ROLES = ("tool", "function", "observation")
_USER_ROLES = ("user", "human")


def without_nulls(fields: Any) -> Any:
    """Parquet fills in every column that a row lacks."""
    return {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields


def has_calls(messages: Any) -> bool:
    return isinstance(messages, list) and any(isinstance(one, dict) and _calls_of(one) for one in messages)


def as_texts(messages: Any) -> Any:
    """A reply's reasoning and calls join its text, and their results become one message. Raises `ValueError`."""
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        return messages
    said: list[Fields] = []
    calls: list[Any] = []
    answers: list[Fields] = []
    for message in map(without_nulls, messages):
        if calls and _role_of(message) in _RESULT_ROLES:
            answers.append(message)
            continue
        if answers:
            results = [_result_text(answer) for answer in _in_order_of(calls, answers)]
            said.append({"role": "tool", "content": "\n".join(results), "tool_results": results})
        if answers and _role_of(message) in _USER_ROLES:
            remark = text_of(_content_of(message))
            said[-1] |= {"content": f"{said[-1]['content']}\n{remark}", "after_results": remark}
        else:
            said.append(_with_whole_text(message))
        calls, answers = _calls_of(message), []
    if answers:
        said.append({"role": "tool", "content": "\n".join(map(_result_text, answers))})
    return said


def _role_of(message: Fields) -> str:
    return str(message.get("from") or message.get("role")).strip().lower()


def _content_of(message: Fields) -> Any:
    return message.get("value", message.get("content", ""))


def _parts(message: Fields, kind: str) -> list[Any]:
    content = _content_of(message)
    parts = content if isinstance(content, list) else []
    return [_text_in(part) for part in parts if isinstance(part, dict) and part.get("type") == kind]


def _text_in(part: Fields) -> Any:
    return part["text"] if part.get("text") is not None else part.get("value")


def text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
        if kind in ("reasoning", "tool_call"):
            continue
        if kind not in ("text", "input_text", "output_text") or not isinstance(_text_in(part), str):
            remedy = ". Put <image> in the text, and the image in a column, images" if "image" in str(kind) else ""
            raise ValueError(f"it has a part that is not text, of the type {kind}{remedy}")
        texts.append(_text_in(part))
    return "".join(texts)


def _calls_of(message: Fields) -> list[Any]:
    if _role_of(message) == "function_call":
        # The turn may be written with tags already, or start with a thought.
        text = str(_content_of(message))
        return [text.partition(OPENING)[2]] if OPENING in text else _decoded(text.rpartition("</think>")[2])
    given = message.get("tool_calls") or message.get("function_call") or _parts(message, "tool_call")
    return _decoded(given)


def _decoded(calls: Any) -> list[Any]:
    """One call or a list of them, each of which may be JSON text."""
    if isinstance(calls, str):
        try:
            return _decoded(json.loads(calls) or [])
        except json.JSONDecodeError as error:
            raise ValueError("its tool calls are not JSON") from error
    return [call for one in calls for call in _decoded(one)] if isinstance(calls, list) else [calls]


def _with_whole_text(message: Fields) -> Fields:
    text = text_of(_content_of(message))
    calls = _calls_of(message)
    if not isinstance(text, str) or not (calls or {"value", "content", "reasoning_content"} & message.keys()):
        return message
    role = _role_of(message)
    if role == "function_call":
        thought, closing, _ = text.rpartition("</think>")
        role, text = "assistant", text if OPENING in text else with_calls(thought + closing, calls)
    else:
        text = with_calls(text, calls)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or "".join(_parts(message, "reasoning"))
    if isinstance(reasoning, str) and reasoning.strip() and "</think>" not in text:
        text = f"<think>\n{reasoning.strip()}\n</think>\n\n{text}"
    speaker = {"from": role} if {"from", "role"} & message.keys() else {}
    return message | speaker | {"value": text}


def _result_text(answer: Fields) -> str:
    content = _content_of(answer)
    is_parts = isinstance(content, list) and content and all(isinstance(one, dict) and "type" in one for one in content)
    return text_of(content) if isinstance(content, str) or is_parts else json.dumps(content, ensure_ascii=False)


def _in_order_of(calls: list[Any], answers: list[Fields]) -> list[Fields]:
    """A chat template shows no ids, so the model can pair a result with its call only by its position."""
    ids = [call.get("id") if isinstance(call, dict) else None for call in calls]
    answered = [answer.get("tool_call_id") for answer in answers]
    if not all(ids) or not all(answered):
        return answers
    if sorted(map(str, answered)) != sorted(map(str, ids)):
        raise ValueError(f"its results are for the calls {answered}, and the reply before them made {ids}")
    return sorted(answers, key=lambda answer: list(map(str, ids)).index(str(answer["tool_call_id"])))
