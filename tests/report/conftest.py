import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from airflow_kmeans import save_report

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A page of headless Chromium, with its console's errors in `errors`."""
    page = browser.new_page(viewport={"width": 1500, "height": 950})
    page.set_default_timeout(120_000)
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    yield page
    page.close()


@pytest.fixture
def write_report_file(workspace, tmp_path):
    """A function that writes a model's report and returns its path."""
    return lambda model="model": save_report(workspace.client, model, tmp_path / "report.html")


@pytest.fixture
def open_report(write_report_file, page):
    """A function that opens a model's report in the browser and returns the page."""

    def open_page(model):
        page.set_default_timeout(30_000)
        page.goto(write_report_file(model).as_uri())
        return page

    yield open_page
    assert not page.errors
