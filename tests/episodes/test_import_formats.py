"""Each reader, on tidy, untidy and damaged files."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from episodes.formats import key_names
from episodes.formats.hdf5.write import write_hdf5
from episodes.formats.lerobot import write as write_lerobot
from episodes.formats.rlds import write as write_rlds
from episodes.formats.sources import SourceError
from episodes.formats.unpack import unpack
from tests.support.export_fixtures import CAMERAS, make, write
from tests.support.export_oracles import read_lerobot, read_rlds
from tests.support.import_fixtures import (
    KINDER,
    LIBERO,
    ROBOMIMIC,
    converted,
    hdf5,
    lerobot_with_pictures,
    stored_frames,
)

LIBERO_ATTRIBUTES = {
    "problem_info": json.dumps({"language_instruction": "put the bowl on the plate"}),
    "macros_image_convention": "opengl",
    "env_args": json.dumps({"env_kwargs": {"control_freq": 20}}),
}
WRITERS = {
    "v3.0": (write_lerobot.write_lerobot, {"version": "v3.0"}),
    "v2.1": (write_lerobot.write_lerobot, {"version": "v2.1"}),
    "rlds": (write_rlds.write_rlds, {}),
    "hdf5": (write_hdf5, {}),
}


def exported(name, folder, episodes=None, **more):
    writer, options = WRITERS[name]
    return write(writer, folder, episodes or make(), **options, **more)


@pytest.mark.parametrize(
    ("vectors", "cameras", "attributes", "state", "rate"),
    [
        (ROBOMIMIC, {"agentview_image": "agentview"}, {}, list(ROBOMIMIC)[:3], 20),
        (ROBOMIMIC, {}, {}, [*list(ROBOMIMIC)[:3], "object"], 20),
        (LIBERO, {"eye_in_hand_rgb": "eye_in_hand"}, LIBERO_ATTRIBUTES, ["ee_pos", "ee_ori", "gripper_states"], 20),
        (KINDER, {"image": "image"}, {"data_type": "demo"}, ["robot_state"], 15),
        (KINDER, {"base_image": "base", "wrist_image": "wrist"}, {"data_type": "demo"}, ["robot_state"], 15),
    ],
)
def test_hdf5_as_each_tool_writes_it(tmp_path, vectors, cameras, attributes, state, rate):
    written = hdf5(tmp_path / "données.hdf5", vectors, cameras, **attributes)
    recordings, _ = converted(tmp_path / "données.hdf5", tmp_path)
    for number, recording in zip((0, 2, 10), recordings, strict=True):
        demo = written[number]
        if vectors is LIBERO:  # its observations follow their actions
            demo |= {key: demo[key][1:] for key in ("actions", "rewards", "states")}
        assert_array_equal(recording.actions, demo["actions"].astype("f4"), strict=True)
        assert_array_equal(recording.states, np.hstack([demo[f"obs/{key}"] for key in state]).astype("f4"))
        assert_array_equal(recording.column("reward"), demo["rewards"])
        assert_array_equal(recording.column("sim_state"), demo["states"])
        for key, camera in cameras.items():
            upright = demo[f"obs/{key}"][:, ::-1] if vectors is LIBERO else demo[f"obs/{key}"]
            assert_array_equal(stored_frames(recording, camera), upright)
        assert recording.info.prompt == ("put the bowl on the plate" if vectors is LIBERO else "")
        assert (recording.specs.control_dt, recording.info.outcome) == (1 / rate, None)


def test_corrections_replace_the_guesses(tmp_path):
    demo = hdf5(tmp_path / "a.h5", cameras=["left_image", "right_image"])[0]
    corrections = {"cameras": ["obs/right_image"], "state": ["obs/object", "obs/robot0_eef_pos"], "rate": 7.5}
    (first, *_), _ = converted(tmp_path / "a.h5", tmp_path, orientation="rotate_180", prompt="lift", **corrections)
    assert (first.specs.camera_names, first.specs.control_dt, first.info.task) == (("right",), 1 / 7.5, "lift")
    assert_array_equal(first.states, np.hstack([demo["obs/object"], demo["obs/robot0_eef_pos"]]).astype("f4"))
    assert_array_equal(stored_frames(first, "right"), np.rot90(demo["obs/right_image"], 2, (1, 2)))
    assert first.info.source["orientation"] == "rotate_180"
    with pytest.raises(SourceError, match=r"no camera key 'obs/object'\. There are: obs/left_image, obs/right_image"):
        converted(tmp_path / "a.h5", tmp_path, cameras=["obs/object"])


def test_untidy_hdf5_gives_what_is_there(tmp_path):
    hdf5(path := tmp_path / "a.hdf5", demos=range(7), num_demos=9, cameras=["agentview_image"])
    with h5py.File(path, "r+") as file:
        file["mask/train"] = [b"demo_0", b"demo_77"]
        del file["data/demo_1/obs/agentview_image"], file["data/demo_2/actions"]
        for demo, key, shape in ((3, "actions", (0, 7)), (4, "actions", (6, 8)), (5, "actions", (3, 7))):
            del file[f"data/demo_{demo}/{key}"]
            file[f"data/demo_{demo}/{key}"] = np.zeros(shape)
        file["data/demo_6/actions"][2, 0] = 1e300
    recordings, warnings = converted(path, tmp_path, prompt="lift")
    assert [(each.info.steps, each.info.flaws) for each in recordings] == [(6, []), (3, []), (6, ["not finite"])]
    assert warnings == [
        "a.hdf5 claims 9 episodes and holds 7.",
        "Listed in a mask of a.hdf5, but missing: demo_77.",
        "Left out, for having no frames of obs/agentview_image: demo_1 of a.hdf5.",
        "Left out, for having no actions: demo_2 of a.hdf5.",
        "Left out, for having no steps: demo_3 of a.hdf5.",
        "Left out, for actions having 8 values where most have 7: demo_4 of a.hdf5.",
        "Cut to the shortest of its keys, which differ in length: demo_5 of a.hdf5.",
    ]


def test_a_folder_of_hdf5_files_is_one_dataset(tmp_path):
    for name in ("task_10", "task_2"):
        hdf5(tmp_path / f"suite/inner/{name}.hdf5", demos=[0])
    recordings, _ = converted(tmp_path / "suite", tmp_path)
    assert [each.info.source["episode"] for each in recordings] == ["demo_0 of task_2.hdf5", "demo_0 of task_10.hdf5"]


@pytest.mark.parametrize("way", ["link", "storage"])
def test_hdf5_cannot_read_other_files(tmp_path, way):
    hdf5(tmp_path / "other.hdf5"), hdf5(tmp_path / "a.hdf5")
    with h5py.File(tmp_path / "a.hdf5", "r+") as file:
        if way == "link":
            file["data/demo_0/obs/state"] = h5py.ExternalLink("other.hdf5", "data/demo_0/actions")
        else:
            file.create_dataset("data/demo_0/obs/state", (6, 2), "u1", external=[(tmp_path / "other.hdf5", 0, 12)])
    with pytest.raises(SourceError, match=r"a\.hdf5: /data/demo_0/obs/state refers to another file"):
        converted(tmp_path / "a.hdf5", tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_a_lossless_export_comes_back_whole(tmp_path, name):
    episodes = make()
    recordings, warnings = converted(exported(name, tmp_path, episodes), tmp_path)
    assert warnings == []
    for made, recording in zip(episodes, recordings, strict=True):
        info = recording.info
        assert (info.prompt, info.outcome, info.lossy_frames) == (made.prompt, made.outcome, False)
        assert recording.specs.control_dt == 0.05
        assert_array_equal(recording.actions, made.labels)
        assert_array_equal(recording.states, made.states[:-1])
        assert_array_equal(recording.column("reward"), made.rewards)
        for camera in CAMERAS:
            assert_array_equal(stored_frames(recording, camera), made.frames[camera][:-1])


def test_lossy_frames_are_kept_as_decoded_and_marked(tmp_path):
    root = exported("v3.0", tmp_path / "a", make(smooth=True), crf=30)
    for theirs, ours in zip(read_lerobot(root)[1], converted(root, tmp_path / "a")[0], strict=True):
        assert_array_equal(stored_frames(ours, "front"), theirs["observation.images.front"])
        assert ours.info.lossy_frames
    root = exported("rlds", tmp_path / "b", make(smooth=True), quality=80)
    for theirs, ours in zip(read_rlds(root)[1], converted(root, tmp_path / "b")[0], strict=True):
        assert_array_equal(stored_frames(ours, "front"), theirs["steps/observation/front_image"])
        assert ours.info.lossy_frames


def test_lerobot_with_frames_inside_its_tables(tmp_path):
    frames, actions = lerobot_with_pictures(tmp_path / "set")
    (recording,), warnings = converted(tmp_path / "set", tmp_path)
    assert_array_equal(stored_frames(recording, "image"), frames)
    assert_array_equal(recording.actions, actions.astype("f4"))
    assert (recording.specs.action.names, recording.states[:, 0].tolist()) == (("lift", "grip"), list(range(40)))
    assert (recording.info.prompt, warnings) == ("lift", [])


def test_untidy_lerobot_gives_what_is_there(tmp_path):
    root = exported("v2.1", tmp_path, episodes := make([5, 6, 7, 8]))
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["observation.images.ghost"] = info["features"]["observation.images.front"]
    (root / "meta/info.json").write_text(json.dumps(info | {"chunks_size": 1}, indent=1))
    for file in root.glob("meta/*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    next(root.glob("data/*/episode_000001.parquet")).unlink()
    next(root.glob("videos/*/*wrist/episode_000002.mp4")).unlink()
    recordings, warnings = converted(root, tmp_path)
    assert [(each.info.steps, each.info.prompt) for each in recordings] == [
        (5, episodes[0].prompt),
        (8, episodes[3].prompt),
    ]
    assert_array_equal(stored_frames(recordings[1], "wrist"), episodes[3].frames["wrist"][:-1])
    assert warnings == [
        "The camera observation.images.ghost is declared, but has no video.",
        "meta/info.json claims 4 episodes, and there are 3.",
        "meta/info.json claims 26 frames, and there are 20.",
        "Listed, but missing: episode 1.",
        "Left out, for having no frames of observation.images.wrist: episode 2.",
    ]


def test_a_null_task_gives_way_to_the_episodes_own(tmp_path):
    root = exported("v2.1", tmp_path, episodes := make([5]))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": null}')
    (recording,), _ = converted(root, tmp_path)
    assert recording.info.prompt == episodes[0].prompt


def test_a_video_that_ends_early_is_not_padded(tmp_path):
    root = exported("v2.1", tmp_path, make([9, 4]))
    shutil.copy(*(next(root.glob(f"videos/*/*wrist/episode_00000{number}.mp4")) for number in (1, 0)))
    (first, _), warnings = converted(root, tmp_path)
    assert (first.info.frame_steps["wrist"], len(first.info.frame_steps["front"])) == ([0, 1, 2, 3], 9)
    assert warnings == ["Some steps have no frame of observation.images.wrist: episode 0."]


def test_a_missing_rlds_shard_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(write_rlds, "_SHARD_BYTES", 100_000)
    root = exported("rlds", tmp_path, make([13, 1, 24, 2]))
    next(root.glob("*-00001-of-00003")).unlink()
    recordings, warnings = converted(root, tmp_path)
    assert [each.info.steps for each in recordings] == [13, 2]
    assert warnings == ["The split 'train' lists 3 shards, and 2 are there."]


@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("hdf5", ""),
        *(("rlds", pattern) for pattern in ("*tfrecord*", "features.json", "dataset_info.json")),
        *(("v2.1", pattern) for pattern in ("data/*/*2.parquet", "videos/*/*/*2.mp4", "meta/info.json")),
        *(("v3.0", pattern) for pattern in ("data/*/*", "videos/*/*/*", "meta/tasks.parquet", "meta/episodes/*/*")),
    ],
)
def test_a_truncated_file_is_named(tmp_path, name, pattern, kept):
    root = exported(name, tmp_path)
    file = next(root.glob(pattern)) if pattern else root
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(SourceError, match=file.name):
        converted(root, tmp_path)


@pytest.mark.parametrize(("name", "pattern"), [("hdf5", ""), ("rlds", "*tfrecord*")])
def test_a_corrupt_file_is_named(tmp_path, name, pattern):
    root = exported(name, tmp_path)
    file = next(root.glob(pattern)) if pattern else root
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)
    file.write_bytes(data)
    with pytest.raises(SourceError, match=file.name):
        converted(root, tmp_path)


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/out", "C:/out", "a\\..\\..\\out"])
def test_a_zip_cannot_write_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr("fine", "x")
        file.writestr(zipfile.ZipInfo(name.replace("/out", f"{tmp_path}/out", name == "/out")), "x")
    with pytest.raises(SourceError, match="points outside its folder"):
        unpack(tmp_path / "a.zip", tmp_path / "target", 100)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]


def test_a_zips_link_becomes_a_plain_file_and_its_size_is_limited(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as file:
        link = zipfile.ZipInfo("link")
        link.external_attr = 0o120777 << 16
        file.writestr(link, "..")
        file.writestr("zeros", bytes(10**6))
    with pytest.raises(SourceError, match=r"unpacks to 0.001 GB, and the limit .* is 0.0005 GB"):
        unpack(tmp_path / "a.zip", tmp_path / "target", 500_000)
    unpack(tmp_path / "a.zip", tmp_path / "target", 2 * 10**6)
    assert ((tmp_path / "target/link").is_symlink(), (tmp_path / "target/link").read_text()) == (False, "..")


def test_camera_names_are_safe_and_distinct():
    keys = ["obs/caméra_image", "observation.images.Camera", "obs/../手首", "obs/left/rgb"]
    assert list(key_names.camera_names(keys).values()) == ["camera", "Camera_2", "camera_3", "left_rgb"]
