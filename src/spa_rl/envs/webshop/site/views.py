"""The pages for people. Every button plays the action that an agent would."""

import random
import threading
import zlib

from flask import Blueprint, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest

from spa_rl.envs.webshop.actions import LONGEST_ACTION, search_for
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.site.visits import Visits
from spa_rl.envs.webshop.transcript import ExpertFile, Transcript

_MOST_TURNS = 500
_TILE_COLOURS = 8


def page_routes(shop: Shop, idle_seconds: float, expert_file: ExpertFile | None) -> Blueprint:
    routes = Blueprint("pages", __name__)
    visits: Visits[Transcript] = Visits(idle_seconds)
    saving = threading.Lock()

    @routes.app_template_filter()
    def tile_colour(asin: str) -> int:
        """Product pictures are on other people's servers, so a coloured tile stands for each."""
        return zlib.crc32(asin.encode()) % _TILE_COLOURS

    @routes.get("/")
    def home() -> str:
        return render_template("home.html", about=shop.about, saves=expert_file is not None)

    @routes.post("/visit")
    def begin() -> Response:
        typed = request.form.get("task", "").strip()
        try:
            task = int(typed) if typed else random.randrange(shop.about.n_tasks)
        except ValueError as error:
            raise BadRequest(f"A task is a number from 0 to {shop.about.n_tasks - 1}.") from error
        return _go_to(visits.add(Transcript(shop.visit(task))))

    @routes.get("/visit/<key>")
    def show(key: str) -> str:
        with visits.using(key) as transcript:
            session = transcript.session
            kind = session.page.kind
            return render_template(
                f"{kind if kind in ('start', 'results', 'done') else 'item'}.html",
                visit=session,
                turn=len(transcript.turns),
                longest_query=LONGEST_ACTION - len("search[]"),
                saves=expert_file is not None,
            )

    @routes.post("/visit/<key>")
    def act(key: str) -> Response:
        form = request.form
        with visits.using(key) as transcript:
            if len(transcript.turns) >= _MOST_TURNS:
                raise BadRequest(f"This visit has taken {_MOST_TURNS} actions, which is the limit. Start a new one.")
            # A second click on one page, or a click in an old tab, just shows the visit as it stands.
            if form.get("turn") == str(len(transcript.turns)) and not transcript.session.page.done:
                transcript.play(search_for(form["query"]) if "query" in form else f"click[{form.get('label', '')}]")
                if expert_file and transcript.session.page.done:
                    with saving:
                        expert_file.add(transcript)
        return _go_to(key)

    return routes


def _go_to(key: str) -> Response:
    return redirect(url_for("pages.show", key=key), 303)
