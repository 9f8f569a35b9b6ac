"""LeRobot's ACT from collection to leaderboard, as a user does it. `-s` prints its score."""

# ruff: noqa: F811 (the fixtures are imported)
import os

import pytest
from playwright.sync_api import expect

from tests.browser.conftest import page, signed_in  # noqa: F401
from tests.jobs.recipes.setting_up import write_recipes
from tests.support.helpers import Site
from tests.support.peers.environments import OFFLINE, python_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lerobot")]
LONG = 1_800_000  # ms
BENCHMARK = "metaworld/door-open"


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    home = tmp_path_factory.mktemp("site")
    settings = OFFLINE | {"HF_HOME": str(home / "hugging-face")}
    write_recipes(home / "recipes.toml", lerobot={"python": python_of("lerobot-0.7"), "environment": settings})
    with Site({**os.environ, "ROLLYARD_HOME": str(home)}) as site:
        yield site


def launch(page, form):
    page.get_by_text("More settings").click()
    for name, value in form.items():
        page.locator(f'[name="{name}"]').fill(value)
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("h1 .badge.succeeded, h1 .badge.failed")).to_be_visible(timeout=LONG)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_small_act_beats_zero_on_the_leaderboard(page, site):
    page.goto("/launch/collect/")
    launch(page, {"benchmark": BENCHMARK, "episodes": "30", "name": "doors"})
    page.get_by_role("link", name="Recipes").click()
    page.get_by_role("link", name="Train with LeRobot").click()
    page.get_by_label("Use a small ACT").check()
    launch(page, {"dataset": "doors", "steps": "500", "cameras": "corner", "num_workers": "1", "name": "door-act"})
    expect(page.get_by_text("Training loss").first).to_be_visible()
    page.get_by_role("link", name="Evaluate it").click()
    launch(page, {"episodes": "20"})
    page.get_by_role("link", name="Leaderboard", exact=True).click()
    page.get_by_role("button", name="Fill the missing cells").click()
    expect(page.locator(".badge.succeeded")).to_have_count(2, timeout=LONG)

    runs = {run["title"].split()[1]: run for run in site.api("runs")["items"] if run["kind"] == "evaluate"}
    print({name: run["result"]["successes"] for name, run in runs.items()})
    test = site.api(f"compare?a={runs['door-act']['id']}&b={runs['zero']['id']}")
    assert test["only_a"] > test["only_b"] and test["p_value"] < 0.05
    page.get_by_role("link", name=BENCHMARK, exact=True).first.click()
    names = page.locator("table").first.locator("tbody td.name").all_inner_texts()
    assert [name.split()[0] for name in names][-1] == "zero" and any("door-act" in name for name in names)
    page.goto(site.api(f"episodes?run={runs['door-act']['id']}")["items"][0]["video_url"].split("videos/")[0])
    page.wait_for_function("document.querySelector('video').videoWidth === 224")
