"""A page as the agent sees it, in each observation mode."""

from dataclasses import dataclass
from typing import Literal, get_args

from spa_rl.errors import UserError

SEPARATOR = " [SEP] "
ACTIONS_HEADING = "\nAvailable actions: "

PageKind = Literal["start", "results", "item", "description", "features", "reviews", "done"]
Role = Literal["text", "button", "product", "opened product", "option", "chosen option"]
Piece = tuple[Role, str]
Mode = Literal["text", "text_rich"]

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

    def offers(self, label: str) -> bool:
        return label in self.clickables and not self.has_search_bar


@dataclass(frozen=True)
class Style:
    mode: Mode = "text"
    list_actions: bool = False

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise UserError(f"There is no observation mode {self.mode}. Give one of: {', '.join(get_args(Mode))}.")

    @classmethod
    def of(cls, start_page: str) -> "Style":
        return cls("text" if SEPARATOR in start_page else "text_rich", ACTIONS_HEADING in start_page)

    @property
    def name(self) -> str:
        return self.mode + "+actions" * self.list_actions

    def show(self, page: Page) -> str:
        text = SEPARATOR.join([text for _, text in page.pieces]) if self.mode == "text" else _rich(page)
        if not self.list_actions or page.done:
            return text
        actions = ["search[keywords]"] if page.has_search_bar else [f"click[{label}]" for label in page.clickables]
        return text + ACTIONS_HEADING + ", ".join(actions)


def _rich(page: Page) -> str:
    notices = [f"You have clicked {text}." for role, text in reversed(page.pieces) if role == "chosen option"]
    return "\n".join([*notices, *(_RICH[role].format(text) for role, text in page.pieces)])
