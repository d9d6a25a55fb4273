"""Reading a `game.tw-pddl` file, which holds a room's starting state and its task."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from sys import intern

from pydantic import BaseModel

from spa_rl.envs.alfworld.rules import Rules, read_rules
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, validate

GAME_FILE = "game.tw-pddl"

_TASK = re.compile(r'Your task is to: (.*)"')
_FACT = re.compile(r"\((\w+) ([\w-]+)(?: ([\w-]+))?\)")
_CHANGES = {"isclean": "clean", "ishot": "heat", "iscool": "cool"}


class _File(BaseModel):
    pddl_domain: str
    grammar: str
    pddl_problem: str


@dataclass(frozen=True)
class Goal:
    # `place`, `clean`, `heat`, `cool`, `place_two` or `examine`.
    kind: str
    object_type: str
    # Where it must go or, to examine it, the lamp that must be on.
    target_type: str


@dataclass(frozen=True)
class Game:
    """Things go by the names that the player sees, such as `apple 2`."""

    rules: Rules
    task: str
    goal: Goal
    start: str
    # The original lists things in the order of their ids.
    rank: Mapping[str, int]
    type_of: Mapping[str, str]
    # Of each receptacle, in that order.
    location: Mapping[str, str]
    # For each predicate of one argument, what it holds for. For each of two, the first arguments by the second.
    marked: Mapping[str, frozenset[str]]
    related: Mapping[str, Mapping[str, frozenset[str]]]

    def having(self, predicate: str) -> frozenset[str]:
        return self.marked.get(predicate, frozenset())

    def linked(self, predicate: str, second: str) -> frozenset[str]:
        return self.related.get(predicate, {}).get(second, frozenset())


def is_solvable(path: Path) -> bool | None:
    """Whether the game is solvable, or None if its file does not say."""
    file = read_json(path)
    return bool(file["solvable"]) if isinstance(file, dict) and "solvable" in file else None


@lru_cache(maxsize=512)
def read_game(path: Path) -> Game:
    file = validate(_File, read_json(path), str(path))
    try:
        return _parse(file)
    except ValueError as error:
        raise UserError(f"{path} is not one of ALFWorld's games: {error}.") from error


def _parse(file: _File) -> Game:
    task = _TASK.search(file.grammar)
    start, _, goal = file.pddl_problem.lower().partition("(:init")[2].partition("(:goal")
    facts = [fact for fact in _FACT.findall(start) if fact[0] != "distance"]
    if not task or not goal:
        raise ValueError("it has no task, or no goal")
    names = _names({argument for _, *arguments in facts for argument in arguments if argument})

    marked = defaultdict(set)
    related: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    single: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for predicate, first, second in sorted(facts):
        if not second:
            marked[predicate].add(names[first])
        elif predicate in ("objecttype", "receptacletype", "receptacleatlocation", "atlocation"):
            if single[predicate].setdefault(names[first], names[second]) != names[second]:
                raise ValueError(f"{first} has more than one {predicate}")
        else:
            related[predicate][names[second]].add(names[first])
    if len(single["atlocation"]) != 1:
        raise ValueError("it must have one agent")
    return Game(
        rules=read_rules(file.pddl_domain, _TASK.sub("", file.grammar)),
        task=task[1],
        goal=_goal(goal),
        start=next(iter(single["atlocation"].values())),
        rank={name: number for number, name in enumerate(names.values())},
        type_of=single["objecttype"] | single["receptacletype"],
        location=single["receptacleatlocation"],
        marked={predicate: frozenset(things) for predicate, things in marked.items()},
        related={name: {key: frozenset(things) for key, things in by.items()} for name, by in related.items()},
    )


def _names(ids: Iterable[str]) -> dict[str, str]:
    """Name the things of a room.

    An id is a kind and its coordinates. Within a kind, the numbers count down as the ids go up.
    """
    kinds = {each: each.partition("_bar_")[0] + "basin" * ("basin" in each) for each in ids if "_bar_" in each}
    left = Counter(kinds.values())
    names = {}
    for each in sorted(ids):
        if kind := kinds.get(each):
            names[each] = intern(f"{kind} {left[kind]}")
            left[kind] -= 1
        else:
            names[each] = intern(each)
    return names


def _goal(text: str) -> Goal:
    types = dict(re.findall(r"\((?:object|receptacle)type \?(\w+) (\w+)\)", text))
    if "isreceptacleobject" in text or "issliced" in text:
        raise ValueError("goals with sliced objects, or with one object in another, are not part of the benchmark")
    if types.keys() == {"o", "ot"}:
        return Goal("examine", types["o"], types["ot"])
    if types.keys() == {"o1", "o2", "r"}:
        return Goal("place_two", types["o1"], types["r"])
    if types.keys() == {"o", "r"}:
        return Goal(next((kind for word, kind in _CHANGES.items() if word in text), "place"), types["o"], types["r"])
    raise ValueError("its goal is of none of the six types")
