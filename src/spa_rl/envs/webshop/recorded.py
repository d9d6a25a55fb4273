"""Grounding from an episode's text, for records that were stored without their live checks."""

from collections.abc import Sequence

from spa_rl.data.episode import Grounding, Turn
from spa_rl.envs import grounding
from spa_rl.envs.webshop import dialogue
from spa_rl.envs.webshop.actions import well_formed
from spa_rl.envs.webshop.pages import SEPARATOR

_NOTICES = ("Invalid format.", "Invalid action!")
_RESULTS_BUTTONS = ("back to search", "< prev", "next >")


def ground_recorded(turns: Sequence[Turn], labels: Sequence[str] | None = None) -> list[Grounding]:
    """`labels`, if given, stand for every page's."""
    pages: list[str] = []
    for turn in turns:
        page = dialogue.bare_page(turn.observation)
        # After a notice, the shop is still on the page before it.
        pages.append(pages[-1] if pages and page.startswith(_NOTICES) else page)
    checks = []
    for turn, page, next_page in zip(turns, pages, [*pages[1:], None], strict=True):
        action = dialogue.find_action(turn.reply)
        if parts := well_formed(action):
            verb, argument = parts
            offered = _labels_on(page) if labels is None else [label.lower() for label in labels]
            exists = argument in offered if verb == "click" else None
            checks.append(grounding.ground(verb, argument, exists, None if next_page is None else next_page != page))
        else:
            checks.append(grounding.unparseable(action))
    return checks


def _labels_on(page: str) -> list[str]:
    """Guess a page's labels from its text, which cannot tell an option's name from its values."""
    if dialogue.instruction_on(page) is not None:
        return []
    pieces = [piece.lower() for piece in page.split(SEPARATOR)]
    if "back to search" not in pieces:
        return pieces
    pieces = pieces[pieces.index("back to search") :]
    if pieces[-1] == "buy now":
        return pieces[:-7] + pieces[-4:]  # Less the title, the price and the rating.
    if "next >" in pieces:
        product_ids = pieces[pieces.index("next >") + 1 :: 3]
        return [piece for piece in pieces if piece in _RESULTS_BUTTONS] + product_ids
    return pieces[:2]
