"""A real browser for the tests of the report."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import fuzzcore


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def open_report(browser):
    """Open a corpus's report, and check that it logs nothing, fetches nothing and fits."""
    problems, context = [], browser.new_context(offline=True)

    def opened(corpus="c"):
        fuzzcore.write_report(corpus, "r.html")
        page, address = context.new_page(), Path("r.html").resolve().as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: problems.append(what))
        allowed = address, "data:"

        def check_request(request):
            if not request.url.startswith(allowed):
                problems.append(request)

        page.on("request", check_request)
        page.goto(address)
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        return page

    yield opened
    context.close()
    assert problems == []
