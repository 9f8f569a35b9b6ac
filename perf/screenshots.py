"""Takes the pictures in `docs/images`: `python -m perf.screenshots --keep FOLDER`.

It runs the demo in that home unless it is there already, and adds the few runs that the other pages need.
`--delays` takes only those of docs/correction.md, in a home that `perf.correction conveyor` has left.
"""

import os
import shutil
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from perf.site import Site, arguments_parser, running

ROOT = Path(__file__).parent.parent
BENCHMARK = "metaworld/demo"
FLIPPED = "reach, camera upside down"


def save(page: Page, name: str, height: int = 800) -> None:
    page.set_viewport_size({"width": 1280, "height": height})
    page.wait_for_timeout(2000)  # for charts and posters
    page.screenshot(path=ROOT / "docs/images" / f"{name}.png")


def runs_by_title(site: Site) -> dict[str, int]:
    return {run["title"].removesuffix(f" on {BENCHMARK}"): run["id"] for run in site.get("runs")["items"]}


def add_runs(site: Site, page: Page) -> None:
    validation = {"save_every": 100, "validate_on": BENCHMARK, "validation_episodes": 5}
    site.launch("train", dataset="demo-data", steps=500, name="short", **validation)
    site.launch("collect", benchmark="metaworld/reach", episodes=6, name="reaches")
    site.launch("train", dataset="reaches", steps=20, name="reacher")
    site.launch("export", dataset="reaches", format="hdf5")
    site.wait()
    page.goto("/simulators/")
    page.get_by_role("link", name="Define a Faulty benchmark").click()
    page.get_by_label("Name", exact=True).fill(FLIPPED)
    page.get_by_label("reach").check()
    page.get_by_role("button", name="Save the benchmark").click()
    site.launch("evaluate", policy="reacher", benchmark=FLIPPED)
    site.wait()


def save_results(page: Page, runs: dict[str, int]) -> None:
    policy, halfway, expert = (runs[f"Evaluate {name}"] for name in ("demo-policy", "demo-policy@2000", "expert"))
    page.goto("/leaderboards/")
    page.get_by_role("link", name=BENCHMARK, exact=True).first.click()
    save(page, "leaderboard", 700)
    page.goto(f"/compare/?run={policy}&run={halfway}")
    save(page, "compare")
    page.get_by_role("link", name="that flipped").first.click()
    save(page, "flips")
    page.goto(f"/runs/{policy}/")
    save(page, "evaluation", 1100)
    page.goto(f"/episodes/?run={policy}&outcome=failure&task=pick-place")
    page.locator(".card > a").first.click()
    page.get_by_role("slider", name="Step").fill("60")
    save(page, "episode", 900)
    page.goto(f"/runs/?selected={policy},{halfway}")
    page.get_by_role("button", name="Latents").click()
    page.locator("[data-drawn]").wait_for(timeout=600_000)
    page.locator(".map canvas").click()
    save(page, "latents", 1000)
    page.goto(f"/runs/?selected={policy},{expert},{runs['Evaluate zero']}")
    page.get_by_role("button", name="Report").click()
    page.get_by_label("Name").fill("Demo against its baselines")
    page.get_by_role("button", name="Save the report").click()
    save(page, "report", 640)


def save_delays(site: Site, page: Page) -> None:
    page.goto("/checkpoints/")
    page.get_by_role("link", name="belt-head").click()
    head = page.url
    page.get_by_role("link", name="Sweep the delay").click()
    page.get_by_label("Also evaluate flow policies").check()
    page.get_by_label("Episodes per task").fill("30")
    page.get_by_role("button", name="Launch").click()
    site.wait()
    page.reload()
    save(page, "delays", 640)
    page.goto(head)
    save(page, "head", 760)


def main() -> None:
    os.environ["PYTHONPATH"] = str(ROOT / "tests/plugin")  # the simulator with a planted fault
    parser = arguments_parser(__doc__)
    parser.add_argument("--delays", action="store_true")
    args = parser.parse_args()
    with running(args.keep, *["--demo"] * (not args.delays)) as site, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")))
        page = browser.new_page(base_url=site.address)
        page.goto(site.link)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(f"{site.address}/")
        if args.delays:
            save_delays(site, page)
            return
        site.wait()
        if "Train short" not in runs_by_title(site):
            add_runs(site, page)
        runs = runs_by_title(site)
        save_results(page, runs)
        pages = {"demo-training": "Train demo-policy", "training": "Train short", "stress": "Stress-test demo-policy"}
        for name, title in (pages | {"preflight": f"Evaluate reacher on {FLIPPED}"}).items():
            page.goto(f"/runs/{runs[title]}/")
            save(page, name)
        page.goto("/simulators/")
        save(page, "simulators", 640)
        page.goto("/datasets/")
        page.get_by_role("link", name="demo-data").click()
        page.get_by_text("Reading the recordings").wait_for(state="detached", timeout=120_000)
        save(page, "dataset", 1000)
        export = next(site.get(f"runs/{run}") for title, run in runs.items() if title.startswith("Export"))
        page.goto("/launch/import/")
        page.get_by_label("File", exact=True).set_input_files(export["result"]["path"])
        page.get_by_role("button", name="Preview").click()
        save(page, "import", 900)


if __name__ == "__main__":
    main()
