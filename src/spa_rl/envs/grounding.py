"""The grounding score: did an action fit the page's real labels and change its state?"""

from spa_rl.data.episode import Grounding

_WEIGHTS = {
    "parseable": 0.20,
    "element_exists": 0.30,
    "button_clickable": 0.20,
    "page_loaded": 0.15,
    "state_changed": 0.15,
}
_MISSING_ELEMENT_CAP = 0.35


def unparseable(action: str | None) -> Grounding:
    """`action` is None when the reply held no action at all."""
    return Grounding(action=action, parseable=False, valid=False, score=0.0, reason="unparseable action")


def well_formed(action: str) -> Grounding:
    """Return the grounding for an environment that only says whether it could read the reply."""
    return Grounding(action=action, parseable=True, valid=True, score=1.0, reason="ok")


def ground(verb: str, argument: str, element_exists: bool | None, state_changed: bool | None) -> Grounding:
    """Score an action's grounding. An argument is None if stored text cannot tell its value."""
    valid = element_exists is not False
    dimensions = {
        "parseable": True,
        "element_exists": element_exists,
        "button_clickable": True if verb == "search" else None,
        # An environment answers with a whole page or raises, whatever words the page holds.
        "page_loaded": True,
        "state_changed": state_changed,
    }
    applying = {name: passed for name, passed in dimensions.items() if passed is not None}
    score = sum(_WEIGHTS[name] for name in applying if applying[name]) / sum(_WEIGHTS[name] for name in applying)
    return Grounding.model_validate(
        dimensions
        | {
            "action": f"{verb}[{argument}]",
            "action_type": verb,
            "argument": argument,
            "valid": valid,
            "score": score if valid else min(score, _MISSING_ELEMENT_CAP),
            "reason": "ok" if valid else "element does not exist on the current page",
        }
    )
