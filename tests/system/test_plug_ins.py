"""A kind of run and a policy source that plug-ins add, on a real web process and worker."""

import io
import json
import os
import shutil
import urllib.error
import zipfile

import pytest

from rollyard.recording import Recording
from tests import ROOT
from tests.support.helpers import Site, wait_until

pytestmark = pytest.mark.xdist_group("plug-ins")


@pytest.fixture(scope="module")
def site(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("plug-ins")
    (folder / "home").mkdir()
    shutil.copy(empty_database, folder / "home")
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests/plugin/extensions")])
    own = {"PYTHONPATH": path, "ROLLYARD_HOME": str(folder / "home"), "ABACUS_LICENCE": str(folder / "licence")}
    with Site(os.environ | own) as site:
        site.licence = folder / "licence"
        yield site


def test_a_kind_brings_its_requirement_curve_page_section_and_file(site):
    assert b"Adds up square numbers." in site.fetch("/launch/squares/")
    run = site.launch("squares", count=4)
    wait_until(lambda: site.api(f"runs/{run}")["queued_for"] == "a worker with the licence abacus")
    site.licence.touch()
    assert site.ended(run)["result"]["sum"] == 30

    page = site.fetch(f"/runs/{run}/")
    assert b"The mean square is 7.5" in page and f"/curves/data?run={run}".encode() in page
    assert b"They add up to 30" in site.fetch("/runs/")
    (chart,) = json.loads(site.fetch(f"/curves/data?run={run}"))["charts"]
    assert (chart["title"], chart["series"][0]["y"]) == ("Each square", [1, 4, 9, 16])
    assert zipfile.ZipFile(io.BytesIO(site.fetch(f"/runs/{run}/download"))).read("table/squares.txt") == b"1 4 9 16"


def test_a_policy_source_is_checked_evaluated_and_ranked(site, tmp_path):
    for wrong in ({"policy": "constant:much"}, {"policy": "constant:1", "execute": 2}):
        with pytest.raises(urllib.error.HTTPError, match="422"):
            site.launch("evaluate", benchmark="toy/point", **wrong)
    run = site.ended(site.launch("evaluate", policy="constant:0.25", benchmark="toy/point", episodes=2))
    assert (run["status"], run["result"]["errors"]) == ("succeeded", 0)

    zipfile.ZipFile(io.BytesIO(site.fetch(run["download_url"]))).extractall(tmp_path)
    assert [set(Recording(each).actions.ravel()) for each in (tmp_path / "episodes").iterdir()] == [{0.25}, {0.25}]
    (row,) = site.api("leaderboard?benchmark=toy/point")["groups"][0]["rows"]
    assert (row["policy"], row["rank"]) == ("constant:0.25", 1)


def test_a_factor_is_checked_applied_and_recorded(site, tmp_path):
    evaluation = {"policy": "expert", "benchmark": "toy/point", "episodes": 1}
    with pytest.raises(urllib.error.HTTPError, match="422"):
        site.launch("evaluate", perturb="colour_cast:2", **evaluation)
    run = site.ended(site.launch("evaluate", perturb="color cast: 100%", **evaluation))

    zipfile.ZipFile(io.BytesIO(site.fetch(run["download_url"]))).extractall(tmp_path)
    (episode,) = map(Recording, (tmp_path / "episodes").iterdir())
    assert episode.info.perturb == "colour_cast:1"
    assert {tuple(sorted(pixels.max((0, 1)))) for _, pixels in episode.frames("front")} == {(0, 255, 255)}
