"""A plain tool loop on the OpenAI SDK, which has the model summarise its old turns. Use it as agent.command."""

import json
import os
from pathlib import Path

from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": NUMBERS}}]
client = OpenAI()  # It reads OPENAI_BASE_URL and OPENAI_API_KEY.


def ask(messages, **options):
    return client.chat.completions.create(model="policy", messages=messages, **options).choices[0].message


def result_of(call):
    try:
        arguments = json.loads(call.function.arguments)
        return str(int(arguments["a"]) + int(arguments["b"]))
    except (KeyError, TypeError, ValueError) as error:
        return f"Error: {error!r}"


question = json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"]
messages = [{"role": "user", "content": question}]
while (reply := ask(messages, tools=TOOLS)).tool_calls:
    messages.append(reply)
    messages += [{"role": "tool", "tool_call_id": call.id, "content": result_of(call)} for call in reply.tool_calls]
    if len(messages) > 6:
        summary = ask([*messages, {"role": "user", "content": "Say briefly what you have found."}]).content
        messages = [{"role": "user", "content": f"{question}\nSo far: {summary}"}]
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps({"answer": reply.content}))
