"""Checkpoint folders as people have them: pruned, cloned without Git LFS, adapters, and ones that lack a file."""

import json
import os
import sys

import pytest

from jobs.errors import BadParameters
from jobs.launch import allowlist
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Output, Run, Upload
from jobs.recipes import folders
from jobs.storage import storage
from rollyard.errors import RollyardError
from rollyard.training.uploads import upload_checkpoint
from tests.support.checkpoint_folders import LEROBOT, NORMALISER, POINTER, at_steps, without
from tests.support.helpers import run_now, work
from tests.support.uploading import Link, signed_in, training_of, write_files
from webapp.access import member_named

ADAPTER = without(LEROBOT, "model.safetensors") | {"adapter_model.safetensors": b"lora", "adapter_config.json": b"{}"}


@pytest.fixture(autouse=True)
def recipes(set_up):
    python = {"python": sys.executable}
    set_up(
        lerobot=python | {"member_uploads": True},
        openpi=python,
        loader=python | {"policy": "mine:load"},
        older=python | {"extends": "lerobot", "serve": {"command": ["own_server.py", "{checkpoint}", "{port}"]}},
    )


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "experiment"


def planned(path, recipe="lerobot"):
    run = launch("register", {"recipe": recipe, "path": str(path)}, inline=True)
    return sorted(item.payload["step"] for item in run.items.all()), run.warnings


def refusal(path, recipe="lerobot", owner=None, **more):
    with pytest.raises(BadParameters) as told:
        launch("register", {"recipe": recipe, "path": str(path), **more}, owner=owner, inline=True)
    assert not Run.objects.exists() and not Output.objects.filter(kind=Output.CHECKPOINT).exists()
    return told.value.errors["path"]


@pytest.mark.usefixtures("home", "runs_in_process")
def test_a_pruned_experiment_is_registered_without_what_serving_does_not_need(folder):
    unneeded = {"checkpoints/020000/training_state/optimizer": POINTER, "checkpoints/020000/.git/config": b"token"}
    write_files(folder, at_steps(LEROBOT, 10000, 20000) | unneeded)
    (folder / "checkpoints/last").symlink_to("030000")
    run = run_now("register", recipe="lerobot", path=str(folder))
    made = {each.name: each.step for each in run.checkpoints.all()}
    assert (run.status, run.warnings, made) == ("succeeded", [], {"experiment@10000": 10000, "experiment": 20000})
    assert os.listdir(storage().local_path(Checkpoint.objects.get(step=20000).path) / "weights") == ["pretrained_model"]


@pytest.mark.parametrize("target", ["/another/host/checkpoints/000030", "best", "last", "000020"])
def test_no_dead_or_odd_link_hides_a_step(records, folder, target):
    (write_files(folder, at_steps(LEROBOT, 10, 20)) / "checkpoints/last").symlink_to(target)
    assert planned(folder) == planned(folder / "checkpoints") == ([10, 20], [])


def test_each_step_that_is_left_out_is_named_with_the_cause(records, folder):
    write_files(folder, at_steps(LEROBOT, 10, 40) | at_steps(ADAPTER, 20) | at_steps({"config.json": b"{}"}, 30))
    (folder / "checkpoints/last").symlink_to("000030")
    steps, (adapter, empty, later) = planned(folder)
    assert steps == [10] and "000020 holds an adapter" in adapter and "000030 has no pretrained_model/" in empty
    assert "000040 is later than the step that the link 'last' names" in later


def test_one_checkpoint_keeps_its_step_however_it_is_named(records, folder, tmp_path):
    (write_files(folder, at_steps(LEROBOT, 10, 20)) / "checkpoints/last").symlink_to("000020")
    for path in ("000020", "last", "000020/pretrained_model", "last/pretrained_model"):
        assert planned(folder / "checkpoints" / path) == ([20], [])
    write_files(tmp_path / "unzipped/checkpoints/last/pretrained_model", LEROBOT)
    assert planned(tmp_path / "unzipped") == ([0], [])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (at_steps(ADAPTER, 5000), "005000 holds an adapter (pretrained_model/adapter_model.safetensors)"),
        (ADAPTER, "experiment holds an adapter"),
        (without(LEROBOT, "policy_preprocessor.json"), "cannot be served without policy_preprocessor.json. Convert"),
        (without(LEROBOT, "policy_postprocessor.json"), "cannot be served without policy_postprocessor.json"),
        (at_steps(without(LEROBOT, "config.json"), 1), "000001 cannot be served without config.json"),
        (at_steps(without(LEROBOT, NORMALISER), 1), f"cannot be served without {NORMALISER}, which pretrained_model/"),
        (LEROBOT | {"policy_preprocessor.json": b"{"}, "Cannot read"),
        ({f"monday/{name}": data for name, data in at_steps(LEROBOT, 7).items()}, "monday/checkpoints/000007: give"),
        (LEROBOT | {"model.safetensors": POINTER}, "model.safetensors is a Git LFS pointer"),
        (at_steps(LEROBOT, 1) | at_steps(LEROBOT | {NORMALISER: POINTER}, 2), f"{NORMALISER} is a Git LFS pointer"),
    ],
)
def test_a_refusal_names_the_true_cause(records, folder, files, cause):
    assert cause in refusal(write_files(folder, files))


def test_openpi_needs_its_statistics(records, folder):
    write_files(folder, {"config.json": b"{}", "model.safetensors": b"weights"})
    assert "cannot be served without assets/*norm_stats.json" in refusal(folder, "openpi", layout="libero")
    write_files(folder, {"assets/physical-intelligence/libero/norm_stats.json": b"{}"})
    assert launch("register", {"recipe": "openpi", "path": str(folder), "layout": "libero"}, inline=True)


def test_a_recipe_with_a_server_of_its_own_does_not_inherit_the_needs(records, folder):
    assert planned(write_files(folder, {"model.safetensors": b"weights"}), "older") == ([0], [])


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        ("model.safetensors", "../blobs/1f", "model.safetensors is a link to ../blobs/1f, which does not exist"),
        (NORMALISER, "../blobs/2e", f"{NORMALISER} is a link to ../blobs/2e, which does not exist"),
        ("again", "..", "again is a link to a folder that holds it"),
    ],
)
def test_a_link_that_cannot_be_copied_is_named(records, folder, name, target, cause):
    (write_files(folder, without(LEROBOT, name)) / name).symlink_to(target)
    assert cause in refusal(folder)


def test_a_path_that_is_no_folder_is_called_what_it_is(records, folder):
    (write_files(folder, {"model.zip": b"PK", "cloned.zip": POINTER}) / "last").symlink_to("030000")
    assert "is a file" in refusal(folder / "model.zip") and "is a link to 030000" in refusal(folder / "last")
    for path, recipe in [(folder / "cloned.zip", "lerobot"), (folder / "cloned.zip", "loader"), (folder, "loader")]:
        assert "cloned.zip is a Git LFS pointer, not the file itself. Run `git lfs pull`" in refusal(path, recipe)


@pytest.mark.usefixtures("home", "runs_in_process")
def test_a_member_s_link_stays_within_the_allowlist_even_if_it_appears_during_the_copy(folder, tmp_path, monkeypatch):
    write_files(folder, at_steps(LEROBOT, 1, 2))
    secret, link = write_files(tmp_path, {"secret": b"closed"}) / "secret", folder / "checkpoints/000002/notes"
    allowlist.allow("path", str(folder))
    link.symlink_to(secret)
    assert "Members may not use" in refusal(folder, owner=member_named("ada"))
    link.unlink()
    take = folders.take_weights
    monkeypatch.setattr(folders, "take_weights", lambda *given: (take(*given), link.symlink_to(secret)))
    run = work(launch("register", {"recipe": "lerobot", "path": str(folder)}, owner=member_named("ada"), inline=True))
    assert "Members may not use" in run.error and [each.step for each in run.checkpoints.all()] == [1]


def test_initial_weights_that_are_pointers_are_refused_at_the_launch(records, folder):
    write_files(folder, LEROBOT | {"model.safetensors": POINTER})
    with pytest.raises(BadParameters, match=r"pretrained: .*model.safetensors is a Git LFS pointer"):
        launch("train", {"recipe": "lerobot", "dataset": "any", "pretrained": str(folder)}, inline=True)


@pytest.mark.parametrize("pointer", ["json/radio_1_0.json", "videos/radio_1_0.mp4"])
def test_past_results_that_are_pointers_are_refused(records, folder, pointer):
    result = json.dumps({"q_score": {"final": 1}, "time": {"simulator_steps": 3}}).encode()
    write_files(folder, {"json/radio_1_0.json": result} | {pointer: POINTER})
    with pytest.raises(BadParameters, match=f"{pointer} is a Git LFS pointer"):
        launch("evaluate", {"results": str(folder), "policy": "theirs"}, inline=True)


@pytest.mark.parametrize(
    ("files", "cause", "client_looks"),
    [
        (ADAPTER, "holds an adapter", True),
        (without(LEROBOT, "policy_preprocessor.json"), "cannot be served without policy_preprocessor.json", True),
        (LEROBOT | {"model.safetensors": POINTER}, "experiment/model.safetensors is a Git LFS pointer", True),
        (LEROBOT | {"model.safetensors": POINTER}, " model.safetensors is a Git LFS pointer", False),
    ],
)
def test_an_upload_is_held_to_the_same(records, folder, monkeypatch, settings, files, cause, client_looks):
    settings.MEDIA_ROOT = folder.parent / "storage"
    monkeypatch.setattr("requests.request", Link())
    if not client_looks:
        monkeypatch.setattr("rollyard.training.uploads.pointer_problem", lambda *_: None)
    with pytest.raises(RollyardError, match=cause):
        upload_checkpoint(
            signed_in("ada"), training_of("ada").pk, write_files(folder, files), step=1, key="k", recipe="lerobot"
        )
    assert not Upload.objects.exists() and not any(each.is_file() for each in settings.MEDIA_ROOT.glob("*/**/*"))
