"""What the report's words mean. Only a run on the shop is told in the shop's words."""

from collections.abc import Iterable

_OF_TABLE = {
    "Score": "The environment's reward for an episode, times 100. Scores, rewards and credit all use this scale.",
    "Task completion": "The share of episodes that earned the full reward, or that the environment called a success.",
    "Finished": "The share of episodes that ended before the limits on turns and context.",
    "Action grounding": "The share of replies that the environment could use.",
    "Mean completion time": "The seconds that a finished episode takes when it has the machine to itself. "
    "It moves with the machine's load, so the table gives it no change.",
    "User intervention": "A proxy, with no person involved: the share of episodes that had an invalid action, "
    "or never finished.",
    "Generated tokens": "The tokens that the model wrote in an episode. They do not depend on the machine.",
    "Readable answers": "The share of replies in which an answer was found, right or wrong.",
    "pass@": "With a number k: the chance that k rollouts of a task hold a success.",
}
_OF_TURNS = {
    "credit": "The part of the episode's score that is put down to this turn: with an estimator, the progress it sees.",
    "grounding": "1 if the environment could use the reply, and 0 if not.",
    "paid": "What the environment itself paid for this step.",
    "reward": "What training counts for this turn: its credit, with the recipe's terms for grounding.",
    "advantage": "How much better the turn did than expected. Training makes a reply likelier if this is above 0. "
    "It is not on the scale of scores.",
}
_ON_SHOP = {
    "Action grounding": "The share of replies that were a search or a click which the page offered.",
    "User intervention": "A proxy, with no person involved: the share of episodes that had an invalid action, "
    "or bought nothing.",
    "grounding": "From 0 to 1: whether the action was well formed, was offered by the page, and changed anything.",
}


def table_terms(labels: Iterable[str], on_shop: bool) -> dict[str, str]:
    """Those that a row's label begins with."""
    return _worded(
        {term: text for label in labels for term, text in _OF_TABLE.items() if label.startswith(term)}, on_shop
    )


def turn_terms(on_shop: bool) -> dict[str, str]:
    return _worded(_OF_TURNS, on_shop)


def _worded(terms: dict[str, str], on_shop: bool) -> dict[str, str]:
    return {term: _ON_SHOP.get(term, text) if on_shop else text for term, text in terms.items()}
