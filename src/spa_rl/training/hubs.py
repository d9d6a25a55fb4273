"""Finding a model: in a folder, on Hugging Face (or its mirror in `HF_ENDPOINT`), or on ModelScope."""

from pathlib import Path

from spa_rl.errors import UserError

MODELSCOPE_PREFIX = "modelscope:"
_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["*.safetensors"]


def fetch_model(name: str, weights: bool = True, into: Path | None = None) -> Path:
    """The folder that holds the model. A hub's client resumes its downloads and keeps a cache."""
    folder = Path(name)
    if not folder.is_dir():
        patterns = _DESCRIPTION + (_WEIGHTS if weights else [])
        try:
            folder = Path(_download(name, patterns, into and str(into)))
        except Exception as error:  # Each client has errors of its own.
            raise UserError(
                f"Cannot load the model {name}: it is no folder, and its hub answered: {_first_line(error)}. "
                f"Check the name, set HF_ENDPOINT to a mirror, or write {MODELSCOPE_PREFIX}OWNER/NAME."
            ) from error
    for pattern in ["config.json", *(_WEIGHTS if weights else [])]:
        if not any(folder.glob(pattern)):
            raise UserError(f"Cannot load the model {name}: {folder} has no {pattern}. Download it again.")
    return folder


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
