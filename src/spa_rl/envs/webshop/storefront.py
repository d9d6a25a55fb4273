"""The protocols through which an environment uses a shop, in this process or behind a server."""

from pathlib import Path
from typing import Protocol

from pydantic import BaseModel

from spa_rl.envs.webshop.goals import GoalKind
from spa_rl.envs.webshop.pages import Page
from spa_rl.envs.webshop.reward import Score
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.secrets import expand


class About(BaseModel):
    # The fingerprint.
    shop: str
    tagger: str
    search: str
    goals: GoalKind
    n_products: int
    n_tasks: int


class Visit(Protocol):
    """A visit is one shopper's attempt at one task. `act` moves it from page to page, until a purchase sets `score`."""

    @property
    def page(self) -> Page: ...

    @property
    def reward(self) -> float: ...

    @property
    def score(self) -> Score | None: ...

    def act(self, action: str) -> bool:
        """Follow an action, and say whether the state changed. One that the page does not offer changes nothing."""

    def close(self) -> None: ...


class Storefront(Protocol):
    """A storefront opens visits to a shop, which may be in this process or behind a server."""

    about: About
    remote: bool

    def visit(self, task: int) -> Visit: ...

    def tasks_worded(self, wording: str) -> list[int]:
        """The tasks with this instruction, whatever their price limits."""


def is_url(place: str | Path) -> bool:
    return isinstance(place, str) and place.startswith(("http://", "https://"))


def open_storefront(place: str | Path, lucene_index: Path | None = None) -> Storefront:
    """`place` is a shop's folder, or the address of `spa-rl shop serve`."""
    if not is_url(place):
        from spa_rl.envs.webshop.shop import Shop

        return Shop(Path(place), lucene_index)
    if lucene_index:
        raise UserError(
            f"The server at {place} does its own searching. Give the Lucene index to that server, and not to the run."
        )
    from spa_rl.envs.webshop.remote import RemoteShop

    return RemoteShop(expand(str(place)))
