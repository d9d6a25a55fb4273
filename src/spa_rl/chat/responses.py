"""OpenAI's Responses API. Nothing is stored on the server, so each request must hold its whole history."""

import json
import time
from collections.abc import Iterator
from typing import Any

from spa_rl.chat.reading import Dialogue, openai_tool_choice
from spa_rl.data.chat import ChatReply, ChatRequest

Event = tuple[str, dict[str, Any]]


def read_request(body: dict[str, Any]) -> ChatRequest:
    for key in ("previous_response_id", "conversation", "prompt", "background"):
        if body.get(key):
            raise ValueError(f"it has {key}, and this server stores nothing. Send the whole history as input")
    dialogue = Dialogue()
    if body.get("instructions"):
        dialogue.add("system", body["instructions"])
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            dialogue.add(item["role"], item.get("content"))
        elif kind == "function_call":
            dialogue.add_call(item.get("call_id"), item["name"], item.get("arguments"))
        elif kind == "function_call_output":
            dialogue.add_result(item.get("call_id"), item.get("output"))
        elif kind == "reasoning":
            dialogue.add_reasoning(item.get("content") or item.get("summary"))
        else:
            raise ValueError(f"its input has an item of the type {kind}, which is not supported")
    dialogue.ask_for_format((body.get("text") or {}).get("format"))
    choice = openai_tool_choice(body.get("tool_choice"))
    return dialogue.as_request(body, max_tokens=body.get("max_output_tokens"), **choice)


def write_reply(reply: ChatReply, call_id: str, body: dict[str, Any]) -> dict[str, Any]:
    message = reply.message
    output: list[dict[str, Any]] = []
    if message.reasoning:
        thought = {"type": "reasoning_text", "text": message.reasoning}
        output.append({"type": "reasoning", "id": f"rs_{call_id}", "summary": [], "content": [thought]})
    if message.content or not message.calls:
        text = {"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}
        output.append(
            {"type": "message", "id": f"msg_{call_id}", "role": "assistant", "status": "completed", "content": [text]}
        )
    for number, (name, arguments) in enumerate(message.calls):
        ids = {"id": f"fc_{call_id}_{number}", "call_id": f"call_{call_id}_{number}"}
        call = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        output.append({"type": "function_call", "status": "completed", **ids, **call})
    return {
        "id": f"resp_{call_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body.get("model", "policy"),
        "status": "incomplete" if reply.cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
        "error": None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": reply.n_prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.n_reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.n_prompt_tokens + reply.n_reply_tokens,
        },
    }


def write_stream(whole: dict[str, Any], body: dict[str, Any]) -> Iterator[str]:
    begun: dict[str, Any] = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events: list[Event] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for number, item in enumerate(whole["output"]):
        events += [(name, fields | {"output_index": number}) for name, fields in _events_of(item)]
    events.append((whole["status"], {"response": whole}))
    for number, (name, fields) in enumerate(events):
        data = {"type": f"response.{name}", "sequence_number": number, **fields}
        yield f"event: response.{name}\ndata: {json.dumps(data)}\n\n"


def _events_of(item: dict[str, Any]) -> Iterator[Event]:
    if item["type"] == "function_call":
        arguments = item["arguments"]
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", {"item_id": item["id"], "delta": arguments}
        yield "function_call_arguments.done", {"item_id": item["id"], "name": item["name"], "arguments": arguments}
    else:
        [part] = item["content"]
        place = {"item_id": item["id"], "content_index": 0}
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
