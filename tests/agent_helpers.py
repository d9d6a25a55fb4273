"""What the tests of agent programs share. `run` plays whichever function a test has put in `PLAY`."""

import json

from openai import DefaultHttpxClient, OpenAI

from spa_rl.data.tool_formats import HERMES

PLAY = None
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = {"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": NUMBERS}}
_CONNECTIONS = DefaultHttpxClient()


def run(task, base_url, api_key):
    return PLAY(task, OpenAI(base_url=base_url, api_key=api_key, http_client=_CONNECTIONS, max_retries=0))


def ask(client, *messages, **options):
    """Messages that are text are the user's."""
    messages = [{"role": "user", "content": one} if isinstance(one, str) else one for one in messages]
    return client.chat.completions.create(model="any", messages=messages, **options).choices[0].message


def adder(task, base_url, api_key):
    """It calls its tool, and then starts a new context to give the answer."""
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=_CONNECTIONS)
    reply = ask(client, task["question"], tools=[ADD])
    if reply.tool_calls:
        total = sum(json.loads(reply.tool_calls[0].function.arguments).values())
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": str(total)}
        reply = ask(client, task["question"], reply, result, tools=[ADD])
    ask(client, "Goodbye.", max_tokens=2)
    return {"answer": reply.content}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_sums(folder):
    """Return the settings of a run in which a tiny model learns to add by a tool."""
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10 - a + 1)]
    rows = [{"question": f"What is {a} plus {b}?", "answer": a + b} for a, b in pairs]
    dialogues = []
    for number, (a, b) in enumerate(pairs * 3):
        # Clients describe one tool in different words, so the model must not depend on them.
        padding = {"title": "add_args " * (number % 7), "additionalProperties": False} if number % 3 else {}
        tool = {"type": "function", "function": ADD["function"] | {"parameters": NUMBERS | padding}}
        messages = [{"role": "system", "content": "Use the tool, and then give the number alone."}] * (number % 2)
        messages.append({"role": "user", "content": f"What is {a} plus {b}?"})
        messages.append({"role": "assistant", "content": HERMES.write_call("add", {"a": a, "b": b})})
        messages += [{"role": "tool", "content": str(a + b)}, {"role": "assistant", "content": str(a + b)}]
        dialogues.append({"messages": messages, "tools": [tool]})
    return {
        "algorithm": "spa",
        "agent.function": f"{__file__}:adder",
        "prompt.chat_template": "chatml-tools",
        "model.max_context": 8192,
        "tasks": {"train": write_rows(folder / "train.jsonl", rows[6:]), "dev_tasks": 4, "rewards": "*=maths"},
        "tasks.test": write_rows(folder / "test.jsonl", rows[:6]),
        "sft.data": write_rows(folder / "dialogues.jsonl", dialogues),
        "pretrain": {"copy_steps": 0, "steps": 200, "page_weight": 0, "swap_share": 0},
        "eval.tasks": 6,
        "ppo.group_size": 4,
    }
