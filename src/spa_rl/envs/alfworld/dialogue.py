"""The observations and the replies of an agent in ALFWorld."""

import re

from spa_rl.envs.alfworld.room import MIDDLE, REFUSAL, WELCOME
from spa_rl.envs.alfworld.rules import Dialect
from spa_rl.envs.replies import without_thinking

PUTTING: dict[Dialect, str] = {"put": "put X in/on Y", "move": "move X to Y"}
STOCK_PHRASES = (
    *(f"{WELCOME}{MIDDLE} a", ".\n\nYour task is to:"),
    *(", a", ", and a", ", you see a", ", you see nothing.", " is open. In it", " is closed.", "On the", ". The"),
    *(f"You {verb} the" for verb in ("open", "close", "pick up", "put", "move", "clean", "heat", "cool", "turn on")),
    *("You arrive at", " from the", " in/on the", " to the", " using the", "go to", " in/on", REFUSAL),
)
# After a thing's number: what parts it from the next in a list, or the last full stop.
_PUNCTUATION = re.compile(r"(?<=\d)(?:, (?:and )?a(?= )|\.$)")
_LABELLED = re.compile(r"(?:^|\n)[ \t]*Action:\s*(.*)|<action>\s*(.*?)\s*</action>", re.IGNORECASE)


def rules(dialect: Dialect) -> str:
    return (
        "You are in a room of a house, and have a task to do there. Each turn, give one command:\n"
        f"go to Y, open Y, close Y, take X from Y, {PUTTING[dialect]}, use X, clean X with Y, heat X with Y, "
        "cool X with Y, examine X, look, inventory.\n"
        "X is an object and Y a receptacle, each with its number, as in `take apple 2 from countertop 1`. "
        f"You can hold one object. A command that cannot be carried out is answered by `{REFUSAL}`\n"
        "Reply with the command alone, or think first and end with a line `Action: COMMAND`."
    )


def command_in(reply: str) -> str | None:
    """The last one that is labelled, or else a reply of one line."""
    said = without_thinking(reply).strip()
    labelled = _LABELLED.findall(said)
    command = "".join(labelled[-1]).strip() if labelled else said
    return command if command and "\n" not in command else None


def dialect_of(command: str) -> Dialect | None:
    return "put" if re.match(r"put .+ in/on ", command) else "move" if re.match(r"move .+ to ", command) else None


def shown(feedback: str, compact: bool = False) -> str:
    """A place's number tells the player nothing, and the published dialogues leave it out."""
    text = re.sub(r"^You arrive at loc \d+\. ", "", feedback).strip()
    return _PUNCTUATION.sub("", text) if compact else text
