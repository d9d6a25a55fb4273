"""The JSON API. `docs/serving.md` describes it."""

from dataclasses import asdict, fields
from typing import Any, TypeVar

from flask import Blueprint, request
from pydantic import BaseModel, ConfigDict, ValidationError
from werkzeug.exceptions import BadRequest

from spa_rl.envs.webshop.goals import without_price
from spa_rl.envs.webshop.pages import Mode, Page, Style
from spa_rl.envs.webshop.session import Session
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.site.visits import Visits
from spa_rl.runtime.errors import describe_invalid


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Reset(_Body):
    task: int
    observation: Mode = "text"
    list_actions: bool = False
    shop: str | None = None


class _Close(_Body):
    session: str


class _Step(_Close):
    action: str


class _Wording(_Body):
    instruction: str


Body = TypeVar("Body", bound=_Body)


def api_routes(shop: Shop, idle_seconds: float) -> Blueprint:
    routes = Blueprint("api", __name__, url_prefix="/api")
    visits: Visits[tuple[Session, Style]] = Visits(idle_seconds)

    @routes.get("/shop")
    def about() -> dict[str, Any]:
        return shop.about.model_dump() | {"open_sessions": len(visits)}

    @routes.post("/tasks")
    def tasks() -> dict[str, Any]:
        return {"tasks": shop.tasks_worded(without_price(_read(_Wording).instruction))}

    @routes.post("/reset")
    def reset() -> dict[str, Any]:
        body = _read(_Reset)
        if body.shop not in (None, shop.about.shop):
            raise BadRequest(f"This is the shop {shop.about.shop}, not {body.shop}. Serve the one that was meant.")
        visit = shop.visit(body.task), Style(body.observation, body.list_actions)
        return _answer(visits.add(visit), *visit)

    @routes.post("/step")
    def step() -> dict[str, Any]:
        body = _read(_Step)
        with visits.using(body.session) as (session, style):
            before = session.page
            changed = session.act(style.for_the_shop(body.action, before))
            if session.page.done:
                visits.remove(body.session)
            return _answer(body.session, session, style, before) | {"changed": changed}

    @routes.post("/close")
    def close() -> dict[str, Any]:
        key = _read(_Close).session
        with visits.using(key):
            visits.remove(key)
        return {"session": key}

    return routes


def _read(model: type[Body]) -> Body:
    # A web page of another site cannot send this type without asking first.
    if not request.is_json:
        raise BadRequest("Send JSON, with the header Content-Type: application/json.")
    try:
        return model.model_validate_json(request.get_data())
    except ValidationError as error:
        raise BadRequest(f"{describe_invalid(error)}.") from error


def _answer(key: str, session: Session, style: Style, before: Page | None = None) -> dict[str, Any]:
    page = session.page
    return {
        "session": key,
        "observation": style.show(page, before),
        "clickables": style.clickables(page),
        "has_search_bar": page.has_search_bar,
        "reward": session.reward,
        "done": page.done,
        "score": session.score and asdict(session.score),
        "page": {field.name: getattr(page, field.name) for field in fields(page)},
    }
