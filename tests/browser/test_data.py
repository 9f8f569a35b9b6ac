"""From an upload to a training on two workers, and out again."""

import zipfile

import h5py
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.import_fixtures import hdf5

pytestmark = pytest.mark.xdist_group("browser")


@pytest.mark.slow
def test_upload_correct_inspect_split_export_and_train_on_two_workers(page, tmp_path):
    written = hdf5(tmp_path / "cups.hdf5", cameras=["front_image", "side_image"], demos=range(5))
    page.goto("/datasets/")
    page.get_by_role("link", name="Import", exact=True).click()
    page.get_by_label("File", exact=True).set_input_files(tmp_path / "cups.hdf5")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_label("obs/robot0_eef_pos as state")).to_be_checked()
    page.get_by_label("obs/side_image").uncheck()
    page.get_by_label("Orientation").select_option("flip_vertically")
    expect(page.locator(".shots img").first).to_have_css("scale", "1 -1")
    page.get_by_label("Prompt", exact=True).fill("stack the cups")
    page.get_by_role("button", name="Import").click()
    page.get_by_role("link", name="cups", exact=True).click(timeout=90_000)
    expect(page.get_by_role("cell", name="robot0_eef_quat_3")).to_be_visible()
    whole = page.url

    page.get_by_role("link", name="Export").click()
    page.get_by_label("Format").select_option("hdf5")
    page.get_by_role("button", name="Launch").click()
    with page.expect_download(timeout=90_000) as download:
        page.get_by_role("link", name="Download the export").click(timeout=90_000)
    with (
        zipfile.ZipFile(download.value.path()) as archive,
        h5py.File(archive.extract("cups.hdf5", tmp_path / "out")) as f,
    ):
        assert set(f["data/demo_4/obs"]) == {"front_image", "state"}
        np.testing.assert_array_equal(f["data/demo_4/obs/front_image"], written[4]["obs/front_image"][:, ::-1])

    page.goto(whole)
    page.get_by_role("link", name="Filter, split or merge").click()
    page.get_by_role("link", name="Split", exact=True).click()
    page.get_by_label("Percent in the second part").fill("40")
    page.get_by_role("button", name="Split").click()
    expect(page.get_by_text("The other 2 episodes are in cups-held-out.")).to_be_visible()

    page.get_by_role("link", name="Train on it").click()
    page.get_by_text("More settings").click()
    for label, value in {"Training steps": "4", "Batch size": "3", "Hosts": "2", "FSDP group size": "0"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("#batch_size-help")).to_contain_text("nearest valid")
    page.get_by_label("Batch size").fill("4")
    page.get_by_role("button", name="Launch").click()
    expect(page.locator("h1 .badge.succeeded, header .badge.succeeded").first).to_be_visible(timeout=200_000)
    expect(page.locator("main")).to_contain_text("Rank 1: pure FSDP on 2 ×")
