"""The client for a server that the user names."""

import os

import httpx

# Anyone on the network can read plain HTTP. A paid key that happens to be set must not be sent that way.
_PLAIN_HTTP_KEY_VARIABLE = "SPA_RL_HTTP_API_KEY"


def client_for(url: str, token: str | None, timeout_seconds: float) -> httpx.Client:
    headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
    # A proxy would look for a loopback address on its own machine.
    return httpx.Client(headers=headers, timeout=timeout_seconds, trust_env=not is_loopback(url))


def key_variable_for(url: str, usual: str) -> str:
    return usual if url.startswith("https://") or is_loopback(url) else _PLAIN_HTTP_KEY_VARIABLE


def key_for(url: str, usual_variable: str) -> str:
    return os.environ.get(key_variable_for(url, usual_variable), "").strip()


def is_loopback(url: str) -> bool:
    return httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")


def is_passing_failure(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS
