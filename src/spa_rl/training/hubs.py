"""Finding a model: in a folder, on Hugging Face (or its mirror in `HF_ENDPOINT`), or on ModelScope."""

from pathlib import Path

from spa_rl.errors import UserError
from spa_rl.files import read_json

MODELSCOPE_PREFIX = "modelscope:"
_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["*.safetensors"]


def fetch_model(name: str, weights: bool = True, into: Path | None = None) -> Path:
    """The folder that holds the model. A hub's client resumes its downloads and keeps a cache."""
    if Path(name).is_dir():
        return require_model(Path(name), weights)
    try:
        folder = _download(name, _DESCRIPTION + (_WEIGHTS if weights else []), str(into) if into else None)
    except Exception as error:  # Each client has errors of its own.
        raise UserError(
            f"Cannot load the model {name}: it is no folder, and its hub answered: {_first_line(error)}. "
            f"Check the name, set HF_ENDPOINT to a mirror, or write {MODELSCOPE_PREFIX}OWNER/NAME."
        ) from error
    return require_model(Path(folder), weights)


def require_model(folder: Path, weights: bool = True) -> Path:
    for name in ["config.json", *(_weight_files(folder) if weights else [])]:
        if not (folder / name).is_file():
            raise UserError(f"Cannot load the model {folder}: it has no {name}. Check the path, or make it again.")
    return folder


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    return sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else ["model.safetensors"]


def _download(name: str, patterns: list[str], into: str | None) -> str:
    if not name.startswith(MODELSCOPE_PREFIX):
        import huggingface_hub

        return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns, local_dir=into))
    import modelscope

    return str(
        modelscope.snapshot_download(name.removeprefix(MODELSCOPE_PREFIX), allow_patterns=patterns, local_dir=into)
    )


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
