"""The Flask application, and the WSGI server that runs it."""

import logging
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import waitress
from flask import Flask, Response, render_template, request
from werkzeug.exceptions import BadRequest, HTTPException, RequestEntityTooLarge

from spa_rl.envs.webshop.actions import ActionTooLongError
from spa_rl.envs.webshop.remote import TOKEN_VARIABLE
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.site.access import access_routes, is_loopback
from spa_rl.envs.webshop.site.api import api_routes
from spa_rl.envs.webshop.site.views import page_routes
from spa_rl.envs.webshop.transcript import ExpertFile
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError

_LARGEST_REQUEST = 64 * 1024
_SHORTEST_TOKEN = 16
_THREADS = 4
_CONNECTIONS = 900
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # A tab that comes back to a visit then shows it as it stands.
    "Cache-Control": "no-store",
}


def create_app(shop: Shop, token: str | None, idle_seconds: float, expert_file: ExpertFile | None) -> Flask:
    app = Flask(__name__)
    app.config.update(
        SECRET_KEY=secrets.token_bytes(32), SESSION_COOKIE_SAMESITE="Strict", MAX_CONTENT_LENGTH=_LARGEST_REQUEST
    )
    app.register_blueprint(access_routes(token))
    app.register_blueprint(api_routes(shop, idle_seconds))
    app.register_blueprint(page_routes(shop, idle_seconds, expert_file))

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def explain(error: HTTPException) -> tuple[Any, int]:
        message = error.description
        if message == RequestEntityTooLarge.description:
            message = f"A request may have at most {_LARGEST_REQUEST} bytes."
        as_json = request.path.startswith("/api/")
        return {"error": message} if as_json else render_template("error.html", message=message), error.code or 500

    @app.errorhandler(UserError)
    def explain_mistake(error: UserError) -> tuple[Any, int]:
        return explain((RequestEntityTooLarge if isinstance(error, ActionTooLongError) else BadRequest)(str(error)))

    return app


def serve(shop: Shop, host: str, port: int, idle_seconds: float, save: Path | None) -> None:
    """Serve the shop until the process is interrupted."""
    token = os.environ.get(TOKEN_VARIABLE) or None
    if (token or not is_loopback(host)) and not (token and len(token) >= _SHORTEST_TOKEN and token.isascii()):
        raise UserError(
            f"Set {TOKEN_VARIABLE} to a secret of {_SHORTEST_TOKEN} ASCII characters or more, here and on each "
            "client. Only a shop on a loopback address may go without one."
        )
    app = create_app(shop, token, idle_seconds, ExpertFile(save) if save else None)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    # Hundreds of agents on a few threads make a queue, and that is no fault.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = waitress.create_server(
        app,
        sockets=[listener],
        threads=_THREADS,
        connection_limit=_CONNECTIONS,
        asyncore_use_poll=True,
        # waitress takes in a whole body before Flask can refuse it.
        max_request_body_size=16 * _LARGEST_REQUEST,
    )
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    say(f"Serving {shop.about.n_products} products and {shop.about.n_tasks} tasks at {address}")
    server.run()
