"""Values as lines of JSON. Only data crosses a pipe, so an object that claims to equal everything cannot."""

import json
from collections import Counter, deque, namedtuple
from collections.abc import Callable, Iterator, MappingView
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

_CONTAINERS = (tuple, set, frozenset, deque, bytes, bytearray)
# Python reads no longer integer in decimal.
_MOST_BITS = 14_000


class CannotCross(TypeError):
    """An object that is more than data."""


def encode(value: Any) -> str:
    return json.dumps(_plain(value))


def decode(line: str) -> Any:
    return json.loads(line, object_hook=_rebuilt)


def _plain(value: Any) -> Any:
    """Encode a value for JSON. A type that JSON lacks becomes an object whose only key names the type."""
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        return {"int": hex(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        pairs = [[_plain(key), _plain(item)] for key, item in value.items()]
        return {"Counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": [value._fields, _plain(list(value))]}
    for kind in _CONTAINERS:
        if isinstance(value, kind):
            return {kind.__name__: _plain(list(value))}
    if isinstance(value, Iterator | MappingView):
        return {"iterator": _plain(list(value))}  # type: ignore[arg-type]
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, Fraction):
        return {"Fraction": _plain([value.numerator, value.denominator])}
    if isinstance(value, Decimal):
        return {"Decimal": str(value)}
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return {"array": _plain(value.tolist())} if value.ndim else _plain(value.tolist())
    raise CannotCross(f"a value of type {type(value).__name__} cannot cross between a test and a program")


def _array(items: list[Any]) -> Any:
    import numpy

    return numpy.array(items)


@cache
def _named(*fields: str) -> Any:
    return namedtuple("Named", fields, rename=True)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*_CONTAINERS, dict)},
    "int": lambda digits: int(digits, 16),
    "Counter": lambda pairs: Counter(dict(pairs)),
    "namedtuple": lambda parts: _named(*parts[0])(*parts[1]),
    "iterator": iter,
    "range": lambda parts: range(*parts),
    "complex": lambda parts: complex(*parts),
    "Fraction": lambda parts: Fraction(*parts),
    "Decimal": Decimal,
    "array": _array,
}


def _rebuilt(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    return _BUILDERS[kind](content)
