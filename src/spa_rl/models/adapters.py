"""How an adapter names the model that it was trained on."""

import os
from pathlib import Path

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_json

ADAPTER_CONFIG = "adapter_config.json"
_BASE = "base_model_name_or_path"


def name_base(folder: Path, base: str | Path) -> None:
    """Record the base model in every adapter under the folder. peft records a local path, which for a hub's model is in
    a cache.

    A `Path` is a stage of the same run. It is named from the adapter's own folder, so that the run can move.
    """
    for path in folder.rglob(ADAPTER_CONFIG):
        name = os.path.relpath(base.resolve(), path.parent.resolve()) if isinstance(base, Path) else base
        write_json(path, read_json(path) | {_BASE: name})
        (path.parent / "README.md").unlink(missing_ok=True)  # peft's blank card, which has the old path.


def base_of(adapter: Path) -> str:
    name = read_json(adapter / ADAPTER_CONFIG).get(_BASE)
    if not name:
        raise UserError(f"{adapter / ADAPTER_CONFIG} names no base model. Set its {_BASE}.")
    return str(adapter / name) if name.startswith("..") and (adapter / name).is_dir() else name
