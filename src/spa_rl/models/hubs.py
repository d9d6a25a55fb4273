"""Finding a model: in a folder, on Hugging Face (or its mirror in `HF_ENDPOINT`), or on ModelScope."""

import os
from pathlib import Path

from spa_rl.runtime.errors import NotHereError, UserError
from spa_rl.runtime.files import digest, read_json
from spa_rl.runtime.integrity import require_whole

MODELSCOPE_PREFIX = "modelscope:"
_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["*.safetensors"]


def fetch_model(name: str, weights: bool = True, into: Path | None = None) -> Path:
    """The folder that holds the model. A hub's client keeps a cache, unless the files go `into` a folder."""
    if Path(name).is_dir():
        return require_model(Path(name), weights)
    try:
        folder = _download(name, _DESCRIPTION + (_WEIGHTS if weights else []), str(into) if into else None)
    except Exception as error:  # Each client has errors of its own.
        raise NotHereError(
            f"Cannot load the model {name}: it is no folder, and its hub answered: {_first_line(error)}. "
            f"Check the name, set HF_ENDPOINT to a mirror, or write {MODELSCOPE_PREFIX}OWNER/NAME."
        ) from error
    return require_model(Path(folder), weights)


def require_model(folder: Path, weights: bool = True) -> Path:
    for name in ["config.json", *(_weight_files(folder) if weights else [])]:
        if not (folder / name).is_file():
            raise UserError(f"Cannot load the model {folder}: it has no {name}. Check the path, or make it again.")
    require_whole(folder, {}, "Delete it, and download, copy or make the model again.")
    return folder


def model_digest(folder: Path) -> str:
    """Return a digest of the files that a hub would give us. Reading 8 billion weights takes some seconds."""
    files = {path for pattern in _DESCRIPTION + _WEIGHTS for path in folder.glob(pattern)}
    return digest(*sorted(path for path in files if path.name != "stage.json"))


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    return sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else ["model.safetensors"]


def _download(name: str, patterns: list[str], into: str | None) -> str:
    if not name.startswith(MODELSCOPE_PREFIX):
        import huggingface_hub

        if os.environ.get("HF_ENDPOINT") and "HF_HUB_DISABLE_XET" not in os.environ:
            # Xet would go past the mirror. The variable is read on import, which transformers may have done already.
            huggingface_hub.constants.HF_HUB_DISABLE_XET = True
        if into is None:
            return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
        huggingface_hub.snapshot_download(name, allow_patterns=_DESCRIPTION, local_dir=into)
        _download_shards(name, Path(into))
        return into
    import modelscope

    return str(
        modelscope.snapshot_download(name.removeprefix(MODELSCOPE_PREFIX), allow_patterns=patterns, local_dir=into)
    )


def _download_shards(name: str, into: Path) -> None:
    """Download the weights resumably. huggingface_hub 2.8 deletes a partly fetched file when a download fails."""
    from huggingface_hub import RepoFile, hf_hub_url, list_repo_tree
    from huggingface_hub.utils import build_hf_headers

    from spa_rl.runtime.downloading import SourceError, download, forget

    def is_whole(path: Path, shard: RepoFile) -> bool:
        if not path.is_file() or path.stat().st_size != shard.size:
            return False
        return shard.lfs is None or shard.lfs.sha256.startswith(digest(path))

    for shard in list_repo_tree(name):
        target = into / shard.path
        draft = into / f"{shard.path}.partial"
        if isinstance(shard, RepoFile) and target.suffix == ".safetensors" and not is_whole(target, shard):
            download(hf_hub_url(name, shard.path), draft, build_hf_headers())
            if not is_whole(draft, shard):
                forget(draft)
                raise SourceError(f"{shard.path} differs from its size or checksum")
            draft.replace(target)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
