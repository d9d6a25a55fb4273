"""Train and evaluate LLM agents, with step credit.

The names below are public, and `docs/python.md` is their guide. Every submodule is private: expect its names to move.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spa_rl.algorithms.loss import LossInputs
    from spa_rl.api import assign_credit, compare, evaluate, sample, train
    from spa_rl.config.loading import load_recipe
    from spa_rl.credit.context import CreditContext
    from spa_rl.data.episode import Episode, Turn, read_episodes
    from spa_rl.runtime.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "CreditContext",
    "Episode",
    "LossInputs",
    "Turn",
    "UserError",
    "__version__",
    "assign_credit",
    "compare",
    "evaluate",
    "load_recipe",
    "read_episodes",
    "sample",
    "train",
]
# The others are in `api`.
_HOMES = {
    "CreditContext": "credit.context",
    "Episode": "data.episode",
    "LossInputs": "algorithms.loss",
    "Turn": "data.episode",
    "UserError": "runtime.errors",
}


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that `import spa_rl` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'spa_rl' has no attribute {name!r}")
    return getattr(import_module(f"spa_rl.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
