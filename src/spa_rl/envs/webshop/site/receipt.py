"""The explanation of a purchase's score, for the person who made it."""

from dataclasses import dataclass

from spa_rl.envs.webshop.reward import attributes_missed, named_options, options_met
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


def explanations(session: Session) -> list[str]:
    """Explain each part of the score that the product's page does not make clear."""
    goal = session.goal
    bought = session.state.product
    score = session.score
    assert bought and score
    wanted = session.shop.product(goal.asin)
    lines = []
    if score.type_factor < 1:
        shared = "no noun" if not score.title_score else "few nouns"
        effect = f"multiplied by {score.type_factor:g}" if score.type_factor else "0, whatever else was right"
        lines.append(
            f"This product counts as another type of product, so the score is {effect}. Its title shares {shared} "
            f"with the title of the product that the task was written for: \u201c{wanted.title}\u201d."
        )
    for attribute in attributes_missed(goal, bought):
        lines.append(f"The attribute \u201c{attribute}\u201d is not in this product's title, features or description.")
    if " to " in bought.price_tag:
        lines.append(
            f"The page showed the range {bought.price_tag}. The benchmark draws one price from such a range, "
            f"whatever options are chosen. Here that price is ${bought.price:.2f}."
        )
    if not score.within_price:
        lines.append(f"The price of ${bought.price:.2f} is over the task's limit of ${goal.price_limit:.2f}.")
    return lines
