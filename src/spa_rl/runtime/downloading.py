"""Downloading a large file, so that a stop loses nothing of it.

huggingface_hub cannot do this job: it deletes a partly fetched file, and some of our sources are not on a hub.
"""

from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

import httpx
from tenacity import Retrying, retry_if_exception_type

from spa_rl.runtime.console import progress
from spa_rl.runtime.files import MEGABYTE

_ATTEMPTS = 4
_TIMEOUT_SECONDS = 30


class SourceError(Exception):
    """A source could not give a file."""


def download(url: str, draft: Path, credentials: Mapping[str, str] | None = None) -> None:
    """Gives up only after several attempts in a row that got no further."""
    sizes: list[int] = []

    def is_stuck(_: object) -> bool:
        sizes.append(draft.stat().st_size if draft.exists() else 0)
        return len(sizes) - sizes.index(max(sizes)) >= _ATTEMPTS

    attempts = Retrying(retry=retry_if_exception_type(httpx.HTTPError), stop=is_stuck, reraise=True)
    try:
        attempts(_continue, url, draft, credentials or {})
    except httpx.HTTPError as error:
        raise SourceError(repr(error)) from error


def _continue(url: str, draft: Path, credentials: Mapping[str, str]) -> None:
    """Continue a download. A part is continued only from the address and the version that began it."""
    origin = _origin_of(draft)
    address, _, version = origin.read_text().partition("\n") if origin.exists() else ("", "", "")
    have = draft.stat().st_size if draft.exists() and address == url else 0
    headers = {**credentials, "Accept-Encoding": "identity"}
    if have:
        headers |= {"Range": f"bytes={have}-"} | ({"If-Range": version} if version else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        if have and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            forget(draft)
            return _continue(url, draft, credentials)
        if response.is_server_error:
            response.raise_for_status()
        if not response.is_success:
            raise SourceError(f"HTTP {response.status_code}")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            forget(draft)
            have = 0
        origin.write_text(f"{url}\n{response.headers.get('ETag') or response.headers.get('Last-Modified', '')}")
        total = have + int(response.headers.get("Content-Length", 0))
        with draft.open("ab") as stream, progress(f"{draft.stem} (MB)", total // MEGABYTE or None) as reach:
            for block in response.iter_bytes():
                stream.write(block)
                reach(stream.tell() // MEGABYTE)
    origin.unlink()


def _origin_of(draft: Path) -> Path:
    return draft.with_suffix(".origin")


def forget(draft: Path) -> None:
    draft.unlink(missing_ok=True)
    _origin_of(draft).unlink(missing_ok=True)
