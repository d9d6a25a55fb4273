"""Record walks in the original ALFWorld. Run it where `alfworld` and `textworld` are installed. It resumes.

    python benchmarks/alfworld_check/record.py GAMES expert_train.jsonl.xz original.jsonl

Every other game is first converted to the `move` dialect, with the package's own domain and grammar.
"""

import json
import re
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH
from walks import State, chosen_games, expert_commands, in_move_dialect, walk

N_GAMES = 100
# Splits times types. Each turn through them starts with the other dialect.
N_GROUPS = 18


def record(game: dict, expert: list[str], seed: str) -> dict:
    def seen(state: textworld.GameState) -> State:
        return state.feedback, state["admissible_commands"], state["won"]

    with tempfile.NamedTemporaryFile("w", suffix=".tw-pddl") as file:
        json.dump(game, file)
        file.flush()
        asked = textworld.EnvInfos(won=True, admissible_commands=True)
        env = textworld.start(file.name, asked, wrappers=[AlfredDemangler(shuffle=False)])
        start = seen(env.reset())
    started = time.process_time()
    steps = walk(start, lambda command: seen(env.step(command)[0]), expert, seed)
    return {"steps": steps, "seconds": time.process_time() - started}


def main(folder: Path, experts: Path, out: Path) -> None:
    commands = expert_commands(experts)
    n_done = len(out.read_text().splitlines()) if out.exists() else 0
    for number, name in islice(enumerate(chosen_games(folder, N_GAMES)), n_done, None):
        game = json.loads((folder / name / "game.tw-pddl").read_text())
        expert = commands.get(name, [])
        changes = {}
        if (number + number // N_GROUPS) % 2:
            task = re.search(r'Your task is to: (.*)\."', game["grammar"])[1]
            grammar = Path(ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", task)
            changes = {"pddl_domain": Path(ALFRED_PDDL_PATH).read_text(), "grammar": grammar}
            expert = in_move_dialect(expert)
        played = record(game | changes, expert, name)
        with out.open("a") as lines:
            print(json.dumps({"game": name, "changes": changes, **played}), file=lines)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
