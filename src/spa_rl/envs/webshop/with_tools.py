"""The shop's two actions as tools."""

from typing import Any

from spa_rl.data.episode import Turn
from spa_rl.data.tool_calls import OPENING, with_calls
from spa_rl.envs.tool_schemas import schema_of
from spa_rl.envs.webshop import dialogue
from spa_rl.envs.webshop.actions import well_formed

RULES = (
    "You are shopping in a web shop. Buy the product that best fits the instruction, with the options that it asks for."
)
NO_CALL_NOTICE = "Call search or click."
_ARGUMENTS = {"search": "keywords", "click": "label"}


def search(keywords: str) -> None:
    """Look for products."""


def click(label: str) -> None:
    """Press a button, a product's id or an option on the page."""


TOOLS = [schema_of(search), schema_of(click)]


def as_action(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}[{' '.join(arguments[_ARGUMENTS[name]].split())}]"


def as_calls(turns: list[Turn]) -> list[Turn]:
    """Recorded turns, with each action as a call and each page that follows as its result."""
    changed: list[Turn] = []
    for turn in turns:
        if changed and OPENING in changed[-1].reply:
            turn = turn.changed(tool_results=[turn.observation])
        elif turn.observation == dialogue.NO_ACTION_NOTICE:
            turn = turn.changed(observation=NO_CALL_NOTICE)
        if OPENING not in turn.reply and (parts := well_formed(dialogue.find_action(turn.reply))):
            thought = turn.reply.rpartition("Action:")[0].strip().removeprefix("Thought:").strip()
            call = {"name": parts[0], "arguments": {_ARGUMENTS[parts[0]]: parts[1]}}
            turn = turn.changed(reply=with_calls(thought, [call]))
        changed.append(turn)
    return changed
