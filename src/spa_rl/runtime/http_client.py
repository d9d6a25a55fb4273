"""The client for a server that the user names."""

import httpx


def client_for(url: str, token: str | None, timeout_seconds: float) -> httpx.Client:
    headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
    # A proxy would look for a loopback address on its own machine.
    return httpx.Client(headers=headers, timeout=timeout_seconds, trust_env=not is_loopback(url))


def is_loopback(url: str) -> bool:
    return httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")


def is_passing_failure(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS
