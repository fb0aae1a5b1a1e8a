"""What the checks of pages share: Chromium, and a look at whether a page's charts and tables are whole."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, HttpCredentials, Page, sync_playwright

SCREENS = [(390, 844), (1440, 900)]
IMPOSSIBLE = re.compile(r"NaN|\binf\b|\bNone\b|undefined|(^|\s)-\$?\d")

FAULTS = Path(__file__).with_name("node").joinpath("page-faults.js").read_text()


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def opened(browser: Browser, url: str, password: str = "") -> tuple[Page, list[str]]:
    """With a list that gathers its script errors, its console's errors and any request to another address."""
    credentials: HttpCredentials | None = {"username": "admin", "password": password} if password else None
    page = browser.new_context(http_credentials=credentials).new_page()
    page.set_default_timeout(60_000)
    complaints: list[str] = []
    # The browser itself logs each refused key and each server that is down.
    page.on("console", lambda line: None if "Failed to load resource" in line.text else complaints.append(line.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("request", lambda request: None if request.url.startswith(url) else complaints.append(request.url))
    page.goto(url)
    return page, complaints


def faults(page: Page) -> list[str]:
    """On a phone and on a desktop, which the page is left at."""
    found = [f"impossible: {line}" for line in page.inner_text("main").splitlines() if IMPOSSIBLE.search(line)]
    for width, height in SCREENS:
        page.set_viewport_size({"width": width, "height": height})
        found += [f"at {width}: {fault}" for fault in page.evaluate(FAULTS)]
    return found


def assert_whole(page: Page) -> None:
    assert not (found := faults(page)), found
