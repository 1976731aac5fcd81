"""Headless Chromium, for tests that look at a page as a user's browser does."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest

from tests.conftest import missing_tool


@dataclass
class Tab:
    page: Any  # Playwright's
    errors: list[str] = field(default_factory=list)  # from the console, and uncaught exceptions
    requests: list[str] = field(default_factory=list)  # every URL asked for, the page's own included


@contextmanager
def open_tab(url, width=1280, height=900, **device):
    """A tab that has loaded `url`. Skips the test where there is no Chromium on PATH or no Playwright."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        missing_tool("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        try:
            tab = Tab(browser.new_page(viewport={"width": width, "height": height}, **device))
            tab.page.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
            tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
            tab.page.on("request", lambda request: tab.requests.append(request.url))
            tab.page.goto(url)
            yield tab
        finally:
            browser.close()
