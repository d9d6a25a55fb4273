"""An agent that shops through the shop's HTTP API, and keeps only its task and its last turns."""

import os

import httpx
from openai import DefaultHttpxClient, OpenAI

KEPT_TURNS = 4
shop = httpx.Client(base_url=os.environ.get("SHOP_URL", "http://127.0.0.1:3000"), timeout=60)
connections = DefaultHttpxClient()  # All episodes share it, since making one takes longer than a turn.


def post(route, **body):
    return shop.post(f"/api/{route}", json=body).raise_for_status().json()


def run(task, base_url, api_key):
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=connections)
    page = post("reset", task=task["task"], observation="compact_feedback")
    history = [{"role": "user", "content": page["observation"]}]
    for _ in range(12):
        messages = history[-2 * KEPT_TURNS - 1 :]
        if len(messages) < len(history):
            messages[0] = {"role": "user", "content": f"{history[0]['content']}\n\n{messages[0]['content']}"}
        state = {"X-Agent-State": str(hash(str(page["page"])))}
        answer = client.chat.completions.create(model="policy", messages=messages, extra_headers=state)
        reply = answer.choices[0].message.content
        page = post("step", session=page["session"], action=reply.rpartition("Action:")[2].strip())
        if page["done"]:
            return {"reward": page["reward"]}
        history.append({"role": "assistant", "content": reply})
        history.append({"role": "user", "content": f"Observation:\n{page['observation']}"})
    post("close", session=page["session"])
    return {"reward": 0.0}
