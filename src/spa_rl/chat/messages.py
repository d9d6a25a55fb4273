"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from spa_rl.chat.reading import Dialogue
from spa_rl.data.chat import ChatReply, ChatRequest

_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def read_request(body: dict[str, Any]) -> ChatRequest:
    dialogue = Dialogue()
    if body.get("system"):
        dialogue.add("system", body["system"])
    for message in body["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for kind, same_kind in groupby(blocks, key=lambda block: block["type"]):
            if kind not in ("tool_use", "tool_result", "thinking"):
                dialogue.add(message["role"], list(same_kind))
                continue
            for block in same_kind:
                if kind == "tool_use":
                    dialogue.add_call(block.get("id"), block["name"], block.get("input"))
                elif kind == "tool_result":
                    dialogue.add_result(block.get("tool_use_id"), block.get("content"))
                else:
                    dialogue.add_reasoning(block["thinking"])
    dialogue.ask_for_format((body.get("output_config") or {}).get("format"))
    choice = body.get("tool_choice") or {"type": "auto"}
    return dialogue.as_request(
        body,
        body.get("stop_sequences"),
        max_tokens=body.get("max_tokens"),
        tool_choice=_TOOL_CHOICES[choice["type"]],
        tool_name=choice.get("name"),
    )


def write_reply(reply: ChatReply, call_id: str, body: dict[str, Any]) -> dict[str, Any]:
    message = reply.message
    blocks: list[dict[str, Any]] = []
    if message.reasoning:
        blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": call_id})
    if message.content or not message.calls:
        blocks.append({"type": "text", "text": message.content})
    for number, (name, arguments) in enumerate(message.calls):
        blocks.append({"type": "tool_use", "id": f"toolu_{call_id}_{number}", "name": name, "input": arguments})
    if reply.cut_off:
        reason = "max_tokens"
    else:
        reason = "tool_use" if message.calls else "stop_sequence" if reply.stop_string else "end_turn"
    return {
        "id": f"msg_{call_id}",
        "type": "message",
        "role": "assistant",
        "model": body.get("model", "policy"),
        "content": blocks,
        "stop_reason": reason,
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.n_prompt_tokens, "output_tokens": reply.n_reply_tokens},
    }


def write_stream(whole: dict[str, Any], body: dict[str, Any]) -> Iterator[str]:
    def event(kind: str, **fields: Any) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    yield event("message_start", message=whole | {"content": [], "stop_reason": None, "stop_sequence": None})
    for number, block in enumerate(whole["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty = block | {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield event("content_block_start", index=number, content_block=empty)
        yield event("content_block_delta", index=number, delta=delta)
        yield event("content_block_stop", index=number)
    ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    yield event("message_delta", delta=ending, usage=whole["usage"])
    yield event("message_stop")
