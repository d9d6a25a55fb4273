"""Play the recorded walks in our engine, and compare every step and the speed.

    python benchmarks/alfworld_check/replay.py GAMES original.jsonl

It ends with the digests of the original's walks in the `put` dialect, which `tests/envs/test_alfworld.py` holds us to.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from walks import digest_of

from spa_rl.envs.alfworld.game import GAME_FILE, Game, read_game
from spa_rl.envs.alfworld.room import REFUSAL, Room


def game_of(recording: dict, folder: Path) -> Game:
    file = json.loads((folder / recording["game"] / GAME_FILE).read_text()) | recording["changes"]
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / GAME_FILE).write_text(json.dumps(file))
        return read_game(Path(scratch) / GAME_FILE)


def replay(game: Game, commands: list[str]) -> list[list]:
    room = Room(game)
    steps = [[None, room.opening, room.admissible, room.won]]
    return steps + [[command, room.step(command), room.admissible, room.won] for command in commands]


def main(folder: Path, path: Path) -> None:
    counts: Counter[str] = Counter()
    seconds = {"ours": 0.0, "original": 0.0}
    recordings = [json.loads(line) for line in path.read_text().splitlines()]
    for recording in recordings:
        game = game_of(recording, folder)
        started = time.process_time()
        steps = replay(game, [step[0] for step in recording["steps"][1:]])
        seconds["ours"] += time.process_time() - started
        seconds["original"] += recording["seconds"]
        counts.update(["games", f"games of type {game.goal.kind}", f"games that say {game.rules.dialect}"])
        counts["games won"] += any(step[3] for step in steps)
        counts["steps"] += len(steps) - 1
        counts["steps refused"] += sum(step[1] == REFUSAL for step in steps)
        differing = [pair for pair in zip(steps, recording["steps"], strict=True) if pair[0] != pair[1]]
        counts["steps that differ"] += len(differing)
        for ours, theirs in differing[:1]:
            print(recording["game"], ours[:2], theirs[:2], set(ours[2]) ^ set(theirs[2]), theirs[3], sep="\n  ")
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
    for name, spent in seconds.items():
        print(f"{name}: {counts['steps'] / spent:,.1f} steps a CPU second")
    print(f"{seconds['original'] / seconds['ours']:,.0f} times as fast")
    print(*(f"{number}:{digest_of(one['steps'])}" for number, one in enumerate(recordings) if not one["changes"]))
    sys.exit(bool(counts["steps that differ"]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
