"""Launching, watching and downloading."""

import json
import re
import zipfile

import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from playwright.sync_api import expect

from rollyard.recording import Recording
from tests.support.helpers import serving

pytestmark = pytest.mark.xdist_group("browser")


def times(page):
    expect(page.locator("[data-viewer] video").first).to_have_js_property("readyState", 4)
    return page.locator("[data-viewer] video").evaluate_all("videos => videos.map(video => video.currentTime)")


def picture(page):
    video = page.locator("[data-viewer] video").first
    expect(video).to_have_js_property("seeking", False)
    script = """video => {
        const context = new OffscreenCanvas(224, 224).getContext("2d");
        context.drawImage(video, 0, 0, 224, 224);
        return [...context.getImageData(0, 0, 224, 224).data];
    }"""
    return np.reshape(video.evaluate(script), (224, 224, 4))[..., :3]


def test_launch_from_the_form_then_play_seek_and_download(page, tmp_path):
    page.goto("/launch/evaluate/")
    page.get_by_label("Benchmark").fill("metaworld/pick-place")
    page.get_by_label("Policy", exact=True).fill("expert")
    page.get_by_label("Episodes per task").fill("0")
    page.get_by_role("button", name="Launch").click()
    expect(page.get_by_label("Episodes per task")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Episodes per task").fill("2")
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("h1 .badge")).to_have_text("✓succeeded", timeout=120_000)  # with no reload
    expect(page.get_by_role("log")).to_contain_text("pick-place #1: success")
    expect(page.locator("#episode-grid .card")).to_have_count(2)
    with page.expect_download() as whole_run:
        page.get_by_role("link", name="Download", exact=True).click()
    assert len(json.loads(zipfile.ZipFile(whole_run.value.path()).read("manifest.json"))["episodes"]) == 2

    page.locator("#episode-grid .card > a").first.click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    recording = Recording(next((tmp_path / "episodes").iterdir()))
    frames, last = dict(recording.frames("corner")), recording.info.steps

    assert max(times(page)) < 0.0125
    page.get_by_role("button", name="Play", exact=True).click()
    expect(page.locator("[data-position]")).to_contain_text(f"Step {last} of {last}")
    assert page.locator("video").first.evaluate("video => video.played.length") > 0
    for step in (24, last, 31, 8):
        page.get_by_role("slider", name="Step").fill(str(step))
        assert times(page) == pytest.approx([(step + 0.5) * 0.0125] * 2, abs=0.0063)  # within that step
        shown = picture(page)
        closest = min(frames, key=lambda each, shown=shown: np.abs(frames[each] - shown).mean())
        assert closest == max(each for each in frames if each <= step)
        assert np.abs(frames[closest] - shown).mean() < 4

    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator("video").first).to_have_js_property("videoWidth", 224)


def test_cancel_the_queue_retry_and_clone(page):
    page.goto("/launch/evaluate/?benchmark=toy/slow&policy=zero&episodes=500")
    page.get_by_role("button", name="Launch").click()
    expect(page.get_by_text(re.compile("about .* left"))).to_be_visible(timeout=90_000)
    run = page.url
    page.goto("/workers/")
    expect(page.get_by_text("2 of 2")).to_be_visible()
    expect(page.locator("table.runs")).to_contain_text("Evaluate zero on toy/slow")
    page.goto(run)
    for button, status in (("Cancel", "cancelled"), ("Retry", "queued|running"), ("Cancel", "cancelled")):
        page.get_by_role("button", name=button).first.click()
        expect(page.locator("h1 .badge")).to_contain_text(re.compile(status))
    page.get_by_role("link", name="Clone").click()
    expect(page.get_by_label("Episodes per task")).to_have_value("500")


def test_openpis_own_client_gets_actions_from_serve_policy(site, loop):
    frame = np.zeros((224, 224, 3), np.uint8)
    request = {
        "observation/image": frame,
        "observation/wrist_image": frame,
        "observation/state": np.zeros(4),
        "prompt": "go",
    }
    for policy, moves in (("reacher <b>", True), ("zero", False)):
        with serving("serve_policy", policy, "--protocol", "openpi", env=site.env) as port:
            client = WebsocketClientPolicy("127.0.0.1", port)
            reply = client.infer(request)
        assert (reply["actions"].shape, reply["actions"].any(), reply["server_timing"]["infer_ms"] > 0) == (
            (16, 4),
            moves,
            True,
        )
        assert client.get_server_metadata()["rollyard"]["execute"] == 8


def test_the_viewers_keys_plots_links_and_notes(page, site, loop):
    episodes = site.api(f"episodes?run={loop.policy}")["items"]
    page.goto(f"/episodes/{episodes[0]['id']}/?step=5")
    position = page.locator("[data-position]")
    expect(position).to_contain_text("Step 5 of")
    for track in ("New chunks", "Actions", "State", "Reward", "Latent"):
        expect(page.locator(f'[data-track="{track}"]')).to_be_visible()
    for key, step in (("ArrowRight", 8), ("ArrowRight", 16), (".", 17), ("ArrowLeft", 16), (",", 15), ("Home", 0)):
        page.keyboard.press(key)
        expect(position).to_contain_text(f"Step {step} of")
    page.keyboard.press("+")
    expect(page.locator("video").last).to_have_js_property("playbackRate", 1)

    strip, steps = page.locator('[data-track="State"] .strip'), episodes[0]["steps"]
    strip.click(position={"x": strip.bounding_box()["width"] * 20 / steps, "y": 10})
    expect(position).to_contain_text("Step 20 of")
    assert times(page) == pytest.approx([20.5 * 0.0125] * 2, abs=1e-3)
    page.get_by_role("button", name="Copy link").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").endswith(f"/episodes/{episodes[0]['id']}/?step=20")

    page.get_by_label("Tags").fill("slips")
    page.get_by_label("Notes").press_sequentially("no <i>jump</i>")  # holds shortcut keys
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_label("Notes")).to_have_value("no <i>jump</i>")
    page.goto("/episodes/?tag=slips")
    expect(page.locator(".card")).to_have_count(1)

    failures = [episode["index"] for episode in site.api(f"episodes?run={loop.zero}&outcome=failure")["items"]]
    page.goto(f"/runs/{loop.zero}/?outcome=failure")
    page.locator("#episode-grid .card > a").first.click()
    for key, index in (("n", failures[1]), ("p", failures[0])):
        page.wait_for_load_state()
        page.keyboard.press(key)
        expect(page.locator("h1")).to_contain_text(f"reach #{index}")


@pytest.mark.slow
def test_replays_for_one_episode_and_for_a_selection(page, site):
    run = site.launch(
        "evaluate", policy="expert", benchmark="metaworld/reach", episodes=3, max_steps=3, split="validation"
    )
    site.ended(run)
    page.goto(f"/runs/{run}/")
    page.locator("#episode-grid .card > a").first.click()
    page.get_by_role("button", name="Render replay").click()
    page.get_by_role("link", name="Watch the replay").click(timeout=120_000)
    expect(page.locator("video").first).to_have_js_property("videoWidth", 480)
    page.keyboard.press("ArrowRight")
    expect(page.locator("[data-position]")).to_contain_text("Step 1 of 3")
    page.get_by_role("link", name="Show policy view").click()
    expect(page.locator("video").first).to_have_js_property("videoWidth", 224)

    page.goto(f"/runs/{run}/")
    page.get_by_label("Select all on this page").check()
    page.get_by_role("button", name="Render replays").click()
    expect(page.locator(".card")).to_have_count(2, timeout=120_000)


@pytest.mark.slow
def test_training_curves_validation_and_overlay(page, site, loop):
    page.goto(f"/runs/{loop.training}/")
    expect(page.get_by_role("heading", name="Validation success on metaworld/reach")).to_be_visible()
    expect(page.get_by_text("★ best")).to_have_count(1)
    charts = page.locator(".js-plotly-plot")
    assert charts.first.evaluate("chart => chart.data[0].x") == [30, 60]

    second = site.launch("train", dataset="reaches", steps=60, name="second", seed=1)
    page.goto(f"/runs/{second}/")
    expect(page.get_by_text("Curves appear once")).to_be_visible()
    expect(page.get_by_role("heading", name="Training loss")).to_be_visible(timeout=200_000)  # with no reload
    site.ended(second)
    page.get_by_role("link", name="Overlay other runs").click()
    page.get_by_label("reacher <b>").check()
    loss = page.locator(".panel", has_text="Training loss").locator(".js-plotly-plot")
    expect(loss.locator(".legendtext")).to_have_text(["reacher <b>", "second"])
    raw = [point["value"] for point in site.api(f"runs/{second}/metrics?name=loss")["items"]]
    assert loss.evaluate("chart => chart.data.at(-1).y")[1] == pytest.approx((0.6 * raw[0] + raw[1]) / 1.6)
    page.get_by_label("Smoothing").fill("0")
    assert loss.evaluate("chart => chart.data.at(-1).y") == raw
    expect(page).to_have_url(re.compile("smoothing=0"))
