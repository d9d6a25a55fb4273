"""Headless Chromium. SPA_RL_TEST_SCREENSHOTS names a folder for pictures of what it shows."""

import os
import shutil
from pathlib import Path

import pytest

LOCAL = ("http://127.0.0.1:", "file:", "data:")
MARKUP = "\"'><img src=x onerror=alert(1)></button><script>alert(2)</script>{{7*7}}"
NARROW = {"width": 390, "height": 600}


@pytest.fixture(scope="module")
def browser(unavailable):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or unavailable("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Every request must stay on loopback, and nothing may reach the console."""
    faults = []
    with browser.new_context() as context:
        context.on("console", lambda message: faults.append(message.text))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: faults.append(dialog.message))
        context.on("request", lambda request: request.url.startswith(LOCAL) or faults.append(request.url))
        yield context.new_page()
    assert not faults, faults


def look(page, name):
    for width in (320, 390, 1200):
        page.set_viewport_size({"width": width, "height": 760})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SPA_RL_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{width}.png")


def has_focus(locator):
    return locator.evaluate("element => element === document.activeElement")
