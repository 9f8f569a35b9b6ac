import pytest
from playwright.sync_api import expect

from tests.support.helpers import rollyard

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def server_page(site):
    server = site.api("servers", {"name": "forms-lab", "url": "ws://127.0.0.1:1"})
    return f"/checkpoints/{server['id']}/"


def test_an_arrow_key_changes_nobodys_role(page, site):
    rollyard("link", "arrowed", env=site.env)
    page.goto("/access/")
    role, posts = page.get_by_label("Role of arrowed"), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    role.press("ArrowDown")
    expect(role).to_have_value("administrator")
    page.goto("/access/")
    assert posts == [] and role.input_value() == "member"
    role.select_option("viewer")
    page.get_by_role("row", name="arrowed").get_by_role("button", name="Change role").click()
    expect(page.get_by_text("arrowed now has the role viewer")).to_be_visible()


def test_leaving_a_half_typed_note_asks_first(page, server_page):
    page.goto(server_page)
    page.get_by_label("Notes").press_sequentially("Half")
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.dismiss()))
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.assign('/runs/'))")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Saved.")).to_be_visible()
    assert asked == ["beforeunload"] and page.get_by_label("Notes").input_value() == "Half"
