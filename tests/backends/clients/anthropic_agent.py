"""A tool loop on Anthropic's SDK. It asks for each reply twice, so that a stream is held to the plain form."""

import json
import os
from pathlib import Path

from anthropic import Anthropic

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"name": "add", "description": "Add two numbers.", "input_schema": NUMBERS}]
client = Anthropic()
messages = [{"role": "user", "content": json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"]}]
agreed = True
while True:
    request = {"model": "any", "max_tokens": 200, "messages": messages, "tools": TOOLS}
    plain = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        reply = stream.get_final_message()
    contents = [[getattr(block, "text", None) or block.input for block in one.content] for one in (plain, reply)]
    agreed &= contents[0] == contents[1] and plain.stop_reason == reply.stop_reason
    if reply.stop_reason != "tool_use":
        break
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": one.id, "content": str(sum(one.input.values()))} for one in calls]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
result = {"answer": reply.content[0].text, "metrics": {"stream_agreed": agreed}}
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps(result))
