"""Access to the site: it is open to holders of its token or, if it has no token, to this machine alone."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from flask import Blueprint, redirect, render_template, request, session, url_for
from werkzeug import Response
from werkzeug.exceptions import Forbidden, Unauthorized

from spa_rl.envs.webshop.remote import TOKEN_VARIABLE


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def access_routes(token: str | None) -> Blueprint:
    routes = Blueprint("access", __name__)

    def is_token(text: str) -> bool:
        return token is not None and hmac.compare_digest(text.encode(), token.encode())

    @routes.before_app_request
    def admit() -> Response | None:
        if request.method == "POST" and request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            raise Forbidden("Another site's page cannot act in this shop.")
        if token is None:
            # Another site can point its own name at loopback, and so reach this one through a browser.
            if not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
                raise Forbidden(f"With no {TOKEN_VARIABLE}, this shop answers only to localhost.")
            return None
        if request.endpoint in ("static", "access.sign_in") or session.get("signed_in"):
            return None
        if is_token(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return None
        if request.path.startswith("/api/"):
            raise Unauthorized(f"The token is missing or wrong. Set {TOKEN_VARIABLE} as it is on the server.")
        return redirect(url_for("access.sign_in"))

    @routes.route("/sign-in", methods=["GET", "POST"])
    def sign_in() -> Response | tuple[str, int]:
        if token is None or is_token(request.form.get("token", "")):
            session["signed_in"] = True
            return redirect(url_for("pages.home"), 303)
        wrong = request.method == "POST"
        return render_template("sign_in.html", wrong=wrong), 401 if wrong else 200

    return routes
