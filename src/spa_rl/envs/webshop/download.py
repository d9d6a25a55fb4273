"""Gathering WebShop's official files in one folder: from folders and zips that are here, or else from servers."""

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Literal

import httpx
from huggingface_hub import hf_hub_url

from spa_rl.console import progress, say, warn
from spa_rl.envs.webshop.catalogue import ATTRIBUTES_FILE, HUMAN_GOALS_FILE, PRODUCTS_FILE, small_twin
from spa_rl.envs.webshop.storefront import is_url
from spa_rl.errors import UserError
from spa_rl.files import MEGABYTE, first_and_last

Size = Literal["full", "1k"]

_ID_LISTS = ("test_indices.json", "train_indices.json")
_FILES: dict[Size, tuple[str, ...]] = {
    "full": (PRODUCTS_FILE, ATTRIBUTES_FILE, HUMAN_GOALS_FILE, *_ID_LISTS),
    "1k": (small_twin(PRODUCTS_FILE), small_twin(ATTRIBUTES_FILE), HUMAN_GOALS_FILE),
}
_DATA_SET = "YWZBrandon/webshop-data"
_ID_LIST_SOURCE = "https://raw.githubusercontent.com/WangHanLinHenry/SPA-RL-Agent/main/eval_agent/data/webshop"
_ATTEMPTS, _TIMEOUT_SECONDS = 4, 30


class _SourceError(Exception):
    """One source could not give one file."""


def gather_files(out: Path, size: Size, sources: Sequence[str]) -> None:
    """With no sources, the public ones. Each file appears whole or not at all."""
    for source in sources:
        if not is_url(source) and not Path(source).exists():
            raise UserError(f"There is no {source}. Give a folder, a zip, or an address that starts with http.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        problems = [problem for name in _FILES[size] if (problem := _gather(out / name, sources))]
    except OSError as error:
        raise UserError(f"Cannot gather the files in {out}: {error}. Mend that, and run this again.") from error
    if problems:
        raise UserError(
            f"These files are missing. Put them in {out}, or name a folder, zip or address that has them with "
            "--source. The item files come from the WebShop project (princeton-nlp/WebShop), and the id lists from "
            "SPA-RL's (WangHanLinHenry/SPA-RL-Agent).\n" + "\n".join(problems)
        )


def _gather(target: Path, sources: Sequence[str]) -> str | None:
    """Returns what went wrong, if no source has the file."""
    if target.is_file():
        say(f"  {target.name}: already here")
        return None
    draft, failures = target.with_name(f"{target.name}.partial"), []
    # Its own folder comes first: the user may have put a zip there.
    for source in (str(target.parent), *(sources or [_public_source(target.name)])):
        try:
            if is_url(source):
                _download(f"{source.rstrip('/')}/{target.name}", draft)
            else:
                _take(Path(source), target.name, draft)
            _require_json(draft)
        except _SourceError as error:
            failures.append(f"{source}: {error}")
        else:
            draft.replace(target)
            say(f"  {target.name}: from {source}")
            return None
    return f"  {target.name} ({'; '.join(failures[1:])})"


def _public_source(name: str) -> str:
    if name in _ID_LISTS:
        return _ID_LIST_SOURCE
    return hf_hub_url(_DATA_SET, name, repo_type="dataset").rpartition("/")[0]


def _take(source: Path, name: str, draft: Path) -> None:
    """From anywhere under a folder, or from any zip there."""
    if found := sorted(path for path in source.rglob(name) if path.is_file()):
        _forget(draft)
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
                        _forget(draft)
                        with archive.open(member) as packed, draft.open("wb") as stream:
                            shutil.copyfileobj(packed, stream)
                        return
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            warn(f"{path} is not a whole zip ({error}).")
    raise _SourceError("not there")


def _download(url: str, draft: Path) -> None:
    """Gives up only after several attempts in a row that got no further."""
    failures = furthest = 0
    while True:
        try:
            return _continue(url, draft)
        except httpx.HTTPError as error:
            reached = draft.stat().st_size if draft.exists() else 0
            failures, furthest = (1, reached) if reached > furthest else (failures + 1, furthest)
            if failures == _ATTEMPTS:
                raise _SourceError(repr(error)) from error


def _continue(url: str, draft: Path) -> None:
    """A part is continued only from the address and the version that began it."""
    origin = _origin_of(draft)
    address, _, version = origin.read_text().partition("\n") if origin.exists() else ("", "", "")
    have = draft.stat().st_size if draft.exists() and address == url else 0
    headers = {"Accept-Encoding": "identity"}
    if have:
        headers |= {"Range": f"bytes={have}-"} | ({"If-Range": version} if version else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        if have and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            _forget(draft)
            return _continue(url, draft)
        if response.is_server_error:
            response.raise_for_status()
        if not response.is_success:
            raise _SourceError(f"HTTP {response.status_code}")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            _forget(draft)
            have = 0
        origin.write_text(f"{url}\n{response.headers.get('ETag') or response.headers.get('Last-Modified', '')}")
        total = have + int(response.headers.get("Content-Length", 0))
        with draft.open("ab") as stream, progress(f"{draft.stem} (MB)", total // MEGABYTE or None) as reach:
            for block in response.iter_bytes():
                stream.write(block)
                reach(stream.tell() // MEGABYTE)
    origin.unlink()


def _require_json(draft: Path) -> None:
    """A dead link often answers with a web page."""
    if first_and_last(draft) not in (b"[]", b"{}"):
        _forget(draft)
        raise _SourceError("what it has is not whole JSON")


def _origin_of(draft: Path) -> Path:
    return draft.with_suffix(".origin")


def _forget(draft: Path) -> None:
    draft.unlink(missing_ok=True)
    _origin_of(draft).unlink(missing_ok=True)
