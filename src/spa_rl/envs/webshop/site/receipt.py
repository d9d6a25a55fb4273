"""Which of a purchase's options counted, for the person who made it."""

from dataclasses import dataclass

from spa_rl.envs.webshop.reward import named_options, options_met
from spa_rl.envs.webshop.session import Session


@dataclass(frozen=True)
class OptionLine:
    name: str
    asked: str
    chosen: str | None
    # The chosen value that the benchmark took for it. That may be another option's.
    counted: str | None


def option_lines(session: Session) -> list[OptionLine]:
    goal = session.goal
    chosen = session.state.chosen
    lines = []
    for number, (name, asked) in enumerate(named_options(goal, session.shop.product(goal.asin))):
        own = asked if asked in chosen.values() else chosen.get(name)
        candidates = (value for value in (own, *chosen.values()) if value is not None)
        counted = next((value for value in candidates if number in options_met(goal, [value])), None)
        lines.append(OptionLine(name, asked, own or counted, counted))
    return lines
