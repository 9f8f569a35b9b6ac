"""Ranking, comparing, explaining and tidying."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.helpers import rollyard

pytestmark = pytest.mark.xdist_group("browser")


def test_from_the_leaderboard_to_a_verdict_to_flipped_episodes_side_by_side(page, site, loop):
    page.goto(loop.board)
    expert = page.locator(".ranking tr", has_text="expert")
    expect(expert).to_contain_text(re.compile(r"1(–\d)?\s+expert\s+ceiling\s+privileged\s+88%\s+53–98%\s+8"))
    expect(page.locator(".ranking tr", has_text="zero")).to_contain_text("floor")
    expect(page.locator(".ranking tr", has_text="reacher <b>")).to_contain_text(" ms")
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    page.get_by_label("Select expert").check()
    page.get_by_label("Select zero").check()
    page.reload()  # the selection lives in the address
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("h1")).to_have_text("expert is better than zero, by 87.5 points on 8 shared episodes.")
    page.get_by_role("link", name="Watch the 7 episodes that flipped").click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_contain_text("reach #1")
    videos = page.locator(".sides video")
    expect(videos).to_have_count(4)
    shown = [re.search(r"episodes/(\d+)", video.get_attribute("src"))[1] for video in videos.all()]
    assert (len(set(shown)), len({site.api(f"episodes/{each}")["start_hash"] for each in shown})) == (2, 1)
    page.get_by_role("button", name="Play", exact=True).click()
    expect(page.locator("[data-position]")).to_contain_text("Step 64 of 64")
    assert min(videos.evaluate_all("videos => videos.map(video => video.currentTime / video.duration)")) > 0.95

    page.goto(loop.board)
    page.locator(".heat td a").last.click()
    expect(page.locator(".card")).to_have_count(8)


def test_a_sweep_becomes_a_report(page):
    page.goto("/launch/sweep/")
    for choice in ("expert", "zero", "toy/pair", "toy/goal-at-20"):
        page.get_by_label(choice, exact=True).check()
    page.get_by_label("Episodes per task").fill("3")
    page.get_by_role("button", name="Launch").click()
    expect(page.locator(".badge.succeeded")).to_have_count(4, timeout=120_000)
    page.get_by_role("link", name="Save as report").click()
    page.get_by_label("Name").fill("Baselines")
    page.get_by_role("button", name="Save the report").click()
    expect(page.locator(".report tr", has_text="zero").locator("td")).to_have_text(
        ["zero", "1", "0.0 6 episodes", "100.0 3 episodes", "50.0 9 episodes"]
    )
    for link, line in (
        ("CSV", "zero,Average,success,0.5"),
        ("Markdown", "| zero | 1 | 0.0 |"),
        ("LaTeX", "zero & 1 & 0.0"),
    ):
        with page.expect_download() as download:
            page.get_by_role("link", name=link).click()
        assert line in Path(download.value.path()).read_text()


def test_the_latent_map_of_several_runs(page, loop):
    page.goto(f"/runs/?selected={loop.policy},{loop.expert}")
    page.get_by_role("button", name="Latents").click()
    expect(page.locator("[data-drawn]")).to_be_visible(timeout=200_000)
    canvas, pictures = page.locator(".map canvas"), set()
    for mode, entry in (("task", "reach"), ("time", "middle"), ("run", "expert"), ("outcome", "success")):
        page.get_by_label("Colour by").select_option(mode)
        expect(page.locator(".map-legend")).to_contain_text(entry)
        pictures.add(canvas.evaluate("canvas => canvas.toDataURL()"))
    assert len(pictures) == 4
    page.wait_for_function(
        "() => document.querySelector('[data-novelty]').data?.some(trace => trace.y.some(value => value > 0))"
    )

    data = page.request.get(page.locator("[data-latents]").get_attribute("data-latents")).json()
    points = [
        (x, y, each["id"], step)
        for each in data["episodes"]
        for x, y, step in zip(each["x"], each["y"], each["steps"], strict=True)
    ]
    (_, y, episode, step), ys, box = max(points), [point[1] for point in points], canvas.bounding_box()
    height = 20 + (max(ys) - y) / (max(ys) - min(ys)) * (box["height"] - 40)
    canvas.click(position={"x": box["width"] - 16, "y": height})  # just beyond the rightmost point
    for title in ("Nearest in these runs", "Nearest in the training data"):
        expect(page.locator(".panel", has_text=title).locator("video")).to_have_count(4)
    page.get_by_role("link", name="Open the video here").click()
    expect(page).to_have_url(re.compile(f"/episodes/{episode}/"))
    expect(page.locator("[data-position]")).to_contain_text(f"Step {step} of")

    page.goto(f"/runs/{loop.policy}/")
    page.locator("#episode-grid .card > a").first.click()
    page.get_by_role("slider", name="Step").fill("9")
    page.get_by_role("button", name="Similar moments").click()
    expect(page.locator("#neighbours")).to_contain_text("reach #0, step 8", timeout=200_000)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("flip", "flipped upside down"),
        pytest.param("bgr", "BGR", marks=pytest.mark.slow),
        pytest.param("scaled", "scaled by 100", marks=pytest.mark.slow),
    ],
)
def test_the_preflight_stops_a_planted_fault_and_names_it(page, loop, fault, cause):
    page.goto("/benchmarks/")
    page.get_by_role("link", name="Define a benchmark").click()
    page.get_by_role("link", name="Define a Faulty benchmark").click()
    page.get_by_label("Name", exact=True).fill(f"reach, {fault}")
    page.get_by_label("reach").check()
    page.get_by_label("Fault").select_option(fault)
    page.get_by_role("button", name="Save the benchmark").click()
    page.get_by_role("link", name="Evaluate a policy").click()
    page.get_by_label("Policy", exact=True).fill("reacher <b>")
    page.get_by_label("Episodes per task").fill("1")
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("#run-state").get_by_role("alert")).to_contain_text(cause, timeout=120_000)
    expect(page.locator("#preflight img")).to_have_count(4)
    expect(page.locator(".card")).to_have_count(0)


def test_a_clean_run_raises_nothing_and_an_unseen_prompt_is_only_shown(page, site, loop):
    page.goto(f"/runs/{loop.policy}/")
    expect(page.locator("#preflight .badge")).to_have_text(["✓ok"] * 8)
    run = site.launch("evaluate", policy="reacher <b>", benchmark="metaworld/push", episodes=1, max_steps=8)
    assert site.ended(run)["status"] == "succeeded"
    page.goto(f"/runs/{run}/")
    expect(page.locator(".notice.warn", has_text="Prompts")).to_contain_text("never trained on “push the puck")


def test_filtered_episodes_become_a_dataset_that_can_be_tagged_archived_and_deleted(page, loop):
    page.goto("/episodes/")
    page.get_by_role("searchbox").fill("reach")
    for label, value in (("Policy", "expert"), ("Split", "test")):
        page.get_by_label(label).select_option(value)
        page.wait_for_url(re.compile(f"={value}"))
    expect(page.locator(".card")).to_have_count(8)
    page.get_by_label("Select all on this page").check()
    page.get_by_label("Dataset name").fill("chosen")
    page.get_by_label("Dataset name").press("Enter")
    expect(page.locator("h1")).to_have_text("chosen")
    expect(page.locator(".card")).to_have_count(8)

    page.goto("/datasets/")
    page.get_by_label("Select chosen").check()
    page.get_by_label("Tags").fill("spare")
    page.get_by_role("button", name="Add").click()
    page.get_by_label("Tag", exact=True).select_option("spare")
    page.wait_for_url(re.compile("tag=spare"))
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Select chosen").check()
    page.get_by_role("button", name="Archive…").click()
    page.get_by_role("button", name="Archive").click()
    page.goto("/datasets/?archived=1")
    page.get_by_label("Select chosen").check()
    page.get_by_role("button", name="Delete…").click()
    page.get_by_role("button", name="Delete for good").click()
    expect(page.get_by_role("status")).to_contain_text("Deleted 1")

    page.get_by_role("link", name="reaches").click()
    page.get_by_role("button", name="Delete…").click()
    expect(page.locator("main")).to_contain_text(re.compile(r"frees [\d.]+\sMB"))
    expect(page.locator("li", has_text="Checkpoint reacher <b> was trained on this")).to_contain_text("blocks")
    expect(page.get_by_role("button", name="Delete for good")).to_have_count(0)


def test_a_viewer_is_offered_only_what_it_may_do(page, site, loop):
    page.context.clear_cookies()
    page.goto(re.search(r"/sign-in/\S+", rollyard("link", "onlooker", "--role", "viewer", env=site.env).stdout)[0])
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url("/")
    for name, offered in {
        "runs": ["Compare", "Overlay", "Curves"],
        "episodes": ["Download"],
        "checkpoints": ["Compare"],
    }.items():
        page.goto(f"/{name}/")
        page.locator("input[form=bulk]").first.check()
        expect(page.locator("#bulk button:visible")).to_have_text(offered)
    page.goto("/account/")
    expect(page.get_by_role("button", name="Create a token")).to_be_visible()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 390)])
def test_every_page_fits_its_screen(page, loop, scheme, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto("/")
    sections = page.locator(".links a").evaluate_all("links => links.map(link => link.href)")
    pair = f"?run={loop.policy}&run={loop.zero}&run={loop.expert}"
    details = [f"/runs/{loop.policy}/", f"/runs/{loop.training}/", "/episodes/1/", "/datasets/1/", "/checkpoints/1/"]
    for address in [
        *sections,
        *details,
        loop.board,
        "/groups/1/",
        "/launch/",
        "/launch/import/",
        "/datasets/1/filter/",
        f"/compare/{pair}",
        f"/compare/flips/{pair}",
    ]:
        assert page.goto(address).status == 200, address
        expect(page.locator("html")).to_have_attribute("data-theme", scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address
        assert not page.locator("main b:not(.figures b)").count(), f"a name became markup on {address}"
