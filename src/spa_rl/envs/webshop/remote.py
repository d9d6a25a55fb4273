"""The client of `spa-rl shop serve`. A server that cannot answer is a harness error, never the agent's."""

import os
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from spa_rl.envs.webshop.actions import require_short
from spa_rl.envs.webshop.pages import Page
from spa_rl.envs.webshop.reward import Score
from spa_rl.envs.webshop.storefront import About
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import validate
from spa_rl.runtime.http_client import client_for

TOKEN_VARIABLE = "SPA_RL_SHOP_TOKEN"
_TIMEOUT_SECONDS = 60
# Trying the episode again cannot mend these.
_MISTAKES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class _Answer(BaseModel):
    session: str
    page: Page
    reward: float
    score: Score | None
    changed: bool = False


class RemoteShop:
    remote = True

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._client = client_for(url, os.environ.get(TOKEN_VARIABLE), _TIMEOUT_SECONDS)
        try:
            self.about = About.model_validate(self.ask("shop"))
        except (OSError, ValidationError) as error:
            raise UserError(f"No shop answers at {url} ({error}). Start `spa-rl shop serve` there.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteShop, (self._url,)

    def visit(self, task: int) -> "RemoteVisit":
        return RemoteVisit(self, task)

    def tasks_worded(self, wording: str) -> list[int]:
        return self.ask("tasks", instruction=wording)["tasks"]

    def ask(self, route: str, **body: object) -> Any:
        try:
            response = self._client.request("POST" if body else "GET", f"{self._url}/api/{route}", json=body or None)
            answer = response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise ShopUnreachableError(f"The shop at {self._url} gave no answer: {error!r}") from error
        if response.is_success:
            return answer
        message = f"The shop at {self._url} says: {answer.get('error') if isinstance(answer, dict) else answer}"
        raise UserError(message) if response.status_code in _MISTAKES else ShopUnreachableError(message)


class ShopUnreachableError(ConnectionError, UserError):
    """An episode is tried again after it. Anywhere else it ends the command with its message."""


class RemoteVisit:
    def __init__(self, shop: RemoteShop, task: int) -> None:
        self._shop = shop
        # A server that was restarted on another shop must not carry on this one's run.
        self._take(shop.ask("reset", task=task, shop=shop.about.shop))

    def act(self, action: str) -> bool:
        if self.page.done:
            raise UserError("The episode has ended. Start a new one.")
        require_short(action)
        return self._take(self._shop.ask("step", session=self._session, action=action))

    def close(self) -> None:
        if not self.page.done:
            with suppress(OSError):  # The session will expire.
                self._shop.ask("close", session=self._session)

    def _take(self, body: object) -> bool:
        answer = validate(_Answer, body, "The shop's server answered in a form of another version of spa-rl")
        self._session = answer.session
        self.reward = answer.reward
        self.page: Page = answer.page
        self.score: Score | None = answer.score
        return answer.changed
