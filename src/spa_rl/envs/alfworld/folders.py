"""The games of each split, in the folder that holds the splits."""

from pathlib import Path

from spa_rl.envs.alfworld.game import GAME_FILE, is_solvable
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import NotHereError, UserError

SPLITS = ("valid_unseen", "valid_seen", "train")
_RELEASE = "json_2.1.1"


def games_in(folder: Path, split: str) -> list[Path]:
    """List a split's games as the original does, without unsolvable games and games with sliced or movable things."""
    if split not in SPLITS:
        raise UserError(f"ALFWorld has no split {split!r}. Choose one of: {', '.join(SPLITS)}.")
    home = folder / _RELEASE if (folder / _RELEASE).is_dir() else folder
    paths = sorted((home / split).glob(f"*/*/{GAME_FILE}"))
    solvable = {path: is_solvable(path) for path in paths if _is_in_benchmark(path.parts[-3])}
    if unknown := [path for path, said in solvable.items() if said is None]:
        warn(f"{len(unknown)} games of {split} have no `solvable` key, and are left out. The first is {unknown[0]}.")
    games = [path for path, said in solvable.items() if said]
    if not games:
        raise NotHereError(
            f"{home / split} has no solvable {GAME_FILE}. Name the folder that holds {', '.join(SPLITS)}, "
            "as `alfworld-download` leaves it."
        )
    return games


def _is_in_benchmark(task: str) -> bool:
    return "movable" not in task and "Sliced" not in task
