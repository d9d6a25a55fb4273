"""One shopper's visit: the pages, and the actions that lead from one to the next."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from spa_rl.envs.webshop.catalogue import Product
from spa_rl.envs.webshop.reward import Score
from spa_rl.envs.webshop.shop import Shop

SEPARATOR = " [SEP] "
_RESULTS_PER_PAGE = 10
_ACTION = re.compile(r"(.+)\[(.+)\]")

Page = Literal["start", "results", "item", "description", "features", "reviews", "done"]
_DETAIL_PAGES: tuple[Page, ...] = ("description", "features", "reviews")


@dataclass(frozen=True)
class State:
    page: Page = "start"
    results: tuple[Product, ...] = ()
    page_number: int = 1
    product: Product | None = None
    chosen: dict[str, str] = field(default_factory=dict)


def split_action(action: str) -> tuple[str, str]:
    """The verb and the lower-cased argument, both empty if the text is not `verb[argument]`."""
    match = _ACTION.match(action)
    return (match[1], match[2].lower()) if match else ("", "")


class Session:
    def __init__(self, shop: Shop, task: int) -> None:
        self.shop = shop
        self.goal = shop.goal(task)
        self.score: Score | None = None
        self._go(State())

    @property
    def clickables(self) -> list[str]:
        return ["search"] if self.has_search_bar else list(self.links)

    @property
    def has_search_bar(self) -> bool:
        return self.state.page == "start"

    @property
    def done(self) -> bool:
        return self.score is not None

    @property
    def reward(self) -> float:
        return self.score.reward if self.score else 0.0

    def act(self, action: str) -> None:
        """Follow an action. One that the page does not offer leaves everything as it is."""
        if self.done:
            raise RuntimeError("The episode has ended. Start a new one.")
        verb, argument = split_action(action)
        if verb == "search":
            self._go(State("results", tuple(self.shop.search(argument))))
        elif verb == "click" and argument in self.links:
            self._go(self.links[argument])

    def _go(self, state: State) -> None:
        self.state: State = state
        if state.page == "done" and state.product:
            self.score = self.shop.score(self.goal, state.product, state.chosen.values())
        pieces, self.links = self._lay_out(state)
        self.text = SEPARATOR.join(piece.strip() for piece in pieces if piece)

    def _lay_out(self, state: State) -> tuple[list[str], dict[str, State]]:
        """A page's pieces of text, and the state that each of its labels leads to."""
        header = ["Instruction:", self.goal.instruction]
        if state.page == "start":
            return ["WebShop", *header, "Search"], {}
        if state.page == "done":
            return ["Thank you for shopping with us!", f"Your score (min 0.0, max 1.0): {self.reward}"], {}
        if state.product is None:
            pieces, links = _results_page(state)
        elif state.page == "item":
            pieces, links = _item_page(state, state.product)
        else:
            details = {"description": [state.product.description], "features": state.product.bullets}
            pieces, links = ["< Prev", *details.get(state.page, [])], {"< prev": replace(state, page="item")}
        return [*header, "Back to Search", *pieces], {"back to search": State(), **links}


def _results_page(state: State) -> tuple[list[str], dict[str, State]]:
    pieces = [f"Page {state.page_number} (Total results: {len(state.results)})"]
    links = {}
    if state.page_number > 1:
        pieces.append("< Prev")
        links["< prev"] = replace(state, page_number=state.page_number - 1)
    pieces.append("Next >")
    links["next >"] = replace(state, page_number=state.page_number + 1)
    first = (state.page_number - 1) * _RESULTS_PER_PAGE
    for product in state.results[first : first + _RESULTS_PER_PAGE]:
        pieces += [product.asin, product.title, product.price_tag]
        links[product.asin.lower()] = replace(state, page="item", product=product)
    return pieces, links


def _item_page(state: State, product: Product) -> tuple[list[str], dict[str, State]]:
    pieces = ["< Prev"]
    links = {"< prev": replace(state, page="results", product=None, chosen={})}
    links |= {page: replace(state, page=page) for page in _DETAIL_PAGES}
    links["buy now"] = replace(state, page="done")
    for name, values in product.options.items():
        pieces += [name, *values]
        links |= {value: replace(state, chosen=state.chosen | {name: value}) for value in values}
    pieces += [product.title, f"Price: {product.price_tag}", "Rating: N.A."]
    return [*pieces, "Description", "Features", "Reviews", "Buy Now"], links
