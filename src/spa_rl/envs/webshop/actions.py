"""The grammar of actions."""

from spa_rl.runtime.errors import UserError

# In characters. A whole instruction as a query takes a few hundred.
LONGEST_ACTION = 2000


class ActionTooLongError(UserError):
    pass


def require_short(action: str) -> None:
    if len(action) > LONGEST_ACTION:
        raise ActionTooLongError(f"The action has {len(action)} characters, and the limit is {LONGEST_ACTION}.")


def split_action(action: str) -> tuple[str, str]:
    r"""The verb and the lower-cased argument, or two empty texts. This is `(.+)\[(.+)\]`, in linear time."""
    line = action.partition("\n")[0]
    closing = line.rfind("]")
    opening = line.rfind("[", 1, max(closing - 1, 0))
    return ("", "") if opening < 0 else (line[:opening], line[opening + 1 : closing].lower())


def well_formed(action: str | None) -> tuple[str, str] | None:
    """The verb and argument of a search or a click that names something."""
    verb, argument = split_action(action or "")
    if verb.startswith("search["):
        # The search itself reads a bracket as a space.
        verb, argument = split_action(search_for((action or "")[len("search") :]))
    elif verb.startswith("click["):
        verb, argument = "click", f"{verb[len('click[') :].lower()}[{argument}"
    fits = verb in ("search", "click") and argument.strip() and len(action or "") <= LONGEST_ACTION
    return (verb, argument) if fits else None


def search_for(words: str) -> str:
    """Brackets and line ends would be read as the action's own."""
    query = " ".join(words.replace("[", " ").replace("]", " ").split())
    return f"search[{query}]"
