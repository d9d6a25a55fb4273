"""The rules in which the releases of ALFWorld differ, read from a game's domain and grammar."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

Dialect = Literal["put", "move"]

# Of each domain and grammar under which the engine was shown to equal the original, less comments and spacing.
_CHECKED = {"09bcb7926d58", "4b0c0be3760c", "6cbbf3d0d19b", "6cc85cc831cb", "ad3ba518468a"}
_PUTTING: dict[str, Dialect] = {"put {o} in/on {r}": "put", "move {o} to {r}": "move"}


@dataclass(frozen=True)
class Rules:
    dialect: Dialect
    # Whether arriving names the receptacle, and not the place.
    arrives_at_receptacle: bool
    sinks: frozenset[str]
    help: str | None


@cache
def read_rules(domain: str, grammar: str) -> Rules:
    """Read a game's rules. The grammar comes without its task, so that all games share one entry."""
    domain = re.sub(r";.*", "", domain)
    putting = re.search(r'action PutObject\s*\{\s*template :: "(.*?)"', grammar)
    if not putting or putting[1] not in _PUTTING:
        raise ValueError("its grammar has neither `put X in/on Y` nor `move X to Y`")
    if not {_digest(domain), _digest(grammar)} <= _CHECKED:
        raise ValueError("its domain or grammar is from no release of ALFWorld that our engine can play")
    help_text = re.search(r'"help\.feedback": \[\s*\{\s*"rhs": (".*")', grammar)
    return Rules(
        dialect=_PUTTING[putting[1]],
        arrives_at_receptacle="You arrive at {r.name}" in grammar,
        sinks=frozenset(re.findall(r"\(receptacletype \?r (sink\w*)\)", domain.lower())),
        help=json.loads(help_text[1]).lstrip() if help_text and "(:action help" in domain else None,
    )


def _digest(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:12]
