"""What the preview of an import says, and what its form sends."""

from urllib.parse import urlencode

import pytest

from jobs.launch import launching
from jobs.models import Run
from tests.support.browsing import form_on, send
from tests.support.helpers import work
from tests.support.import_fixtures import hdf5
from tests.support.rlds_fixtures import action_map

pytestmark = pytest.mark.usefixtures("home", "runs_in_process")


@pytest.fixture
def preview(member, tmp_path):
    return member.get(f"/launch/import/preview/?{urlencode({'path': action_map(tmp_path / 'arm')})}")


def test_it_says_what_is_joined_and_left_out_and_its_questions_are_asked_once(member, preview):
    for said in (
        "<code>action/world_vector (3)</code><code>action/rotation_delta (3)</code>",
        "= 7 values",
        "Left out: it describes the goal",
        "observation/depth is left out: it is a picture with one channel",
        "<dd>pick_&lt;can&gt;</dd>",
        *(f'id="ask-{name}"' for name in ("action", "prompt_key", "rate")),
    ):
        assert said in preview.text
    send(member, form_on(preview, "Import"))
    assert work(Run.objects.get()).result["warnings"] == []


def test_keys_are_joined_in_the_order_of_their_numbers(member, preview):
    form = form_on(preview, "Import")
    move, turn, grip = form.values["action"]
    refused = send(member, form, **{f"action.{move}": "first"})
    assert "must be a whole number" in refused.context["errors"]["action"]
    base = "action/base_displacement_vector"
    refused = send(member, form, action=[base, move, turn, grip], rate="fast", **{f"action.{move}": "10"})
    send(member, form_on(refused, "Import"), rate="3")
    assert Run.objects.get().params["action"] == [turn, grip, move, base]


def test_a_clone_without_cameras_stays_so_and_has_the_objects_in_its_state(member, tmp_path):
    hdf5(tmp_path / "a.hdf5")
    original = launching.launch("import", {"path": str(tmp_path / "a.hdf5"), "cameras": []}, owner=None)
    values = form_on(member.get(f"/launch/import/?clone={original.pk}", follow=True), "Import").values
    assert ("cameras" in values, values["state"][-1]) == (False, "obs/object")


def test_a_typed_prompt_replaces_one_that_is_made_of_the_files_name(member, tmp_path):
    hdf5(path := tmp_path / "open_the_drawer_demo.hdf5")
    page = member.get(f"/launch/import/preview/?{urlencode({'path': path})}")
    assert "<dd>open the drawer</dd>" in page.text
    send(member, form_on(page, "Import"), prompt="pull the handle")
    assert Run.objects.get().params["prompt_key"] == "none"
