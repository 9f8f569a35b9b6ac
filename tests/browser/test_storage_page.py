import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("browser")


def test_files_that_are_set_aside_go_only_after_a_question(site, page):
    storage = Path(site.env["ROLLYARD_HOME"], "storage")
    page.goto("/storage/")
    page.get_by_role("button", name="Check the files").click()  # a run that another test cancelled may have left some
    shutil.rmtree(storage / "set-aside", ignore_errors=True)
    for number in (901, 902):
        (folder := storage / f"runs/{number}/1-aaaaaaaaaaaa").mkdir(parents=True)
        (folder / "episode.json").write_text("{}")
    page.goto("/storage/")
    page.get_by_role("button", name="Check the files").click()
    expect(page.get_by_role("button", name="Delete…")).to_have_count(2)
    for_good = page.get_by_role("button", name="Delete for good")
    expect(for_good).to_have_count(0)
    page.get_by_role("button", name="Delete…").first.click()
    page.get_by_role("button", name="Keep them").click()
    expect(for_good).to_have_count(0)
    page.get_by_role("button", name="Delete…").last.click()
    for_good.click()
    expect(page.get_by_role("button", name="Delete…")).to_have_count(1)
    assert [each.name for each in storage.glob("set-aside/runs/*")] == ["902"]
