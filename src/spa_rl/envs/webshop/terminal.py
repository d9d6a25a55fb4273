"""Shopping in a terminal."""

import re
from collections.abc import Iterator

from spa_rl.envs.webshop.actions import ActionTooLongError, search_for, well_formed
from spa_rl.envs.webshop.pages import Page, Style
from spa_rl.envs.webshop.reward import Score
from spa_rl.envs.webshop.transcript import Transcript

_HELP = "Type words to search, or a label to click. search[...] and click[...] work too. Ctrl-D leaves."
# Product text must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def play_in_terminal(transcript: Transcript, style: Style) -> None:
    """Let a person play until a purchase, or until the input ends."""
    session = transcript.session
    print(f"Task {session.task}. {_HELP}\n\n{_CONTROL.sub('', style.show(session.page))}")
    for typed in _lines():
        if (action := _as_action(typed, session.page)) is None:
            print(f"This page has no such label. It has: {_CONTROL.sub('', ', '.join(session.page.clickables))}")
            continue
        try:
            transcript.play(action)
        except ActionTooLongError as error:
            print(error)
            continue
        print(f"\n{_CONTROL.sub('', style.show(session.page))}")
        if session.score:
            _show_parts(session.score)
            return


def _lines() -> Iterator[str]:
    try:
        while True:
            if line := input("\n> ").strip():
                yield line
    except EOFError:
        print()


def _as_action(typed: str, page: Page) -> str | None:
    verb, argument = well_formed(typed) or ("search" if page.has_search_bar else "click", typed)
    if verb == "search":
        return search_for(argument)
    return f"click[{argument}]" if page.offers(argument.lower()) else None


def _show_parts(score: Score) -> None:
    for name, finding in score.parts.items():
        print(f"  {name}: {finding}")
