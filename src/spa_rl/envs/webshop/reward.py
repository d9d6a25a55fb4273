"""The reward of a purchase, quirks included, so that a score means what a published one does."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from rapidfuzz import fuzz, utils

from spa_rl.envs.webshop.catalogue import Product
from spa_rl.envs.webshop.goals import Goal
from spa_rl.envs.webshop.nouns import Tagger

_COLOURS = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo
caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal dark
denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory ivy
khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire seashell
silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
""".split()
_DROP_LATIN_1 = dict.fromkeys(range(128, 256))
_SIMILAR_ABOVE = 85


@dataclass(frozen=True)
class Score:
    reward: float
    type_factor: float
    title_score: float
    attributes_matched: int
    attributes_wanted: int
    options_matched: int
    options_wanted: int
    within_price: bool
    # The names, such as `size`, of the options that were not met.
    options_missed: tuple[str, ...]

    @property
    def shortfalls(self) -> list[str]:
        found = {
            "wrong product type": self.type_factor < 1,
            "missing attribute": self.attributes_matched < self.attributes_wanted,
            "missing option": self.options_matched < self.options_wanted,
            **{f"missing option: {name}": True for name in self.options_missed},
            "over the price": not self.within_price,
        }
        return [name for name, applies in found.items() if applies]

    @property
    def parts(self) -> dict[str, str]:
        """Describe the parts of the score for a person."""
        return {
            "Attributes": f"{self.attributes_matched} of {self.attributes_wanted}",
            "Options": f"{self.options_matched} of {self.options_wanted}",
            "Price": "within the limit" if self.within_price else "over the limit",
            "Product type": f"factor {self.type_factor:g}",
        }


def score_purchase(goal: Goal, wanted: Product, bought: Product, chosen: Iterable[str], tagger: Tagger) -> Score:
    """`wanted` is the product that the goal was written for, and `chosen` the selected values."""
    wanted_nouns = tagger.nouns(wanted.title)
    shared_nouns = set(wanted_nouns) & set(tagger.nouns(bought.title))
    title_score = len(shared_nouns) / len(wanted_nouns) if wanted_nouns else 0.2
    type_factor = _type_factor(title_score, wanted, bought)

    attributes = len(goal.attributes) - len(attributes_missed(goal, bought))
    met = options_met(goal, chosen)
    options = len(met)
    missed = (name for number, (name, _) in enumerate(named_options(goal, wanted)) if name and number not in met)
    within_price = bought.price <= goal.price_limit

    share_met = (attributes + options + within_price) / (len(goal.attributes) + len(goal.options) + 1)
    counts = attributes, len(goal.attributes), options, len(goal.options)
    return Score(type_factor * share_met, type_factor, title_score, *counts, within_price, tuple(dict.fromkeys(missed)))


def attributes_missed(goal: Goal, bought: Product) -> list[str]:
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    return [
        attribute
        for attribute in goal.attributes
        if not (_similar_to_any(attribute, bought.attributes) or any(attribute in text for text in texts))
    ]


def named_options(goal: Goal, wanted: Product) -> list[tuple[str, str]]:
    """Return the name and value of each wanted option.

    A human goal has only values, so the name comes from the product, or is empty.
    """
    if isinstance(goal.options, dict):
        return list(goal.options.items())
    names = {value: name for name, values in wanted.options.items() for value in values}
    return [(names.get(value, ""), value) for value in goal.options]


def options_met(goal: Goal, chosen: Iterable[str]) -> frozenset[int]:
    """The positions of the goal's options that these values satisfy."""
    values = [_as_colour(value) for value in chosen]
    wanted: Iterable[str | tuple[str, str]] = goal.options.items() if isinstance(goal.options, dict) else goal.options
    return frozenset(number for number, option in enumerate(wanted) if _similar_to_any(_as_colour(option), values))


def _type_factor(title_score: float, wanted: Product, bought: Product) -> float:
    if title_score == 0:
        return 0.0
    if title_score < 0.1:
        return 0.1
    shared_categories = _category_parts(wanted) & _category_parts(bought)
    return 1.0 if title_score > 0.2 or wanted.query == bought.query or len(shared_categories) >= 2 else 0.5


def _category_parts(product: Product) -> set[str]:
    return {part.strip() for part in product.category.split("\u203a")}


@lru_cache(maxsize=1 << 12)
def _as_colour(option: str | tuple[str, str]) -> str:
    """`in` finds a substring of a value but only a whole member of a pair, as in the original."""
    return next((colour for colour in _COLOURS if colour in option), str(option))


def _similar_to_any(text: str, candidates: list[str]) -> bool:
    simple = _simplify(text)
    return any(round(fuzz.token_set_ratio(simple, _simplify(other))) > _SIMILAR_ABOVE for other in candidates)


def _simplify(text: str) -> str:
    return utils.default_process(text if text.isascii() else text.translate(_DROP_LATIN_1))
