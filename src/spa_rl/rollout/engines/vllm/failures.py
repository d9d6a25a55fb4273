"""Telling a failure that may pass from one that will not."""

import httpx

from spa_rl.runtime.errors import UserError
from spa_rl.runtime.http_client import is_passing_failure


class TryAgain(Exception):
    pass


def require_success(response: httpx.Response, remedy: str) -> None:
    if is_passing_failure(response):
        raise TryAgain(f"status {response.status_code}: {response.text}")
    if not response.is_success:
        raise refusal(response, remedy)


def refusal(response: httpx.Response, remedy: str) -> UserError:
    return UserError(f"{response.url} answered {response.status_code}: {response.text.strip()} {remedy}")
