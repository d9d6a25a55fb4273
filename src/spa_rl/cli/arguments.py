"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative="")]
Repeated = Annotated[tuple[str, ...], Parameter(negative="", consume_multiple=False)]


def default_folder(recipe: str) -> Path:
    return Path("runs") / Path(recipe).stem
