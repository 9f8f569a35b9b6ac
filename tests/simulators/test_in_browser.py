"""The other simulators as a user meets them. `-s` prints the KinDER policy's score."""

# ruff: noqa: F811 (the fixtures are imported)
import os
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser.conftest import page, signed_in  # noqa: F401
from tests.simulators.serving import installed
from tests.support.helpers import Site, external_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulators in the browser")]
LONG = 1_800_000  # ms


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    (cache := tmp_path_factory.mktemp("site") / "simulators").mkdir()
    for folder in (installed(name).folder for name in ("kinder", "libero")):
        (cache / folder.name).symlink_to(folder)
    with Site({**os.environ, "ROLLYARD_HOME": str(cache.parent), "ROLLYARD_SIMULATORS": str(cache)}) as site:
        yield site


def launch(page, address, form):
    page.goto(address)
    for summary in page.get_by_text("More settings").all():
        summary.click()
    for name, value in form.items():
        page.locator(f'[name="{name}"]').fill(value)
    page.get_by_role("button", name="Launch").click()


def newest(site):
    return site.ended(max(run["id"] for run in site.api("runs")["items"]), LONG / 1000)


def test_kinder_goes_through_the_whole_loop_to_70_percent(page, site):
    form = {"collect.benchmark": "kinder/Motion2D-p1", "collect.episodes": "300", "collect.noise": "0.4"}
    launch(page, "/launch/", form | {"train.steps": "4000", "evaluate.episodes": "100"})
    expect(page.get_by_text("Waiting for dataset")).to_be_visible()
    result = newest(site)["result"]
    print(result)
    assert result["successes"] >= 70


def test_libero_spatial_is_evaluated_against_an_openpi_server(page, site):
    with external_server(lambda request: {"actions": np.tile([0, 0, 0, 0, 0, 0, -1.0], (10, 1))}) as (url, requests):
        launch(page, "/launch/evaluate/", {"benchmark": "libero/spatial", "policy": url, "episodes": "1"})
        expect(page).to_have_url(re.compile(r"/runs/\d+/"))
        run = newest(site)
    assert (run["error"], run["result"]["failures"], len(requests)) == (None, 10, 10 * 220 // 5)
    assert len({request["prompt"] for request in requests}) == 10
    assert {request["observation/wrist_image"].shape for request in requests} == {(224, 224, 3)}
    page.reload()
    page.locator(".card > a").first.click()
    expect(page.locator("[data-position]")).to_contain_text("of 220")


def test_install_then_define_and_evaluate_a_gymnasium_environment(page):
    page.goto("/simulators/")
    expect(page.locator("tr", has_text="MolmoSpaces")).to_contain_text("No scene has been run yet")
    page.get_by_role("button", name="Install Gymnasium").click()
    expect(page.locator("header .badge.succeeded")).to_be_visible(timeout=LONG)
    expect(page.locator(".log")).to_contain_text("Successfully installed")
    page.goto("/simulators/")
    page.get_by_role("link", name="Define a Gymnasium benchmark").click()
    page.get_by_label("Name", exact=True).fill("car")
    page.get_by_label("Environment id").fill("MountainCar-v0")
    page.get_by_role("button", name="Save the benchmark").click()
    launch(page, "/launch/evaluate/", {"benchmark": "car", "policy": "zero", "episodes": "2"})
    expect(page.locator(".card", has_text="200 steps").locator(".badge.failure")).to_have_count(2, timeout=200_000)
