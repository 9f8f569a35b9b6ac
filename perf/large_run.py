"""Measures a latent map of 100,000 steps in Chromium, and the download of a 5 GB run: `python -m perf.large_run`.

The baselines are a map of 1,000 steps, and reading the same files from the cache.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from jobs.kinds.latents.latent_map import POINT, LatentMap
from perf import web
from perf.site import exit_by, home_argument

EPISODES, FILE_BYTES = 1000, 5_000_000
_NOTE_THE_PAINTING = """new MutationObserver(
  () => requestAnimationFrame(() => setTimeout(() => (window.paintedAt = performance.now())))
).observe(document, { subtree: true, attributeFilter: ["data-drawn"] })"""


def evaluation() -> int:
    """Its episodes' files are links to one, so that they take no room."""
    from jobs.models import Episode, Run
    from jobs.storage import storage

    run = Run.objects.create(kind="evaluate", title="Large", params={}, status="succeeded", policy="large")
    (root := storage().local_path("large")).mkdir(parents=True)
    (root / "shared").write_bytes(os.urandom(FILE_BYTES))
    for index in range(EPISODES):
        (root / str(index)).mkdir()
        (root / str(index) / "frames.mp4").hardlink_to(root / "shared")
    Episode.objects.bulk_create(
        Episode(
            run=run,
            path=f"large/{index}",
            bytes=FILE_BYTES,
            steps=100,
            frames=100,
            task=f"task-{index % 10}",
            index=index,
            outcome=("success", "failure")[index % 2],
        )
        for index in range(EPISODES)
    )
    return run.pk


def latent_map(source: int, episodes: int) -> int:
    """Random walks of 100 steps, and a tenth as many training steps."""
    from jobs.models import Episode, Run
    from jobs.storage import storage

    recorded = list(Episode.objects.filter(run=source).values_list("pk", flat=True)[:episodes])
    owners = [*recorded, *range(-1, -2 - episodes // 10, -1)]
    points = np.zeros(100 * len(owners), POINT)
    points["episode"], points["step"] = np.repeat(owners, 100), np.tile(np.arange(100), len(owners))
    points["training"] = points["episode"] < 0
    walks = np.random.default_rng(0).normal(size=(len(owners), 100, 256)).cumsum(1)
    LatentMap.build(points, walks.reshape(-1, 256))[0].save(storage().local_path(path := f"maps/{episodes}"))
    result = {"path": path, "training_steps": int(points["training"].sum())}
    return Run.objects.create(
        kind="latents", title="Map", params={"runs": [source]}, status="succeeded", result=result
    ).pk


def seconds_to_draw(site: web.Web, run: int) -> list[float]:
    """Until the map is painted, and until the chart below it is. Medians of five, each with an empty cache."""
    seconds = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")))
        for _ in range(5):
            page = browser.new_page()
            page.context.add_cookies(
                [{"name": site.cookie[0], "value": site.cookie[1], "url": f"http://{site.address}"}]
            )
            page.add_init_script(_NOTE_THE_PAINTING)
            began = time.perf_counter()
            page.goto(f"http://{site.address}/latents/{run}/", wait_until="commit")
            page.wait_for_selector("[data-novelty] svg", state="attached")
            seconds.append((page.evaluate("window.paintedAt") / 1000, time.perf_counter() - began))
            page.close()
    return np.median(seconds, 0).tolist()


def download(site: web.Web, run: int, folder: Path) -> float:
    """Returns the seconds until the first megabyte."""
    began, size = time.perf_counter(), 0
    with site.get(f"/runs/{run}/download") as reply:
        size, first = len(reply.read(2**20)), time.perf_counter() - began
        while block := reply.read(2**20):
            size += len(block)
    whole, began = time.perf_counter() - began, time.perf_counter()
    on_disk = sum(len(file.read_bytes()) for file in folder.glob("*/*.mp4"))
    print(f"{size / 1e9:.2f} GB begin after {first:.2f} s and end after {whole:.0f} s", end="; ")
    print(f"reading the {on_disk / 1e9:.2f} GB takes {time.perf_counter() - began:.1f} s")
    return first


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        web.open_home(home := home_argument(__doc__) or scratch)
        run = evaluation()
        maps = [latent_map(run, episodes) for episodes in (10, EPISODES)]
        with web.serving() as site:
            site.milliseconds("/")
            first, downloading = download(site, run, Path(home, "storage/large")), site.peak_megabytes
            (small, _), (large, chart) = (seconds_to_draw(site, each) for each in maps)
            print(f"100,000 steps are drawn after {large:.2f} s, and 1,000 after {small:.2f} s")
            print(f"The chart below the large map follows after {chart:.2f} s")
            megabytes = site.peak_megabytes
            print(f"The web process's peak is {downloading:.0f} MB after the download, and {megabytes:.0f} MB in all")
    exit_by({"drawn in under 2 s": large < 2, "begins within 1 s": first < 1, "under 200 MB": megabytes < 200})


if __name__ == "__main__":
    main()
