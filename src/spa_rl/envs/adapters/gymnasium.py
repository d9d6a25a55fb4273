"""An adapter for a Gymnasium environment whose observations and actions are text. A task is a seed."""

from typing import Any

import gymnasium as gym

from spa_rl.envs.replies import without_thinking


class Gymnasium:
    def __init__(
        self,
        task: int,
        id: str,
        n_tasks: int = 10_000,
        rules: str = "",
        waits: bool = False,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        self.n_tasks = n_tasks
        self.rules = rules
        self.waits = waits
        self._task = task
        # Its checker would refuse a reply with a character that the action space does not list.
        self._env = gym.make(id, disable_env_checker=True, **arguments or {})
        if not isinstance(self._env.action_space, gym.spaces.Text):
            raise TypeError(f"{id} takes {self._env.action_space} as its actions, and not text")

    def reset(self) -> Any:
        return self._env.reset(seed=self._task)[0]

    def step(self, reply: str) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(without_thinking(reply).strip())
        return observation, reward, terminated or truncated, info

    def close(self) -> None:
        self._env.close()
