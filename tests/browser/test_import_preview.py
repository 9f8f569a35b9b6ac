"""The preview of an import follows its controls."""

import io
from urllib.parse import urlencode

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.rlds_fixtures import action_map

pytestmark = pytest.mark.xdist_group("browser")


@pytest.mark.slow
def test_colours_order_and_state_change_in_sight(page, tmp_path):
    page.goto(f"/launch/import/preview/?{urlencode({'path': action_map(tmp_path / 'arm')})}")
    for channels, colour in (("rgb", (200, 90, 30)), ("bgr", (30, 90, 200))):
        page.get_by_label("Colour order").select_option(channels)
        shown = Image.open(io.BytesIO(page.locator(".shots img").screenshot())).convert("RGB")
        assert shown.getpixel((50, 50)) == pytest.approx(colour, abs=4)

    page.get_by_label("action/base_displacement_vector as action").check()
    place = page.get_by_label("Place of action/gripper_closedness_action in the action")
    place.fill("1")
    place.press("Enter")
    parts = ["gripper_closedness_action (1)", "world_vector (3)", "rotation_delta (3)", "base_displacement_vector (2)"]
    expect(page.locator("[data-joined=action] > *")).to_have_text([*(f"action/{part}" for part in parts), "= 9 values"])

    expect(page.get_by_label("observation/vector_to_go as state")).not_to_be_checked()
    page.get_by_label("observation/image").uncheck()
    expect(page.get_by_label("observation/vector_to_go as state")).to_be_checked()


@pytest.mark.slow
def test_a_question_is_answered_while_its_control_differs(page, tmp_path):
    page.goto(f"/launch/import/preview/?{urlencode({'path': action_map(tmp_path / 'arm')})}")
    action, rate = (page.locator(f"#ask-{name} > span") for name in ("action", "rate"))
    page.get_by_label("action/base_displacement_vector as action").check()
    expect(action).to_be_hidden()
    expect(rate).to_be_visible()
    page.get_by_label("action/base_displacement_vector as action").uncheck()
    page.locator("#rate").fill("3")
    expect(action).to_be_visible()
    expect(rate).to_be_hidden()
