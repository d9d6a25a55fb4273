"""The one door for what a user can replace: a built-in name, `file.py:name` or `package.module:name`.

A part is a function or a class. Its parameters, past those that we pass, are its options.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from spa_rl.runtime import secrets, user_code
from spa_rl.runtime.errors import UserError, describe_invalid
from spa_rl.runtime.files import digest


class _Kind(NamedTuple):
    key: str
    # Each module of this package is a built-in part. It defines a function or a class of its own name.
    package: str
    # How many arguments we pass to a class's constructor, and to a function.
    n_for_class: int
    n_for_function: int


_KINDS = {
    "credit": _Kind("rewards.credit", "spa_rl.credit.methods", 0, 2),
    "advantage": _Kind("ppo.advantage", "spa_rl.algorithms.advantages", 0, 1),
    "loss": _Kind("ppo.loss", "spa_rl.algorithms.losses", 0, 1),
    "engine": _Kind("rollout.engine", "spa_rl.rollout.engines", 1, 1),
    "family": _Kind("model.family", "spa_rl.models.families", 0, 1),
    "environment": _Kind("tasks.environment", "spa_rl.envs.adapters", 1, 1),
}


@dataclass(frozen=True)
class Part:
    kind: str
    name: str
    given_options: Mapping[str, Any]
    # An option with no default takes the key of its name from here.
    section: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    @property
    def key(self) -> str:
        return _KINDS[self.kind].key

    @property
    def is_users(self) -> bool:
        return ":" in self.name

    @cached_property
    def definition(self) -> Any:
        """The function or the class."""
        if self.is_users:
            return user_code.load(self.name)
        module = importlib.import_module(self._built_in_module())
        return getattr(module, self.name, None) or getattr(module, self.name.title().replace("_", ""))

    def says(self, attribute: str, default: Any = False) -> Any:
        return getattr(self.definition, attribute, default)

    def can(self, method: str) -> bool:
        return callable(self.says(method))

    def build(self, *arguments: Any) -> Any:
        """Return an object of the class, or the function, with its options. A user's part is called under `blamed`."""
        built = partial(self.definition, **self.options())
        if inspect.isclass(self.definition) or arguments:
            with self.blamed():
                built = built(*arguments)
        return _Blamed(self, built) if self.is_users else built

    def check(self) -> dict[str, Any]:
        """Returns the options that were given, each in its own type. A built-in with none is not yet imported."""
        if not (self.is_users or self.given_options):
            self._built_in_module()
            return {}
        options = self.options()
        return {
            name: given if secrets.has_reference(given) else to_jsonable_python(options[name])
            for name, given in self.given_options.items()
        }

    def options(self) -> dict[str, Any]:
        parameters, takes_any = self._parameters()
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        options = {name: self.section[name] for name in required if name in self.section}
        own = [name for name in parameters if name not in options]
        for name, value in secrets.expand(dict(self.given_options)).items():
            if name in options:
                raise UserError(f"{self} takes {name} from the recipe. Set {self.key.partition('.')[0]}.{name}.")
            if name not in parameters and not takes_any:
                raise UserError(
                    f"{self} has no option {name}. Under {self.key}_options it takes: {', '.join(own) or 'none'}."
                )
            options[name] = self._validated(parameters[name], value) if name in parameters else value
        if missing := [name for name in required if name not in options]:
            raise self.mistake(f"takes {missing[0]}. Give that a default, or set {self.key}_options.{missing[0]}")
        return options

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn an exception of a user's part into one message that has the user's file and line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, UserError) or not self.is_users:
                raise
            raise UserError(f"{self} raised {error!r}, at {user_code.place_of(error, self.name)}.") from error

    def mistake(self, finding: str) -> UserError:
        """Make the error for a fault that raised nothing, such as a result of the wrong shape."""
        functions = vars(self.definition).values() if inspect.isclass(self.definition) else ()
        named = [vars(self.definition).get("__call__"), *functions, inspect.unwrap(self.definition)]
        code = next((function.__code__ for function in named if inspect.isfunction(function)), None)
        place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        return UserError(f"{self}{place} {finding}.")

    def code_digest(self) -> str | None:
        """Return a digest of the user's file, and of the modules beside it that it imports."""
        if not self.is_users:
            return None
        return digest(user_code.source_of(self.name), *user_code.modules_beside(self.name))

    def _built_in_module(self) -> str:
        package = _KINDS[self.kind].package
        names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
        if self.name not in names:
            raise UserError(f"There is no {self}. Give one of: {', '.join(names)}. Name your own as file.py:name.")
        return f"{package}.{self.name}"

    def _parameters(self) -> tuple[dict[str, inspect.Parameter], bool]:
        """Return the parameters that are options, and whether the part takes `**options`."""
        kind = _KINDS[self.kind]
        n_passed = kind.n_for_class if inspect.isclass(self.definition) else kind.n_for_function
        try:
            signature = inspect.signature(self.definition, eval_str=True)
        except NameError:  # An annotation names what is imported only for type checkers.
            signature = inspect.signature(self.definition)
        try:
            passed = signature.bind_partial(*[None] * n_passed).arguments
        except TypeError as error:
            raise self.mistake(f"must take {n_passed} argument(s), as docs/your-own-method.md shows") from error
        rest = [one for one in signature.parameters.values() if one.name not in passed]
        named = {one.name: one for one in rest if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
        return named, any(one.kind is one.VAR_KEYWORD for one in rest)

    def _validated(self, parameter: inspect.Parameter, value: Any) -> Any:
        """Check an option's value by its annotation or, if it has none, by the type of its default."""
        kind = parameter.annotation
        if kind is parameter.empty or isinstance(kind, str):
            kind = type(parameter.default) if isinstance(parameter.default, int | float | str) else Any
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise UserError(f"{self.key}_options.{parameter.name}: {describe_invalid(error)}.") from error
        except PydanticUserError as error:
            raise self.mistake(f"wants a type for {parameter.name} that a recipe cannot give") from error


class _Blamed:
    def __init__(self, part: Part, own: Any) -> None:
        self._part = part
        self._own = own

    def __call__(self, *arguments: Any) -> Any:
        if not callable(self._own):
            raise self._part.mistake("needs a __call__ method")
        with self._part.blamed():
            return self._own(*arguments)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._own, name):
            raise self._part.mistake(f"has no {name}")
        found = getattr(self._own, name)
        return _Blamed(self._part, found) if callable(found) else found
