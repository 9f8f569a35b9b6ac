"""The `export` run: its parameters, its replays, its result and its download."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from django.core.management import CommandError, call_command
from numpy.testing import assert_array_equal
from toy_simulator import picture

from jobs.launch.launching import launch
from jobs.models import Dataset, Run
from jobs.storage import paths, storage
from rollyard.recording import Recording
from tests.support.export_fixtures import dataset, make
from tests.support.export_oracles import read_lerobot, read_rlds
from tests.support.helpers import rollyard, run_now, work

pytestmark = pytest.mark.usefixtures("runs_in_process")
SPARSE = {"benchmark": "toy/pair", "episodes": 2, "frame_stride": 4, "name": "sparse"}


def recordings(name):
    return [Recording(storage().local_path(each.path)) for each in Dataset.objects.get(name=name).ordered_episodes()]


def succeeded(run):
    assert (run.status, run.error) == ("succeeded", "")
    return Path(run.result["path"])


@pytest.mark.parametrize(
    ("field", "params", "words"),
    [
        ("dataset", {"dataset": "dta"}, "data"),
        ("format", {"format": "zarr"}, "'lerobot', 'rlds' or 'hdf5'"),
        ("version", {"version": "v2.0"}, "'v3.0' or 'v2.1'"),
        ("version", {"format": "hdf5", "version": "v2.1"}, "Only the format lerobot"),
        ("layout", {"layout": "generic"}, "Only the format rlds"),
        ("layout", {"format": "rlds", "layout": "planning_threedim_dataset"}, "a wrist camera"),
        ("frames", {"format": "hdf5", "frames": "lossy"}, "choose lossless"),
        ("frames", {"frames": "lossy"}, "'odd' is 27 × 19"),
        ("frames", {"frames": "lossy", "cameras": "odd"}, "'odd' is 27 × 19"),
        ("cameras", {"cameras": "front,side"}, "no camera 'side'"),
        ("cameras", {"cameras": ","}, "no camera ','"),
        ("cameras", {"format": "rlds", "layout": "planning_twodim_dataset", "cameras": "front,odd"}, "one camera"),
        ("crf", {"crf": 20}, "lossy frames"),
        ("crf", {"frames": "lossy", "crf": 52}, "51"),
        ("quality", {"frames": "lossy", "quality": 90}, "only to rlds"),
        ("quality", {"format": "rlds", "frames": "lossy", "quality": 2.5}, "whole number"),
    ],
)
def test_refused_alike(records, member, settings, tmp_path, field, params, words):
    settings.MEDIA_ROOT = tmp_path
    dataset("data", make([1], {"front": (8, 8), "odd": (19, 27)}))
    params = {"dataset": "data"} | params
    form = member.post("/launch/export/", params)
    api = member.post("/api/v1/runs", {"kind": "export", "params": params}, content_type="application/json")
    with pytest.raises(CommandError) as refusal:
        call_command("launch", "export", *(f"{key}={value}" for key, value in params.items()), stderr=io.StringIO())
    assert (form.status_code, api.status_code, refusal.value.returncode) == (422, 422, 2)
    assert form.context["errors"] == api.json()["errors"]
    assert str(refusal.value) == f"{field}: {api.json()['errors'][field]}"
    assert words in str(refusal.value)
    assert not Run.objects.filter(kind="export").exists()


def test_sparse_frames_are_rendered_by_replay(home, monkeypatch):
    collect = launch("collect", SPARSE, inline=True)
    export = launch("export", {"dataset": "sparse", "format": "lerobot"}, inline=True)  # waits for the dataset
    assert work(collect).status == "succeeded"
    export = work(export)
    _, found = read_lerobot(succeeded(export))
    assert (export.result["replayed_episodes"], export.warnings, export.dataset.name) == (4, [], "sparse")
    for source, each in zip(recordings("sparse"), found, strict=True):
        steps, goal = source.info.steps, source.column("sim_state")[0, :2]
        assert len(source.info.frame_steps["front"]) < steps
        assert_array_equal(each["observation.images.front"], [picture((32, 32), goal, step) for step in range(steps)])
        assert_array_equal(each["action"], source.column("label"))

    monkeypatch.setenv("TOY_RENDERER", "7")
    elsewhere = run_now("export", dataset="sparse", format="rlds", actions="executed")
    first = read_rlds(succeeded(elsewhere))[1][0]
    assert set(first["steps/observation/front_image"][:, -1, 0].ravel()) == {7}
    assert_array_equal(first["steps/action"], recordings("sparse")[0].column("action"))
    assert "came out differently in the replay, by up to 7 of 255" in elsewhere.warnings[0]


def test_a_replay_that_differs_fails_and_stores_nothing(home, member):
    run_now("collect", **SPARSE)
    file = recordings("sparse")[2].folder / "episode.json"
    info = json.loads(file.read_text())
    file.write_text(json.dumps(info | {"reset_token": info["reset_token"] | {"seed": 1}}))
    run = run_now("export", dataset="sparse", version="v2.1")
    assert (run.status, run.result) == ("failed", {})
    assert "(point-too #0) has frames of 'front' at" in run.error
    assert "no longer builds the recorded initial state" in run.error
    assert not list(storage().files_in(paths.run_folder(run.pk)))
    assert member.get(f"/runs/{run.pk}/export.zip").status_code == 404
    assert "export.zip" not in member.get(f"/runs/{run.pk}/").text


def test_sparse_frames_without_a_simulator_are_refused_unless_left_out(home):
    episodes = make([9])
    dataset("gaps", episodes, stride=3)
    run = run_now("export", dataset="gaps", format="hdf5")
    assert run.status == "failed"
    assert "at 3 of its 9 steps, and cannot be replayed" in run.error
    with h5py.File(succeeded(run_now("export", dataset="gaps", format="hdf5", cameras="none"))) as file:
        assert list(file["data/demo_0/obs"]) == ["state"]
        assert_array_equal(file["data/demo_0/actions"], episodes[0].labels)


def test_kinder_layout_takes_the_cameras_in_the_order_given(home):
    episodes = make([4, 2, 3], {"a": (8, 8), "b": (8, 12), "c": (6, 6)}, widths=(19, 11))
    dataset("demos", episodes)
    run = run_now("export", dataset="demos", format="rlds", layout="planning_threedim_dataset", cameras="c, a, b")
    root = succeeded(run)
    assert (root.parts[-2:], run.warnings) == (("planning_threedim_dataset", "1.0.0"), [])
    for number, (made, each) in enumerate(zip(episodes, read_rlds(root)[1], strict=True)):
        for key, camera in {"base": "c", "wrist": "a", "overview": "b"}.items():
            assert_array_equal(each[f"steps/observation/{key}_image"], made.frames[camera][:-1])
        assert_array_equal(each["steps/reward"], [0] * (made.steps - 1) + [made.outcome == "success"])
        assert each["episode_metadata/demo_name"] == [f"demo_{number}"]


def test_the_command_prints_an_absolute_path_and_the_page_offers_the_same_files(home, member):
    dataset("../Café <b>", make([3, 2]))
    done = rollyard("launch", "export", "dataset=../Café <b>", "format=lerobot", "--inline")
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    root, link = Path(run["result"]["path"]), f"/runs/{run['id']}/export.zip"
    assert root.is_absolute()
    assert root.resolve().is_relative_to(storage().local_path("").resolve())
    assert (run["result"]["episodes"], run["result"]["frames"]) == (2, 5)
    page = member.get(f"/runs/{run['id']}/").text
    assert link in page
    assert "Café <b>" not in page
    with zipfile.ZipFile(io.BytesIO(member.get(link).getvalue())) as archive:
        files = {f"cafe-b/{f.relative_to(root)}": f.read_bytes() for f in root.rglob("*") if f.is_file()}
        assert {name: archive.read(name) for name in archive.namelist()} == files
    assert run["result"]["bytes"] == sum(map(len, files.values()))
    storage().delete_folder(run["result"]["folder"])
    assert member.get(link).status_code == 404


def test_a_damaged_recording_is_named(home):
    dataset("data", make([9]))
    video = recordings("data")[0].folder / "frames/wrist.mp4"
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    run = run_now("export", dataset="data")
    assert run.status == "failed"
    assert run.error.startswith(f"Cannot read the 9 frames of {video}")


def test_meta_world_replays_to_the_pixels_of_a_dense_collection(home):
    for name, stride in (("sparse", 4), ("dense", 1)):
        run_now("collect", benchmark="metaworld/reach", episodes=1, max_steps=6, frame_stride=stride, name=name)
    run, [dense] = run_now("export", dataset="sparse", format="hdf5"), recordings("dense")
    with h5py.File(succeeded(run)) as file:
        assert (run.warnings, run.result["replayed_episodes"]) == ([], 1)
        for camera in dense.specs.camera_names:
            expected = np.array([pixels for _, pixels in dense.frames(camera)])
            assert_array_equal(file[f"data/demo_0/obs/{camera}_image"], expected[:6])
