import json
import os
from pathlib import Path

from smolagents import OpenAIModel, ToolCallingAgent, tool


@tool
def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


question = json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"]
answer = ToolCallingAgent(tools=[add], model=OpenAIModel("policy"), max_steps=2).run(question)
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps({"answer": str(answer)}))
