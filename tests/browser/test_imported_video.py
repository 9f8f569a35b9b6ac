"""Chromium shows an import's kept frames at the right steps."""

import numpy as np
import pytest

from tests.support.helpers import wait_until
from tests.support.import_fixtures import zipped
from tests.support.lerobot_fixtures import TOP, encode, v3, video_file

pytestmark = pytest.mark.xdist_group("browser")

SHOWN_GREYS = """() => [...document.querySelectorAll("video")].map((video) => {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.drawImage(video, 0, 0, 1, 1);
  return video.seeking || video.readyState < 2 ? -99 : context.getImageData(0, 0, 1, 1).data[1];
})"""


def test_an_episode_that_begins_between_keyframes_shows_its_own_frames(site, page, tmp_path):
    codecs = {TOP: ("libsvtav1", {"g": "16", "preset": "12"}), "side": ("libx264", {"x264-params": "scenecut=0"})}
    v3(root := tmp_path / "set", [7, 12], cameras={key: {"dtype": "video", "shape": [64, 64, 3]} for key in codecs})
    for key, codec in codecs.items():
        encode(video_file(root, key), [np.full((64, 64, 3), 13 * frame, np.uint8) for frame in range(19)], codec)
    page.goto("/launch/import/")
    page.get_by_label("File", exact=True).set_input_files(zipped(root, tmp_path / "greys.zip"))
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Import").click()
    page.wait_for_url("/runs/*/")
    run = page.url.split("/")[-2]
    episodes = wait_until(lambda: site.api(f"episodes?run={run}")["items"])
    page.goto(f"/episodes/{next(each['id'] for each in episodes if each['steps'] == 12)}/")
    for step in (5, 0, 11):
        page.get_by_role("slider", name="Step").fill(str(step))
        greys = [13 * (7 + step)] * 2
        wait_until(lambda greys=greys: page.evaluate(SHOWN_GREYS) == pytest.approx(greys, abs=5), seconds=20)
