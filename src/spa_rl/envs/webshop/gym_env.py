"""The shop as a Gymnasium environment: bare actions in, page text out, and no turn limit."""

from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import gymnasium

from spa_rl.envs.text_space import AnyText
from spa_rl.envs.webshop.actions import ActionTooLongError
from spa_rl.envs.webshop.pages import Mode, Style
from spa_rl.envs.webshop.shop import MANIFEST_FILE
from spa_rl.envs.webshop.storefront import Storefront, Visit, is_url, open_storefront

_open_shops: WeakValueDictionary[tuple[Path, int, Path | None], Storefront] = WeakValueDictionary()


class WebShopGymEnv(gymnasium.Env[str, str]):
    def __init__(
        self,
        shop: str | Path,
        observation: Mode = "text",
        list_actions: bool = False,
        lucene_index: str | Path | None = None,
    ) -> None:
        self._style = Style(observation, list_actions)
        self._shop = _shared_shop(shop, Path(lucene_index) if lucene_index else None)
        self._visit: Visit | None = None
        self.observation_space = AnyText()
        self.action_space = AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        task = (options or {}).get("task")
        self._task = int(self.np_random.integers(self._shop.about.n_tasks) if task is None else task)
        self.close()
        self._visit = visit = self._shop.visit(self._task)
        return self._style.show(visit.page), self._info(visit)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (visit := self._visit) is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        complaint = {}
        before = visit.page
        try:
            visit.act(self._style.for_the_shop(action, before))
        except ActionTooLongError as error:
            complaint["error"] = str(error)  # A policy that rambles must not stop its training.
        page = self._style.show(visit.page, before)
        return page, visit.reward, visit.page.done, False, self._info(visit) | complaint

    def close(self) -> None:
        if self._visit:
            self._visit.close()
            self._visit = None

    def _info(self, visit: Visit) -> dict[str, Any]:
        page = visit.page
        clickables = self._style.clickables(page)
        return {"task": self._task, "clickables": clickables, "has_search_bar": page.has_search_bar}


def _shared_shop(place: str | Path, lucene_index: Path | None) -> Storefront:
    """Open a shop once for all the environments on its folder, so that they share caches until the shop is rebuilt."""
    manifest = Path(place, MANIFEST_FILE)
    if is_url(place) or not manifest.exists():
        return open_storefront(place, lucene_index)
    key = (manifest.resolve(), manifest.stat().st_mtime_ns, lucene_index)
    shop = _open_shops.get(key)
    if shop is None:
        shop = _open_shops[key] = open_storefront(place, lucene_index)
    return shop
