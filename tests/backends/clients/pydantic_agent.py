import json
import os
from pathlib import Path

from pydantic_ai import Agent


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


question = json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"]
answer = Agent("openai:policy", tools=[add]).run_sync(question).output
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps({"answer": answer}))
