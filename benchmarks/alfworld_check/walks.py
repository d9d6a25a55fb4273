"""Seeded walks through ALFWorld's games, with random and invalid commands. Equal engines give equal walks."""

import hashlib
import json
import lzma
import random
import re
from collections.abc import Callable
from itertools import chain, islice, zip_longest
from pathlib import Path

RANDOM_STEPS = 40

# The observation, the admissible commands, and whether the game is won.
State = tuple[str, list[str], bool]


def chosen_games(folder: Path, count: int) -> list[str]:
    """The three splits and the six types take turns."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path in sorted(folder.glob("*/*/*/game.tw-pddl")):
        name = path.parent.relative_to(folder).as_posix()
        groups.setdefault((path.parts[-4], path.parts[-3].split("-")[0]), []).append(name)
    for group in groups.values():
        random.Random(0).shuffle(group)
    return list(islice(filter(None, chain(*zip_longest(*groups.values()))), count))


def expert_commands(path: Path) -> dict[str, list[str]]:
    with lzma.open(path, "rt") as lines:
        return {one["game"]: [said["value"] for said in one["conversations"][1::2]] for one in map(json.loads, lines)}


def in_move_dialect(commands: list[str]) -> list[str]:
    return [re.sub(r"^put (.*) in/on", r"move \1 to", command) for command in commands]


def walk(state: State, step: Callable[[str], State], expert: list[str], seed: str) -> list[list]:
    """It follows the expert, where there is one, to reach the later states. Then it wanders, also after a win."""
    rng = random.Random(seed)
    steps = [[None, *state]]
    earlier = list(state[1])
    for command in [*expert[:-1], *[None] * rng.choice([0, 3]), *expert[-1:], *[None] * RANDOM_STEPS]:
        if command is None:
            command = _wander(rng, state[1], earlier)
        state = step(command)
        steps.append([command, *state])
        earlier += [each for each in state[1] if not each.startswith("go to")]
    return steps


def digest_of(steps: list[list]) -> str:
    return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:12]


def _wander(rng: random.Random, admissible: list[str], earlier: list[str]) -> str:
    """A verb is drawn first, or nearly every command would be `go to`. A fifth are stale or malformed."""
    if rng.random() < 0.2:
        stale = rng.choice(earlier)
        return rng.choice([stale, stale, stale, stale.upper(), f" {stale} ", stale[:-2], "", "help"])
    verb = rng.choice(sorted({command.split()[0] for command in admissible}))
    return rng.choice([command for command in admissible if command.split()[0] == verb])
