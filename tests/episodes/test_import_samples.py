"""Published sample files, if ROLLYARD_SAMPLES names their folder, against a read that shares no code with ours."""

import json
import os
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from tests import ROOT
from tests.support.export_oracles import json_lines, read_rlds
from tests.support.import_fixtures import converted, stored_frames

SAMPLES = Path(os.environ.get("ROLLYARD_SAMPLES") or ROOT.parent / "shared" / "samples")

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="ROLLYARD_SAMPLES names no folder")


@pytest.mark.parametrize(
    ("name", "cameras"), [("lift_image", ["agentview", "robot0_eye_in_hand"]), ("lift_low_dim", [])]
)
def test_robomimic(tmp_path, name, cameras):
    path = SAMPLES / f"robomimic_hdf5/{name}.hdf5"
    recordings, warnings = converted(path, tmp_path)
    state = ["robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", *["object"] * (not cameras)]
    with h5py.File(path) as file:
        demos = [file["data"][demo] for demo in sorted(file["data"], key=lambda demo: int(demo[5:]))]
        for demo, recording in zip(demos, recordings, strict=True):
            assert_array_equal(recording.actions, demo["actions"][()].astype("f4"))
            assert_array_equal(recording.states, np.hstack([demo["obs"][key] for key in state]).astype("f4"))
            assert_array_equal(recording.column("reward"), demo["rewards"])
            assert list(recording.specs.camera_names) == cameras
            for camera in cameras:
                assert_array_equal(stored_frames(recording, camera), demo[f"obs/{camera}_image"])
    assert any("Listed in a mask" in warning for warning in warnings)


def test_bridge(tmp_path):
    root = SAMPLES / "rlds_bridge"
    theirs = [each for split in ("train", "val") for each in read_rlds(root / "bridge_dataset/1.0.0", split)[1]]
    recordings, _ = converted(root, tmp_path / "all")
    assert len(recordings) == 50
    for episode, recording in zip(theirs, recordings, strict=True):
        assert_array_equal(recording.actions, episode["steps/action"])
        assert_array_equal(recording.states, episode["steps/observation/state"])
        assert recording.info.prompt == episode["steps/language_instruction"][0]
        for camera in (f"image_{number}" for number in range(4)):
            assert_array_equal(stored_frames(recording, camera), episode[f"steps/observation/{camera}"])
    assert len(converted(root, tmp_path / "val", splits=["val"])[0]) == 25


@pytest.mark.parametrize("numbers", [(0, 4), pytest.param(range(5), marks=pytest.mark.slow)], ids=["two", "all"])
def test_gr00t(tmp_path, numbers):
    left_out = shutil.ignore_patterns(*(f"episode_{number:06}.*" for number in range(5) if number not in numbers))
    root = shutil.copytree(SAMPLES / "lerobot_v20_gr00t", tmp_path / "sample", ignore=left_out)
    tasks = {row["task_index"]: row["task"] for row in json_lines(root / "meta/tasks.jsonl")}
    recordings, warnings = converted(root, tmp_path)
    assert [each.info.steps for each in recordings] == [(416, 470, 470, 412, 328)[number] for number in numbers]
    for number, recording in zip(numbers, recordings, strict=True):
        rows = pq.read_table(root / f"data/chunk-000/episode_{number:06}.parquet").to_pydict()
        assert_array_equal(recording.actions, np.float32(rows["action"]))
        assert_array_equal(recording.states, np.float32(rows["observation.state"]))
        assert recording.info.prompt == tasks[rows["task_index"][0]]
        assert recording.specs.control_dt == 1 / json.loads((root / "meta/info.json").read_text())["fps"]
        with av.open(str(root / f"videos/chunk-000/observation.images.ego_view/episode_{number:06}.mp4")) as video:
            for theirs, (_, ours) in zip(video.decode(video=0), recording.frames("ego_view"), strict=True):
                assert np.array_equal(ours, theirs.to_ndarray(format="rgb24"))
    assert any("egoview is declared, but has no video" in warning for warning in warnings)
