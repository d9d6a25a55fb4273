"""An agent on the OpenAI Agents SDK. Use it as agent.command, after `pip install openai-agents`."""

import json
import os
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


agent = Agent(name="Adder", instructions="Use the tool, and then give the number alone.", tools=[add])
question = json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"]
answer = Runner.run_sync(agent, question).final_output
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps({"answer": answer}))
