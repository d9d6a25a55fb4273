"""Definitions of the report's terms. The shop's own words are used only for a run on the shop."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.eval.reference_scores import REFERENCES

_OF_TABLE = {
    "Score": "The environment's reward for an episode, times 100. "
    "In this report, scores, rewards and credit all use this scale.",
    "Task completion": "The share of episodes that earned the full reward, or that the environment called a success.",
    "Finished": "The share of episodes that ended before the limits on turns and context.",
    "Action grounding": "The share of replies that the environment could use.",
    "Mean completion time": "The seconds that a finished episode takes when it has the machine to itself. "
    "Other programs on the machine can lengthen it, so the table gives it no change.",
    "User intervention": "A proxy, with no person involved: the share of episodes that had an invalid action, "
    "or never finished.",
    "Generated tokens": "The tokens that the model wrote in an episode. They do not depend on the machine.",
    "Readable answers": "The share of replies in which an answer was found, right or wrong.",
    "pass@k": "The chance that at least one of k attempts at a task succeeds.",
    "Purchases": "The share of episodes that bought anything.",
    "Replies cut off": "The share of replies that reached the limit on tokens.",
    "Turns": "The mean number of replies in an episode.",
    "Episodes left out": "Episodes that have no score, because the environment or a server failed.",
}
_OF_COLUMNS = {
    "Change": "The final model's figure minus the baseline's, on the same tasks.",
    "95% interval": "The range of changes that fits these tasks. If it includes 0, the change may be chance.",
}
_NEW_PRODUCTS = {"New products": "The test tasks whose product no training task asks for."}
_OF_SCRIPTS = {
    "rule": "WebShop's own script, with no model. It searches for the instruction, and buys the first result.",
    "copy": "A script that also chooses the options that the instruction names. A model should do better than this.",
    "oracle": "A script that knows the reward, and buys the best product that it can find. It shows what is possible.",
}
TRAINING_TERMS = {
    "Policy": "The model that is being trained.",
    "Round": "One step of RL: some episodes are played, and the policy is updated on them.",
    "Group": "The episodes of one task in one round, which are compared with each other.",
    "True score": "The mean score of a round's episodes, as the environment gave it.",
    "Training reward": "The mean sum of the turns' rewards, which training raises. It is often the true score.",
    "Dev score": "The score on tasks that are neither trained on nor test tasks. The best round is kept.",
    "SFT": "Supervised fine-tuning, in which the model imitates expert episodes.",
}
# Below this correlation, credit says little about which turn mattered.
_WEAK_CORRELATION = 0.3
_OF_TURNS = {
    "credit": "The part of the episode's score that the credit method attributes to this turn.",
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
    """Return the terms that the rows' labels begin with."""
    terms = dict(_OF_COLUMNS)
    for label in labels:
        terms |= {term: text for term, text in _OF_TABLE.items() if label.startswith(term.replace("@k", "@"))}
        terms |= _NEW_PRODUCTS if "new products" in label else {}
    return _worded(terms, on_shop)


def agent_terms(recipe: Recipe, algorithm: str, headings: Collection[str]) -> dict[str, str]:
    """Define the two models, and the scripts that the table's headings name."""
    start = recipe.model.name or "the tiny model that this run built"
    when = "after supervised fine-tuning (SFT) on expert episodes" if recipe.starts_from_sft else "before this training"
    chosen = "" if recipe.stop_after_sft else ", at the round that did best on the dev tasks"
    terms = {
        "Baseline": f"The model that training starts from: {start}, {when}.",
        "Final": f"The baseline after training by {algorithm}{chosen}.",
    }
    return terms | {heading: _OF_SCRIPTS[name] for name, heading in REFERENCES.items() if heading in headings}


def credit_note(recipe: Recipe, estimator_audit: Mapping[str, Any] | None, audit: Mapping[str, Any] | None) -> str:
    """Say how far an estimator's credit can be trusted. `audit` is the result of `spa-rl audit`, if that was run."""
    if not estimator_audit:
        return ""
    note = "The credit is an estimator's guess, so an episode's credit need not sum to its score."
    if estimator_audit["r2"] is not None:
        note += f" On held-out tasks, the sum predicted the score with an R² of {estimator_audit['r2']:.2f}."
    method = recipe.rewards.credit
    measured = audit["methods"] if audit and method in audit["methods"] else estimator_audit["placement"]
    correlation = measured.get(method, {}).get("correlation")
    if correlation is None:
        return f"{note} Warning: no audit has shown that it goes to the turns that mattered. `spa-rl audit` tests that."
    note += f" In the audit, its correlation with what each turn really added was {correlation:.2f}."
    if correlation < _WEAK_CORRELATION:
        note += " Warning: that is too low for the credit to show which turn mattered."
    return note


def turn_terms(on_shop: bool) -> dict[str, str]:
    return _worded(_OF_TURNS, on_shop)


def _worded(terms: dict[str, str], on_shop: bool) -> dict[str, str]:
    return {term: _ON_SHOP.get(term, text) if on_shop else text for term, text in terms.items()}
