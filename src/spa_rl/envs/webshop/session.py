"""A shopper's visit, with the actions that lead from one page to the next."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

from spa_rl.envs.webshop.actions import require_short, split_action
from spa_rl.envs.webshop.pages import RESULTS_PER_PAGE, Page, PageKind, Piece
from spa_rl.runtime.errors import UserError

if TYPE_CHECKING:
    from spa_rl.envs.webshop.catalogue import Product
    from spa_rl.envs.webshop.reward import Score
    from spa_rl.envs.webshop.shop import Shop
    from spa_rl.envs.webshop.store import Listing

# Where a label leads: to a kind of page, to a product or to an option's value, and which.
_Link = tuple[PageKind | Literal["previous", "next", "product", "option"], str]
_ITEM_BUTTONS: list[Piece] = [("button", text) for text in ("Description", "Features", "Reviews", "Buy Now")]
_ITEM_LINKS: dict[str, _Link] = {
    "< prev": ("results", ""),
    "description": ("description", ""),
    "features": ("features", ""),
    "reviews": ("reviews", ""),
    "buy now": ("done", ""),
}
# Shared, since a choice makes a new map.
_NOTHING_CHOSEN: dict[str, str] = {}


class State(NamedTuple):
    kind: PageKind = "start"
    results: tuple[int, ...] = ()
    page_number: int = 1
    product: Product | None = None
    chosen: dict[str, str] = _NOTHING_CHOSEN


class Session:
    def __init__(self, shop: Shop, task: int) -> None:
        self.shop = shop
        self.task = task
        self.goal = shop.goal(task)
        self.score: Score | None = None
        self.query = ""
        self._opened: set[str] = set()
        self._header = _texts("Instruction:", self.goal.instruction)
        self._go(State())

    @property
    def reward(self) -> float:
        return self.score.reward if self.score else 0.0

    @property
    def listings(self) -> list[Listing]:
        first = (self.state.page_number - 1) * RESULTS_PER_PAGE
        return [self.shop.listing(document) for document in self.state.results[first : first + RESULTS_PER_PAGE]]

    @property
    def n_pages(self) -> int:
        """Count the pages that list products. As in the original, an agent may go on to empty pages."""
        return math.ceil(len(self.state.results) / RESULTS_PER_PAGE)

    def act(self, action: str) -> bool:
        if self.page.done:
            raise UserError("The episode has ended. Start a new one.")
        require_short(action)
        before = self.state
        verb, argument = split_action(action)
        if verb == "search":
            self.query = argument
            self._opened.clear()
            self._go(State("results", tuple(self.shop.search(argument))))
        elif verb == "click" and argument in self._links:
            self._go(self._follow(argument))
        return self.state != before

    def close(self) -> None:
        """Do nothing, since a session holds only memory."""

    def _follow(self, label: str) -> State:
        state = self.state
        (target, which) = self._links[label]
        match target:
            case "start":
                return State()
            case "previous" | "next":
                return state._replace(page_number=state.page_number + (1 if target == "next" else -1))
            case "results":
                return State("results", state.results, state.page_number)
            case "product":
                self._opened.add(which)
                return state._replace(kind="item", product=self.shop.product(which))
            case "option":
                return state._replace(chosen=state.chosen | {which: label})
            case _:
                return state._replace(kind=target)

    def _go(self, state: State) -> None:
        self.state: State = state
        if state.kind == "done" and state.product:
            self.score = self.shop.score(self.goal, state.product, state.chosen.values())
        pieces, self._links = self._lay_out(state)
        clickables = ["search"] if state.kind == "start" else list(self._links)
        self.page: Page = Page(state.kind, self.goal.instruction, pieces, clickables, state.chosen)

    def _lay_out(self, state: State) -> tuple[list[Piece], dict[str, _Link]]:
        if state.kind == "start":
            return [("text", "WebShop"), *self._header, ("button", "Search")], {}
        if state.kind == "done":
            return _texts("Thank you for shopping with us!", f"Your score (min 0.0, max 1.0): {self.reward}"), {}
        if state.product is None:
            pieces, links = self._results_page(state)
        elif state.kind == "item":
            pieces, links = _item_page(state.product, state.chosen)
        else:
            details = {"description": [state.product.description], "features": state.product.bullets}
            pieces = [("button", "< Prev")]
            links = {"< prev": ("item", "")}
            pieces += _texts(*details.get(state.kind, []))
        return [*self._header, ("button", "Back to Search"), *pieces], {"back to search": ("start", ""), **links}

    def _results_page(self, state: State) -> tuple[list[Piece], dict[str, _Link]]:
        pieces: list[Piece] = [("text", f"Page {state.page_number} (Total results: {len(state.results)})")]
        links: dict[str, _Link] = {}
        if state.page_number > 1:
            pieces.append(("button", "< Prev"))
            links["< prev"] = ("previous", "")
        pieces.append(("button", "Next >"))
        links["next >"] = ("next", "")
        for asin, title, price_tag in self.listings:
            pieces.append(("opened product" if asin in self._opened else "product", asin))
            if title:
                pieces.append(("text", title.strip()))
            pieces.append(("text", price_tag))
            links[asin.lower()] = ("product", asin)
        return pieces, links


def _item_page(product: Product, chosen: dict[str, str]) -> tuple[list[Piece], dict[str, _Link]]:
    pieces: list[Piece] = [("button", "< Prev")]
    links = dict(_ITEM_LINKS)
    for name, values in product.options.items():
        pieces += _texts(name)
        selected = chosen.get(name)
        pieces += [("chosen option" if value == selected else "option", value.strip()) for value in values if value]
        links |= dict.fromkeys(values, ("option", name))
    pieces += _texts(product.title, f"Price: {product.price_tag}", "Rating: N.A.")
    return pieces + _ITEM_BUTTONS, links


def _texts(*texts: str) -> list[Piece]:
    return [("text", text.strip()) for text in texts if text]
