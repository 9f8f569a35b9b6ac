"""A camera that a policy may have been trained with is never withheld in silence."""

import sys
from contextlib import closing

import pytest

from jobs.models import Checkpoint
from jobs.serving.camera_checks import with_doubts
from policies.preflight import check_specs
from policies.serving.layouts import LAYOUTS
from policies.serving.remote import Endpoint, RemotePolicy
from tests.jobs.recipes.setting_up import write_recipes
from tests.support.helpers import constant, external_server, run_now
from tests.support.stamping import specs_of
from tests.support.synthetic import recipe_info


def doubts(layout, trained, live, of=None):
    specs = trained and specs_of(8, cameras=trained)
    with (
        external_server(constant([0, 0])) as (url, _),
        closing(RemotePolicy(Endpoint(url, mapping=LAYOUTS[layout], specs=specs))) as policy,
    ):
        check = with_doubts(check_specs(specs, specs)[0], policy, of, specs_of(8, cameras=live))
    return check.detail if check.verdict == "suspect" else None


def test_a_training_camera_that_is_left_out_or_replaced_raises_a_suspicion():
    both = ["base", "wrist"]
    assert "training data has the camera wrist, which the mapping 'kinder' does not" in doubts("kinder", both, both)
    assert doubts("libero", both, ["base", "top"]) == "It was trained with wrist, and gets top in its place."
    assert doubts("kinder_wrist", both, [*both, "overview"]) is doubts("libero", ["a", "b"], both) is None


def test_without_training_data_both_an_unsent_camera_and_an_empty_key_raise_one():
    assert "'kinder' does not send the camera wrist" in doubts("kinder", None, ["base", "wrist", "overview"])
    assert "has no camera overview" in doubts("kinder_wrist", None, ["base", "wrist"])
    assert doubts("kinder_wrist", None, ["base", "wrist", "overview"]) is doubts("rollyard", None, ["a"]) is None


def test_a_model_that_was_trained_through_its_mapping_never_saw_the_other_cameras(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "r.toml", openpi={"python": sys.executable})))
    for here in (True, False):
        model = Checkpoint(info_json=recipe_info("openpi") | {"trained_here": here})
        assert (doubts("libero", list("abc"), list("abc"), model) is None) == here


@pytest.mark.usefixtures("runs_in_process")
def test_the_run_shows_the_suspicion_and_takes_its_actions_from_the_wider_reply(home, tmp_path, monkeypatch):
    blind = {"state": [{"key": "state"}], "reply_size": 3, "action_columns": [2, 0]}
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "r.toml", {"blind": blind})))
    with external_server(constant([0, 1, 0])) as (url, _):
        run = run_now("evaluate", policy=url, layout="blind", benchmark="toy/never", episodes=1, max_steps=2)
    (suspicion,) = [each["detail"] for each in run.preflight if each["verdict"] == "suspect"]
    assert (run.status, run.result["errors"]) == ("succeeded", 0) and "does not send the camera front" in suspicion
