"""Gathering WebShop's official files in one folder: from folders and zips that are here, or else from servers."""

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from huggingface_hub import hf_hub_url

from spa_rl.envs.webshop.catalogue import ATTRIBUTES_FILE, HUMAN_GOALS_FILE, PRODUCTS_FILE, small_twin
from spa_rl.envs.webshop.goals import GoalKind
from spa_rl.envs.webshop.storefront import is_url
from spa_rl.runtime.console import say, warn
from spa_rl.runtime.downloading import SourceError, download, forget
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import first_and_last

Size = Literal["full", "1k"]

ID_LISTS = ("test_indices.json", "train_indices.json")
_FILES: dict[Size, tuple[str, ...]] = {
    "full": (PRODUCTS_FILE, ATTRIBUTES_FILE, HUMAN_GOALS_FILE, *ID_LISTS),
    "1k": (small_twin(PRODUCTS_FILE), small_twin(ATTRIBUTES_FILE), HUMAN_GOALS_FILE),
}
_DATA_SET = "YWZBrandon/webshop-data"
_ID_LIST_SOURCE = "https://raw.githubusercontent.com/WangHanLinHenry/SPA-RL-Agent/main/eval_agent/data/webshop"


def gather_files(out: Path, size: Size, sources: Sequence[str]) -> None:
    gather_named([out / name for name in _FILES[size]], sources)


def gather_item_files(out: Path, size: Size, goals: GoalKind) -> None:
    """Fetch those that a shop with these goals needs, unless the folder has them in either size."""
    products, attributes, *_ = _FILES[size]
    wanted = {products: PRODUCTS_FILE, attributes: ATTRIBUTES_FILE}
    names = [name for name, full in wanted.items() if not ((out / full).exists() or (out / small_twin(full)).exists())]
    gather_named([out / name for name in names + [HUMAN_GOALS_FILE] * (goals == "human")], [])


def gather_named(targets: Sequence[Path], sources: Sequence[str]) -> None:
    """Fetch the files from the sources, or from the public ones by default. A file appears only when it is complete."""
    if not targets:
        return
    out = targets[0].parent
    for source in sources:
        if not is_url(source) and not Path(source).exists():
            raise UserError(f"There is no {source}. Give a folder, a zip, or an address that starts with http.")
    try:
        problems = [problem for target in targets if (problem := _gather(target, sources))]
    except OSError as error:
        raise UserError(f"Cannot gather the files in {out}: {error}. Fix that, and run this again.") from error
    if problems:
        raise UserError(
            f"These files are missing. Put them in {out}, or name a folder, zip or address that has them with "
            "`spa-rl shop download --source`. The item files come from the WebShop project (princeton-nlp/WebShop), "
            "through Hugging Face or its mirror in HF_ENDPOINT. The id lists come from SPA-RL's repository "
            "(WangHanLinHenry/SPA-RL-Agent).\n" + "\n".join(problems)
        )


def _gather(target: Path, sources: Sequence[str]) -> str | None:
    """Returns what went wrong, if no source has the file."""
    if target.is_file():
        say(f"  {target.name}: already here")
        return None
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.partial")
    failures = []
    # Its own folder comes first: the user may have put a zip there.
    for source in (str(target.parent), *(sources or [_public_source(target.name)])):
        try:
            if is_url(source):
                download(f"{source.rstrip('/')}/{target.name}", draft)
            else:
                _take(Path(source), target.name, draft)
            _require_json(draft)
        except SourceError as error:
            failures.append(f"{source}: {error}")
        else:
            draft.replace(target)
            say(f"  {target.name}: from {source}")
            return None
    return f"  {target.name} ({'; '.join(failures[1:])})"


def _public_source(name: str) -> str:
    if name in ID_LISTS:
        return _ID_LIST_SOURCE
    return hf_hub_url(_DATA_SET, name, repo_type="dataset").rpartition("/")[0]


def _take(source: Path, name: str, draft: Path) -> None:
    """Copy a file from anywhere under a folder, or from any zip there."""
    if found := sorted(path for path in source.rglob(name) if path.is_file()):
        forget(draft)
        try:
            draft.hardlink_to(found[0].resolve())  # Gigabytes need no second copy.
        except OSError:
            shutil.copyfile(found[0], draft)
        return
    for path in [source] if source.is_file() else sorted(source.rglob("*.zip")):
        try:
            with zipfile.ZipFile(path) as archive:
                for member in archive.namelist():
                    if PurePosixPath(member.replace("\\", "/")).name == name:
                        forget(draft)
                        with archive.open(member) as packed, draft.open("wb") as stream:
                            shutil.copyfileobj(packed, stream)
                        return
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            warn(f"{path} is not a whole zip ({error}).")
    raise SourceError("not there")


def _require_json(draft: Path) -> None:
    """A dead link often answers with a web page."""
    if first_and_last(draft) not in (b"[]", b"{}"):
        forget(draft)
        raise SourceError("what it has is not whole JSON")
