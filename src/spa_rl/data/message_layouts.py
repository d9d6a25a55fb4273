"""Reading other projects' messages, with calls, results and reasoning, into one text for each side of a turn."""

import json
from typing import Any

from spa_rl.data.tool_calls import OPENING, with_calls

Fields = dict[str, Any]

_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("tool", "function", "observation", "tool_response")
_REPLY_ROLES = ("assistant", "gpt", *_CALL_ROLES)
_CALL_PARTS = ("tool_call", "tool_use")
_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_USER_ROLES = ("user", "human")


def without_nulls(fields: Any) -> Any:
    """Parquet fills in every column that a row lacks."""
    return {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields


def has_calls(messages: Any) -> bool:
    return isinstance(messages, list) and any(isinstance(one, dict) and _calls_of(one) for one in messages)


def shows_tools_otherwise(messages: Any, names: list[str]) -> bool:
    """Whether a dialogue with no structured call has its own way to list or call these tools."""
    said = [one for one in messages if isinstance(one, dict)] if isinstance(messages, list) else []
    system = " ".join(str(_content_of(one)) for one in said if _role_of(one) in ("system", "developer"))
    replies = " ".join(str(_content_of(one)) for one in said if _role_of(one) in _REPLY_ROLES)
    if OPENING in replies:
        return "<tools>" in system
    has_results = any(_role_of(one) in _RESULT_ROLES for one in said)
    return has_results or any(name in system or name in replies for name in names)


def as_texts(messages: Any) -> Any:
    """A reply's reasoning and calls join its text, and their results become one message. Raises `ValueError`."""
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        return messages
    said: list[Fields] = []
    calls: list[Any] = []
    answers: list[Fields] = []
    for message in (one for whole in messages for one in _with_results_apart(without_nulls(whole))):
        if _role_of(message) in _RESULT_ROLES and (calls or _answers_tags(message, said)):
            answers.append(message)
            continue
        if not answers and said and _may_join(said[-1], message) and (more := _calls_of(message)):
            # Some layouts give a reply's text, and each of its calls, a message of its own.
            texts = (_content_of(said[-1]), _content_of(_with_whole_text(message)))
            said[-1] = said[-1] | {"value": "\n".join(str(text) for text in texts if text)}
            calls = calls + more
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


def _with_results_apart(message: Fields) -> list[Fields]:
    """Anthropic's layout has them as parts of the user's message."""
    if not (results := _parts(message, ("tool_result",))):
        return [message]
    apart = [{"role": "tool", "tool_call_id": one.get("tool_use_id"), "content": _content_of(one)} for one in results]
    rest = [part for part in _content_of(message) if part not in results]
    return [*apart, message | {"value": rest}] if rest else apart


def _may_join(reply: Fields, message: Fields) -> bool:
    """Whether two messages may be joined. A reply is trained on as a whole, or not at all."""
    trained = {bool(one.get("loss", one.get("weight", True))) for one in (reply, message)}
    return _role_of(reply) in _REPLY_ROLES and len(trained) == 1


def _answers_tags(result: Fields, said: list[Fields]) -> bool:
    """Whether a result needs the template's tags: it answers calls that were written with tags, and has none."""
    after_calls = bool(said) and _role_of(said[-1]) in _REPLY_ROLES and OPENING in str(_content_of(said[-1]))
    return after_calls and "<tool_response>" not in str(_content_of(result))


def _role_of(message: Fields) -> str:
    return str(message.get("from") or message.get("role")).strip().lower()


def _content_of(message: Fields) -> Any:
    return message.get("value", message.get("content", ""))


def _parts(message: Fields, kinds: tuple[str, ...]) -> list[Fields]:
    content = _content_of(message)
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("type") in kinds]


def _text_in(part: Fields) -> Any:
    return part["text"] if part.get("text") is not None else part.get("value")


def _reasoning_of(message: Fields) -> str:
    parts = _parts(message, _REASONING_PARTS)
    own = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    texts = [own] if own else [_text_in(part) or part.get(part["type"]) for part in parts]
    return "".join(text for text in texts if isinstance(text, str)).strip()


def text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
        if kind in (*_REASONING_PARTS, *_CALL_PARTS):
            continue
        if kind not in _TEXT_PARTS or not isinstance(_text_in(part), str):
            remedy = ". Put <image> in the text, and the image in a column, images" if "image" in str(kind) else ""
            raise ValueError(f"it has a part that is not text, of the type {kind}{remedy}")
        texts.append(_text_in(part))
    return "".join(texts)


def _calls_of(message: Fields) -> list[Any]:
    if _role_of(message) in _CALL_ROLES:
        if not isinstance(content := _content_of(message), str):
            return _decoded(content)
        # The turn may be written with tags already.
        calls = _thought_and_calls(content)[1]
        return [calls] if _is_tagged(calls) else _decoded(calls)
    parts = [_text_in(part) or part for part in _parts(message, _CALL_PARTS)]
    return _decoded(message.get("tool_calls") or message.get("function_call") or parts)


def _thought_and_calls(text: str) -> tuple[str, str]:
    """Split a reply into its thought and its calls. A tag inside an argument is only text."""
    thought, closing, calls = text.partition("</think>")
    return (thought + closing, calls) if closing and not _is_json_like(text) else ("", text)


def _is_tagged(calls: str) -> bool:
    return OPENING in calls and not _is_json_like(calls)


def _is_json_like(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _decoded(calls: Any) -> list[Any]:
    """Return a list of calls from one call or a list. Each call may be JSON text."""
    if isinstance(calls, str):
        try:
            return _decoded(json.loads(calls) or [])
        except json.JSONDecodeError as error:
            raise ValueError("its tool calls are not JSON") from error
    return [call for one in calls for call in _decoded(one)] if isinstance(calls, list) else [calls]


def _with_whole_text(message: Fields) -> Fields:
    role, content, calls = _role_of(message), _content_of(message), _calls_of(message)
    text = "" if role in _CALL_ROLES and not isinstance(content, str) else text_of(content)
    if not isinstance(text, str) or not (calls or {"value", "content", "reasoning_content"} & message.keys()):
        return message
    if role in _CALL_ROLES:
        thought, rest = _thought_and_calls(text)
        role, text = "assistant", text if _is_tagged(rest) else with_calls(thought, calls)
    else:
        text = with_calls(text, calls)
    if (reasoning := _reasoning_of(message)) and "</think>" not in text:
        text = f"<think>\n{reasoning}\n</think>\n\n{text}"
    speaker = {"from": role} if {"from", "role"} & message.keys() else {}
    return message | speaker | {"value": text}


def _result_text(answer: Fields) -> str:
    content = _content_of(answer)
    is_parts = isinstance(content, list) and content and all(map(_is_part, content))
    return text_of(content) if isinstance(content, str) or is_parts else json.dumps(content, ensure_ascii=False)


def _is_part(one: Any) -> bool:
    """Whether a value is a part of a message. A search's hits may have a `type` too."""
    if not isinstance(one, dict):
        return False
    if one.get("type") in _TEXT_PARTS:
        return isinstance(_text_in(one), str)
    return one.get("type") in ("image", "image_url", "input_image")


def _in_order_of(calls: list[Any], answers: list[Fields]) -> list[Fields]:
    """A chat template shows no ids, so the model can pair a result with its call only by its position."""
    ids = [call.get("id") if isinstance(call, dict) else None for call in calls]
    answered = [answer.get("tool_call_id") for answer in answers]
    if not ids or not all(ids) or not all(answered):
        return answers
    if sorted(map(str, answered)) != sorted(map(str, ids)):
        raise ValueError(f"its results are for the calls {answered}, and the reply before them made {ids}")
    return sorted(answers, key=lambda answer: list(map(str, ids)).index(str(answer["tool_call_id"])))
