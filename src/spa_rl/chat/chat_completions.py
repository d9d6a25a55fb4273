"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator
from typing import Any

from spa_rl.chat.reading import Dialogue, openai_tool_choice
from spa_rl.data.chat import ChatMessage, ChatReply, ChatRequest


def read_request(body: dict[str, Any]) -> ChatRequest:
    if (body.get("n") or 1) != 1:
        raise ValueError("it asks for several choices. Make one call for each")
    if body.get("logprobs"):
        raise ValueError("it asks for logprobs, which are not sent")
    if body.get("functions"):
        raise ValueError("it has the outdated key functions. Send tools instead")
    dialogue = Dialogue()
    for message in body["messages"]:
        if message["role"] == "tool":
            dialogue.add_result(message.get("tool_call_id"), message.get("content"))
            continue
        dialogue.add(message["role"], message.get("content"))
        if message["role"] == "assistant":
            dialogue.add_reasoning(message.get("reasoning_content") or message.get("reasoning"))
            for call in message.get("tool_calls") or ():
                dialogue.add_call(call.get("id"), call["function"]["name"], call["function"].get("arguments"))
    dialogue.ask_for_format(body.get("response_format"))
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    return dialogue.as_request(body, body.get("stop"), max_tokens=limit, **openai_tool_choice(body.get("tool_choice")))


def write_message(message: ChatMessage, call_id: str) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if message.calls:
        written["content"] = message.content or None
        written["tool_calls"] = [
            {
                "id": f"call_{call_id}_{number}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for number, (name, arguments) in enumerate(message.calls)
        ]
    return written


def write_reply(reply: ChatReply, call_id: str, body: dict[str, Any]) -> dict[str, Any]:
    finish = "length" if reply.cut_off else "tool_calls" if reply.message.calls else "stop"
    return {
        "id": f"chatcmpl-{call_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body.get("model", "policy"),
        "choices": [{"index": 0, "message": write_message(reply.message, call_id), "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.n_prompt_tokens,
            "completion_tokens": reply.n_reply_tokens,
            "total_tokens": reply.n_prompt_tokens + reply.n_reply_tokens,
        },
    }


def write_stream(whole: dict[str, Any], body: dict[str, Any]) -> Iterator[str]:
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(whole | {'object': 'chat.completion.chunk', 'usage': None} | chunk)}\n\n"
    yield "data: [DONE]\n\n"
