"""The pages for people. Every button plays the action that an agent would."""

import random
import threading
import zlib
from dataclasses import dataclass

from flask import Blueprint, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest

from spa_rl.envs.webshop.actions import LONGEST_ACTION, search_for
from spa_rl.envs.webshop.session import State
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.site.receipt import explanations, option_lines
from spa_rl.envs.webshop.site.visits import Visits
from spa_rl.envs.webshop.transcript import ExpertFile, Transcript
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError

_MOST_TURNS = 500
_TILE_COLOURS = 8


@dataclass
class _Play:
    transcript: Transcript
    saved: bool = False
    save_error: str = ""


def page_routes(shop: Shop, idle_seconds: float, expert_file: ExpertFile | None) -> Blueprint:
    routes = Blueprint("pages", __name__)
    visits: Visits[_Play] = Visits(idle_seconds)
    saving = threading.Lock()

    def save(play: _Play) -> None:
        if expert_file is None or play.saved:
            return
        try:
            with saving:
                expert_file.add(play.transcript)
        except UserError as error:
            warn(f"A visit was not saved. {error}")
            play.save_error = str(error)
        else:
            play.saved = True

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
        return _go_to(visits.add(_Play(Transcript(shop.visit(task)))))

    @routes.get("/visit/<key>")
    def show(key: str) -> str:
        with visits.using(key) as play:
            session = play.transcript.session
            turns = play.transcript.turns
            kind = session.page.kind
            return render_template(
                f"{kind if kind in ('start', 'results', 'done') else 'item'}.html",
                visit=session,
                turn=len(turns),
                depth=_depth(session.state),
                dropped="dropped" in request.args,
                refused=bool(turns and turns[-1].grounding and not turns[-1].grounding.valid),
                longest_query=LONGEST_ACTION - len("search[]"),
                options=option_lines(session) if session.page.done else [],
                explanations=explanations(session) if session.page.done else [],
                play=play,
            )

    @routes.post("/visit/<key>")
    def act(key: str) -> Response:
        form = request.form
        with visits.using(key) as play:
            transcript = play.transcript
            # The label may mean something else, or nothing, on the page that the visit has reached since.
            if form.get("turn") != str(len(transcript.turns)):
                return redirect(url_for("pages.show", key=key, dropped=1), 303)
            if not transcript.session.page.done:
                if len(transcript.turns) >= _MOST_TURNS:
                    raise BadRequest(f"This visit has reached the limit of {_MOST_TURNS} actions. Start a new one.")
                transcript.play(search_for(form["query"]) if "query" in form else f"click[{form.get('label', '')}]")
            if transcript.session.page.done:
                save(play)
        return _go_to(key)

    return routes


def _depth(state: State) -> int:
    """How many steps back the search is. `shop.js` keeps as many entries in the browser's history."""
    if state.kind in ("start", "done"):
        return 0
    return state.page_number + {"results": 0, "item": 1}.get(state.kind, 2)


def _go_to(key: str) -> Response:
    return redirect(url_for("pages.show", key=key), 303)
