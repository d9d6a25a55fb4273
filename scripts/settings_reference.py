"""Write docs/settings.md from the docstrings of the recipe's classes. `make docs` runs this."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from spa_rl.config.other_libraries import COUNTERPARTS
from spa_rl.config.recipe import Recipe
from spa_rl.config.section import Section
from spa_rl.config.tasks import EnvironmentConfig

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
OPENING = """<!-- Generated: edit the classes in src/spa_rl/config, and run `make docs`. -->

# Settings

This page lists every key of [a recipe](recipes.md), with its default. A built-in recipe or an
[`algorithm`](recipes.md#algorithms) may set other values: `spa-rl run RECIPE --dry-run` prints the values in force.
If you know verl or TRL, start with [the table of their settings](#from-verl-and-trl).
"""
OTHER_LIBRARIES = """## From verl and TRL

The names are those of verl 0.9, and of TRL 1.20's GRPO trainer. If you type one of them, the error names our key.
The defaults differ between the libraries, so copy your values and do not rely on them being the same.
"""


def meanings(section):
    """Return the docstring that follows each field, in the class or in one of its bases."""
    found = {}
    for base in reversed([base for base in section.__mro__ if issubclass(base, Section)]):
        for field, text in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = " ".join(text.value.value.split())
    return found


def subsection(field):
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, Section)), None)


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def rows(section, prefix):
    described = meanings(section)
    for name, field in section.model_fields.items():
        if name not in described and subsection(field):
            if prefix:
                yield from rows(subsection(field), f"{prefix}{name}.")
            continue
        meaning = described[name]
        if values := choices(field.annotation):
            meaning += f" The choices are {', '.join(f'`{value}`' for value in values)}."
        default = "not set" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
        yield [f"`{prefix}{name}`", default, meaning]


def table(headings, lines):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [headings, ["---"] * len(headings), *lines])


def page():
    headings = ["Key", "Default", "Meaning"]
    parts = [OPENING, table(headings, rows(Recipe, ""))]
    for name, field in Recipe.model_fields.items():
        if section := subsection(field):
            prefix = "environments.NAME." if section is EnvironmentConfig else f"{name}."
            parts += [f"## {name}\n", " ".join(section.__doc__.split()) + "\n", table(headings, rows(section, prefix))]
    lines = [
        [*(name and f"`{name}`" for name in (one.verl, one.trl, one.ours)), one.difference] for one in COUNTERPARTS
    ]
    return "\n".join([*parts, OTHER_LIBRARIES, table(["verl", "TRL", "spa-rl", "How ours differs"], lines)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
