"""ALFWorld as a Gymnasium environment: bare commands in, the original's own text out, and no turn limit."""

from pathlib import Path
from typing import Any

import gymnasium

from spa_rl.envs.alfworld.folders import games_in
from spa_rl.envs.alfworld.game import read_game
from spa_rl.envs.alfworld.room import Room
from spa_rl.envs.text_space import AnyText
from spa_rl.runtime.errors import UserError


class AlfWorldGymEnv(gymnasium.Env[str, str]):
    def __init__(self, games: str | Path, split: str = "train") -> None:
        self._paths = games_in(Path(games), split)
        self._room: Room | None = None
        self.n_tasks = len(self._paths)
        self.observation_space = AnyText()
        self.action_space = AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task")
        self._task = int(self.np_random.integers(self.n_tasks) if task is None else task)
        if self._task not in range(self.n_tasks):
            raise UserError(f"There is no task {task}. This split has tasks 0 to {self.n_tasks - 1}.")
        self._room = Room(read_game(self._paths[self._task]))
        return self._room.opening, self._info(self._room)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._room is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        feedback = self._room.step(action)
        info = self._info(self._room)
        return feedback, float(info["won"]), info["won"], False, info

    def _info(self, room: Room) -> dict[str, Any]:
        game = {"task": self._task, "game": str(self._paths[self._task]), "task_type": room.game.goal.kind}
        return game | {"admissible_commands": room.admissible, "won": room.won}
