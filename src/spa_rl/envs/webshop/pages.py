"""A page as the agent sees it, in each observation mode."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from spa_rl.envs.webshop.actions import split_action
from spa_rl.runtime.errors import UserError

SEPARATOR = " [SEP] "
ACTIONS_HEADING = "\nAvailable actions: "
UNCHANGED = "The same page."
CHOSEN = "The option is chosen."
RESULTS_PER_PAGE = 10
_INSTRUCTION = re.compile(r"^(WebShop \[SEP\] )?Instruction: \[SEP\] .*? \[SEP\] ", re.DOTALL)

PageKind = Literal["start", "results", "item", "description", "features", "reviews", "done"]
Role = Literal["text", "button", "product", "opened product", "option", "chosen option"]
Piece = tuple[Role, str]
Mode = Literal["text", "text_rich", "compact", "compact_feedback", "brief"]

_PRODUCT_ROLES = ("product", "opened product")
_RICH: dict[Role, str] = {
    "text": "{}",
    "button": "[button] {} [button_]",
    "product": "\n[button] {} [button_]",
    "opened product": "\n[clicked button] {} [clicked button_]",
    "option": "  [button] {} [button_]",
    "chosen option": "  [clicked button] {} [clicked button_]",
}


@dataclass(slots=True)
class Page:
    kind: PageKind
    instruction: str
    pieces: list[Piece]
    # Lower-cased. The start page's one label, `search`, cannot be clicked.
    clickables: list[str]
    # Option name to value. The `text` mode does not show them.
    chosen: dict[str, str]

    @property
    def has_search_bar(self) -> bool:
        return self.kind == "start"

    @property
    def done(self) -> bool:
        return self.kind == "done"

    @property
    def products(self) -> list[str]:
        """The ids of the products that a page of results lists, in order."""
        return [text for role, text in self.pieces if role in _PRODUCT_ROLES]

    def offers(self, label: str) -> bool:
        """Whether the page offers this label. As in the original, a label with an opening bracket cannot be clicked."""
        return label in self.clickables and not self.has_search_bar and "[" not in label[:-1]


@dataclass(frozen=True)
class Style:
    """How pages are written for the agent. A style changes neither the search nor the reward."""

    mode: Mode = "text"
    list_actions: bool = False
    # A page of results shows only its first `results` products, and only the first `title_words` words of a title.
    results: int = RESULTS_PER_PAGE
    title_words: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise UserError(f"There is no observation mode {self.mode}. Give one of: {', '.join(get_args(Mode))}.")
        if self.mode == "brief" and self.list_actions:
            raise UserError("The brief mode shows no list of actions. Choose another mode, or turn list_actions off.")

    @classmethod
    def of(cls, pages: Sequence[str]) -> "Style":
        """The style that an episode's pages were recorded in."""
        mode: Mode = "text" if SEPARATOR in pages[0] else "text_rich"
        if CHOSEN in pages:
            mode = "compact_feedback"
        elif any(page.startswith((UNCHANGED, "Back to Search")) for page in pages):
            mode = "compact"
        return cls(mode, ACTIONS_HEADING in pages[0])

    @property
    def name(self) -> str:
        name = self.mode + "+actions" * self.list_actions
        if self.results < RESULTS_PER_PAGE:
            name += f", {self.results} results"
        if self.title_words:
            name += f", {self.title_words}-word titles"
        return name

    @property
    def shortens_results(self) -> bool:
        return self.results < RESULTS_PER_PAGE or self.title_words is not None

    def product_labels(self, page: Page) -> dict[str, str]:
        """The label that the agent clicks for each product that is shown, by the product's id in lower case."""
        shown = [asin.lower() for asin in page.products[: self.results]]
        return {asin: str(number) if self.mode == "brief" else asin for number, asin in enumerate(shown, 1)}

    def clickables(self, page: Page) -> list[str]:
        labels = self.product_labels(page)
        return [labels.get(label, label) for label in page.clickables]

    def for_the_shop(self, action: str, page: Page) -> str:
        """The shop knows products by their ids, so a click on a product's number is turned into a click on its id."""
        verb, argument = split_action(action)
        products = {label: asin for asin, label in self.product_labels(page).items() if label != asin}
        return f"click[{products[argument]}]" if verb == "click" and argument in products else action

    def show(self, page: Page, before: Page | None = None) -> str:
        """`before` is the page that the action was taken on."""
        if page.kind == "results" and self.shortens_results:
            page = self._shortened(page)
        if before and self.mode == "brief":
            return _brief(page, self._shortened(before) if before.kind == "results" else before)
        if before and self.mode in ("compact", "compact_feedback"):
            text = compacted(self.show(page), self.show(before))
            confirms = self.mode == "compact_feedback" and text == UNCHANGED and page.chosen != before.chosen
            return CHOSEN if confirms else text
        text = _rich(page) if self.mode == "text_rich" else SEPARATOR.join([text for _, text in page.pieces])
        if not self.list_actions or page.done:
            return text
        actions = ["search[keywords]"] if page.has_search_bar else [f"click[{label}]" for label in page.clickables]
        return text + ACTIONS_HEADING + ", ".join(actions)

    def _shortened(self, page: Page) -> Page:
        heading, listings = _split_results(page)
        pieces = list(heading)
        for product, *title, price in listings[: self.results]:
            words = [(role, " ".join(text.split()[: self.title_words])) for role, text in title]
            pieces += [product, *(words if self.title_words else title), price]
        hidden = {asin.lower() for asin in page.products[self.results :]}
        return replace(page, pieces=pieces, clickables=[label for label in page.clickables if label not in hidden])


def _split_results(page: Page) -> tuple[list[Piece], list[list[Piece]]]:
    """The pieces above the first product, and for each product its id, its title if it has one, and its price."""
    heading: list[Piece] = []
    listings: list[list[Piece]] = []
    for piece in page.pieces:
        if piece[0] in _PRODUCT_ROLES:
            listings.append([])
        (listings[-1] if listings else heading).append(piece)
    return heading, listings


def _brief(page: Page, before: Page) -> str:
    """Say what the action did in as few words as possible. Results are numbered, and option values are not listed."""
    if page.kind == before.kind and page.pieces == before.pieces:
        return "No change."
    if page.kind == "results":
        # A new search forgets which products were opened, so an opened product means that the agent came back.
        if before.kind == "item" and any(role == "opened product" for role, _ in page.pieces):
            return "Back at the results."
        listings = _split_results(page)[1]
        lines = [" ".join([f"{number}.", *(text for _, text in own[1:])]) for number, own in enumerate(listings, 1)]
        return "\n".join(lines) or "No results."
    if page.kind == "item":
        return "Chosen." if before.kind == "item" else f"Options: {', '.join(options_on(page)) or 'none'}."
    return _INSTRUCTION.sub(r"\1", SEPARATOR.join(text for _, text in page.pieces))


def options_on(page: Page) -> dict[str, list[str]]:
    """The values of each option on an item's page, by the option's name, which is the text before its values."""
    options: dict[str, list[str]] = {}
    name = ""
    for role, text in page.pieces:
        if role == "text":
            name = text
        elif role in ("option", "chosen option"):
            options.setdefault(name, []).append(text)
    return options


def compacted(page: str, before: str) -> str:
    """Make a page compact. This works on text alone, so that recorded pages need no shop."""
    return UNCHANGED if page == before else _INSTRUCTION.sub(r"\1", page)


def _rich(page: Page) -> str:
    notices = [f"You have clicked {text}." for role, text in reversed(page.pieces) if role == "chosen option"]
    return "\n".join([*notices, *(_RICH[role].format(text) for role, text in page.pieces)])
