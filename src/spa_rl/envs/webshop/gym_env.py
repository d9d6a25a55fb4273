"""The shop as a Gymnasium environment: bare actions in, page text out, and no turn limit."""

import string
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
from gymnasium.spaces import Text

from spa_rl.envs.webshop.pages import Session
from spa_rl.envs.webshop.shop import Shop

_open_shops: WeakValueDictionary[tuple[Path, int], Shop] = WeakValueDictionary()


class _AnyText(Text):
    """Samples printable ASCII, and holds any string: real pages have no fixed alphabet."""

    def __init__(self) -> None:
        super().__init__(max_length=100, charset=string.printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class WebShopGymEnv(gymnasium.Env[str, str]):
    def __init__(self, shop: str | Path) -> None:
        self._shop = _shared_shop(Path(shop))
        self.observation_space = _AnyText()
        self.action_space = _AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task")
        self._task = int(self.np_random.integers(len(self._shop.goals)) if task is None else task)
        self._session = Session(self._shop, self._task)
        return self._session.text, self._info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._session.act(action)
        return self._session.text, self._session.reward, self._session.done, False, self._info()

    def _info(self) -> dict[str, Any]:
        session = self._session
        return {"task": self._task, "clickables": session.clickables, "has_search_bar": session.has_search_bar}


def _shared_shop(folder: Path) -> Shop:
    """One catalogue in memory for all environments on a folder, until the folder is made anew."""
    key = (folder.resolve(), folder.stat().st_mtime_ns if folder.exists() else 0)
    shop = _open_shops.get(key)
    if shop is None:
        shop = _open_shops[key] = Shop(folder)
    return shop
