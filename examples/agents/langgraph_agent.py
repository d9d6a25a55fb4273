"""A LangGraph agent. Use it as agent.command, after `pip install langgraph langchain-openai`."""

import json
import os
from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


model = ChatOpenAI(model="policy").bind_tools([add])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([add]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")

question = json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"]
answer = graph.compile().invoke({"messages": [("user", question)]})["messages"][-1].content
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps({"answer": answer}))
