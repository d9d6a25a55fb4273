"""A page as the agent sees it, in each observation mode."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from spa_rl.runtime.errors import UserError

SEPARATOR = " [SEP] "
ACTIONS_HEADING = "\nAvailable actions: "
UNCHANGED = "The same page."
CHOSEN = "The option is chosen."
_INSTRUCTION = re.compile(r"^(WebShop \[SEP\] )?Instruction: \[SEP\] .*? \[SEP\] ", re.DOTALL)

PageKind = Literal["start", "results", "item", "description", "features", "reviews", "done"]
Role = Literal["text", "button", "product", "opened product", "option", "chosen option"]
Piece = tuple[Role, str]
Mode = Literal["text", "text_rich", "compact", "compact_feedback"]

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
        """As in the original, an action cannot name a label that holds an opening bracket."""
        return label in self.clickables and not self.has_search_bar and "[" not in label[:-1]


@dataclass(frozen=True)
class Style:
    mode: Mode = "text"
    list_actions: bool = False

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise UserError(f"There is no observation mode {self.mode}. Give one of: {', '.join(get_args(Mode))}.")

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
        return self.mode + "+actions" * self.list_actions

    def show(self, page: Page, before: Page | None = None) -> str:
        """`before` is the page that the action was taken on."""
        if before and self.mode in ("compact", "compact_feedback"):
            text = compacted(self.show(page), self.show(before))
            confirms = self.mode == "compact_feedback" and text == UNCHANGED and page.chosen != before.chosen
            return CHOSEN if confirms else text
        text = _rich(page) if self.mode == "text_rich" else SEPARATOR.join([text for _, text in page.pieces])
        if not self.list_actions or page.done:
            return text
        actions = ["search[keywords]"] if page.has_search_bar else [f"click[{label}]" for label in page.clickables]
        return text + ACTIONS_HEADING + ", ".join(actions)


def compacted(page: str, before: str) -> str:
    """It works on text, so that recorded pages need no shop."""
    return UNCHANGED if page == before else _INSTRUCTION.sub(r"\1", page)


def _rich(page: Page) -> str:
    notices = [f"You have clicked {text}." for role, text in reversed(page.pieces) if role == "chosen option"]
    return "\n".join([*notices, *(_RICH[role].format(text) for role, text in page.pieces)])
