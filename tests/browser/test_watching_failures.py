"""From a run's page to a failure's events, and labelling it."""

import io

import numpy as np
import pytest
from playwright.sync_api import expect
from pyarrow import parquet

pytestmark = pytest.mark.xdist_group("browser")


@pytest.mark.ci
def test_events_are_marked_and_one_key_labels_a_failure(page, site):
    settings = {"benchmark": "metaworld/pick-place", "episodes": 2, "split": "validation"}
    run = site.launch("evaluate", policy="expert", max_steps=44, **settings)  # too few steps to arrive
    site.ended(run)
    first, second = (each["id"] for each in site.api(f"episodes?run={run}&outcome=failure")["items"])
    info = site.api(f"recordings/{first}/episode.json")

    def labels():
        return [(each["label"], each["labelled_by"]) for each in site.api(f"episodes?run={run}")["items"]]

    page.goto(f"/runs/{run}/")
    page.locator(f'.start-map a[href="/episodes/{first}/"]').click()
    page.wait_for_url(f"/episodes/{first}/")
    marks = page.locator(".strip .event:not(.cause)")
    assert len(info["events"]) >= 2
    expect(marks).to_have_count(len(info["events"]))
    step = info["events"][0][0]
    marks.first.click()
    expect(page.locator("[data-position]")).to_contain_text(f"Step {step} of 44")
    table = parquet.read_table(io.BytesIO(site.fetch(f"/api/v1/recordings/{first}/steps.parquet")))
    at = dict(zip(info["position_names"], np.reshape(table["positions"][step].as_py(), (-1, 3)), strict=True))
    shown = page.locator('[data-track="Distance, cm"] output').evaluate_all("all => all.map(each => +each.value)")
    gaps = [100 * np.linalg.norm(at[one] - at[other]) for one, other in (("hand", "object"), ("object", "goal"))]
    assert shown == pytest.approx(gaps, abs=0.06)
    page.locator(".events button").last.click()
    expect(page.locator("[data-position]")).to_contain_text(f"Step {info['events'][-1][0]} of 44")

    page.get_by_label("Notes").press("3")  # typed, and so no label
    page.get_by_label("Notes").fill("")
    page.get_by_label("Notes").blur()
    for key in "1224n":  # with no pause: set, replace, clear, set, and go on
        page.keyboard.press(key)
    page.wait_for_url(f"/episodes/{second}/")
    assert labels() == [("stuck", "admin"), (None, None)]

    colleague = {"form": {"label": "collision"}, "headers": {"Authorization": f"Bearer {site.token}"}}
    assert page.request.post(f"/episodes/{second}/label/", **colleague).ok
    page.keyboard.press("1")
    expect(page.get_by_text("tester has meanwhile labelled it 'collision'")).to_be_visible()
    expect(page.get_by_role("button", name="collision", pressed=True)).to_be_visible()

    page.get_by_text("Name the keys").click()
    page.get_by_label("Name of key 6").fill("too slow")
    page.get_by_role("button", name="Save the names").click()
    expect(page.locator('[data-label="too slow"]')).to_be_visible()
    page.get_by_role("button", name="too slow").click()
    expect(page.get_by_role("button", name="too slow", pressed=True)).to_be_visible()
    page.goto(f"/runs/{run}/")
    page.locator('[data-part="labels"] tr', has_text="too slow").get_by_role("link", name="1").click()
    expect(page.locator("#episode-grid .card")).to_have_count(1)
    expect(page.locator("#episode-grid .card")).to_contain_text("pick-place #1")
