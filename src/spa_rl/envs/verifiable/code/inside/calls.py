"""A reply's function, answering calls."""

import builtins
from collections.abc import Callable
from typing import Any, TextIO

from .values import decode, encode


def answer_calls(job: dict[str, Any], names: dict[str, Any], calls: TextIO, answers: TextIO) -> None:
    exec(job["code"], names)
    for call in calls:
        name, arguments, options = decode(call)
        function = _function(name, names)
        before = encode(_changeable(arguments))
        try:
            result = function(*arguments, **options)
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
            answer: dict[str, Any] = {"raised": kind.__name__, "message": str(error)}
        else:
            answer = {"returned": result}
        if encode(after := _changeable(arguments)) != before:
            answer["changed"] = after
        print(encode(answer), file=answers, flush=True)


def _function(name: str, names: dict[str, Any]) -> Callable[..., Any]:
    if name in names:
        return names[name]
    if not hasattr(names.get("Solution"), name):
        raise NameError(f"the program does not define {name}")
    return getattr(names["Solution"](), name)


def _changeable(arguments: list[Any]) -> list[Any]:
    return [one if isinstance(one, list | dict | set) else None for one in arguments]
