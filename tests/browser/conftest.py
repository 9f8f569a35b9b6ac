"""Chromium against `rollyard up`: a real Redis, a real Celery worker, and real Meta-World runs."""

import os
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import Locator, expect, sync_playwright

from tests.support.helpers import Site

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with Site({**os.environ, "ROLLYARD_HOME": str(tmp_path_factory.mktemp("site"))}) as site:
        assert "a private" in site.output, "these tests need redis-server or valkey-server"
        yield site


def then_wait_for_the_page(click):
    """Playwright's click returns when the next page starts to arrive: its body may be empty and its scripts unrun."""

    def patient_click(locator, **options):
        click(locator, **options)
        locator.page.wait_for_load_state()

    return patient_click


@pytest.fixture(scope="package")
def signed_in(site):
    with sync_playwright() as playwright, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Locator, "click", then_wait_for_the_page(Locator.click))
        program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])  # emulating one is slow
        context = browser.new_context(base_url=site.url, viewport={"width": 1280, "height": 800})
        (page := context.new_page()).goto(site.link)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("/")
        yield browser, context.storage_state()
        browser.close()


def open_page(site, signed_in):
    """Fails if the page logs an error or asks any other host for anything."""
    browser, cookies = signed_in
    context = browser.new_context(base_url=site.url, storage_state=cookies, viewport={"width": 1280, "height": 800})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, problems = context.new_page(), []
    if latency := int(os.environ.get("BROWSER_LATENCY_MS", "0")):
        network = context.new_cdp_session(page)
        network.send("Network.enable")
        network.send("Network.setCacheDisabled", {"cacheDisabled": True})
        unlimited = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
        network.send("Network.emulateNetworkConditions", {"latency": latency, **unlimited})
    # The browser itself logs the 422 with which a form refuses bad input.
    page.on("console", lambda line: line.type == "error" and "422" not in line.text and problems.append(line.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on(
        "request", lambda request: request.url.startswith((site.url, "data:", "file:")) or problems.append(request.url)
    )
    yield page
    context.close()
    assert problems == []


page = pytest.fixture(open_page, name="page")
setup_page = pytest.fixture(open_page, name="setup_page", scope="package")


@pytest.fixture(scope="package")
def loop(site, setup_page):
    """A pipeline, launched from its one form, and then the baselines from the leaderboard's button."""
    page = setup_page
    page.goto("/")
    page.get_by_role("link", name="Launch", exact=True).click()
    form = {
        "collect.benchmark": "metaworld/reach",
        "collect.episodes": "6",
        "collect.name": "reaches",
        "train.steps": "60",
        "train.save_every": "30",
        "train.name": "reacher <b>",
        "train.validate_on": "metaworld/reach",
        "train.validation_episodes": "1",
        "evaluate.episodes": "8",
        "evaluate.max_steps": "64",
    }
    for summary in page.get_by_text("More settings").all():
        summary.click()
    for name, value in form.items():
        page.locator(f'[name="{name}"]').fill(value)
    page.get_by_role("button", name="Launch").click()
    expect(page.get_by_text("Waiting for dataset reaches")).to_be_visible()
    expect(page.locator(".badge.succeeded")).to_have_count(5, timeout=400_000)
    page.get_by_role("link", name="metaworld/reach", exact=True).click()
    board = page.url
    page.get_by_role("button", name="Fill the missing cells").click()
    expect(page.locator(".badge.succeeded")).to_have_count(2, timeout=200_000)
    runs = {run["title"].removesuffix(" on metaworld/reach"): run["id"] for run in site.api("runs")["items"]}
    return SimpleNamespace(
        board=board,
        training=runs["Train reacher <b>"],
        policy=runs["Evaluate reacher <b>"],
        expert=runs["Evaluate expert"],
        zero=runs["Evaluate zero"],
    )
