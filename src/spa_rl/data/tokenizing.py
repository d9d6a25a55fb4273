"""Tokenizing recorded episodes for training, within the model's context."""

from spa_rl.data.episode import Episode
from spa_rl.data.renderer import Renderer
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.errors import UserError

# The share of episodes that may be left out for their length, without the user asking for that.
_MOST_TOO_LONG = 0.1


def tokenize_fitting(
    episodes: list[Episode],
    renderer: Renderer,
    max_context: int,
    skip_bad: bool = False,
    history_turns: int | None = None,
) -> list[Episode]:
    """Return the episodes that fit the context. A few may be left out with a warning, but none is ever cut."""
    if empty := [episode.task for episode in episodes if not episode.turns]:
        raise UserError(f"The record for task {empty[0]} has no token to train on. Remove it.")
    tokenized = [renderer.tokenize(episode, history_turns) for episode in track(episodes, "tokenising")]
    fitting = [episode for episode in tokenized if episode.longest_row <= max_context]
    if len(fitting) < len(tokenized):
        problem = (
            f"{len(tokenized) - len(fitting)} of {len(tokenized)} episodes are longer than "
            f"model.max_context ({max_context} tokens)"
        )
        remedy = f"Raise it to {max(episode.longest_row for episode in tokenized)} to keep all."
        if not fitting:
            raise UserError(f"{problem}. {remedy}")
        if len(tokenized) - len(fitting) > _MOST_TOO_LONG * len(tokenized) and not skip_bad:
            raise UserError(f"{problem}. {remedy} To train on the short ones alone, set skip_bad_records=true.")
        warn(f"{problem} and are left out. {remedy}")
    return fitting
