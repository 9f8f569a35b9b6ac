"""HDF5 as different labs lay it out."""

import base64
import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from episodes.formats.sources import SourceError
from tests.support.demo_files import (
    LFS_POINTER,
    doubts,
    encoded,
    episode,
    frames_of,
    opened,
    padded,
    plain_frames,
    ramp,
    write_h5,
)
from tests.support.import_fixtures import converted
from webapp import previews

LIBERO_SIZES = {"ee_pos": 3, "ee_ori": 3, "gripper_states": 2}


def first_frames(path, key):
    episodes = opened(path).episodes()
    return list(next(episodes).frames(key))


@pytest.mark.parametrize("compressed", [False, True])
def test_aloha_has_a_file_for_each_episode(tmp_path, compressed):
    for place, number in enumerate((0, 2, 10)):
        steps = 6 + place
        joints = ramp(steps, 14, place)
        contents = {"action": joints + 0.5, "base_action": np.full((steps, 2), 0.25), "@sim": False}
        contents |= {"observations/qpos": joints, "observations/qvel": -joints, "observations/effort": 9 * joints}
        for camera, red in (("cam_high", 200), ("cam_left_wrist", 100)):
            frames = plain_frames(steps, red)
            stored = padded([encoded(frame[..., ::-1]) for frame in frames]) if compressed else frames
            contents[f"observations/images/{camera}"] = stored
        write_h5(tmp_path / f"in/episode_{number}.hdf5", contents | {"compress_len": np.ones((2, steps))})
    recordings, _ = converted(tmp_path / "in", tmp_path, channels="bgr" if compressed else None)
    for place, recording in enumerate(recordings):
        assert_array_equal(recording.states, ramp(6 + place, 14, place))
        assert_array_equal(recording.actions, recording.states + 0.5)
        assert_allclose(frames_of(recording, "cam_high").astype(int), plain_frames(6 + place), atol=3 * compressed)
        assert (recording.info.lossy_frames, recording.info.prompt) == (compressed, "")
    assert (len(recordings), recordings[0].specs.camera_names) == (3, ("cam_high", "cam_left_wrist"))
    assert "compress_len" in opened(tmp_path / "in").unreadable
    asked = doubts(tmp_path / "in")
    assert "base_action" in asked["action"]
    assert ("channels" in asked) == compressed
    (first, *_), _ = converted(tmp_path / "in", tmp_path / "both", action=["action", "base_action"])
    assert first.actions.shape == (6, 16)


def test_isaac_lab_has_a_clock_and_float_frames(tmp_path):
    contents = {"data@env_args": json.dumps({"env_name": "Stack-v0", "sim_args": {"dt": 0.005, "decimation": 4}})}
    for number in range(2):
        steps, demo = 5 + number, f"data/demo_{number}"
        contents |= {f"{demo}@success": number == 0, f"{demo}/actions": -ramp(steps, 7, number)}
        sizes = {"actions": 7, "joint_pos": 9, "eef_pos": 3, "object": 39, "cube_positions": 9}
        contents |= {f"{demo}/obs/{name}": ramp(steps, size) for name, size in sizes.items()}
        contents[f"{demo}/obs/table_cam"] = plain_frames(steps)
        contents[f"{demo}/obs/wrist_cam"] = plain_frames(steps, 100).astype("f4") / 255
        contents[f"{demo}/initial_state/articulation/robot/joint_position"] = ramp(1, 9)
    recordings, _ = converted(write_h5(tmp_path / "dataset.hdf5", contents), tmp_path)
    assert [(each.info.steps, each.info.outcome) for each in recordings] == [(5, "success"), (6, "failure")]
    last = recordings[1]
    assert (last.specs.control_dt, last.info.task, last.info.prompt) == (0.02, "Stack-v0", "")
    assert {name.rpartition("_")[0] for name in last.specs.state.names} == {"joint_pos", "eef_pos"}
    assert_array_equal(last.actions, -ramp(6, 7, 1))
    assert_array_equal(frames_of(last, "table_cam"), plain_frames(6))
    assert_array_equal(frames_of(last, "wrist_cam"), plain_frames(6, 100))


def test_maniskill_has_groups_at_the_top_and_a_side_file(tmp_path):
    contents = {}
    for place, number in enumerate((0, 2, 10)):
        steps = 5 + place
        keys = {
            "actions": -ramp(steps, 8, place),
            "success": (np.arange(steps) == steps - 1) & (place != 1),
            "obs/agent/qpos": ramp(steps + 1, 9, place),
            "obs/sensor_param/base_camera/intrinsic_cv": np.ones((steps + 1, 3, 3)),
            "obs/sensor_data/base_camera/rgb": plain_frames(steps + 1),
            "obs/sensor_data/base_camera/depth": np.ones((steps + 1, 16, 24, 1), "i2"),
        }
        contents |= {f"traj_{number}/{key}": values for key, values in keys.items()}
    write_h5(tmp_path / "in/trajectory.rgb.h5", contents)
    (tmp_path / "in/trajectory.rgb.json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}}))
    recordings, _ = converted(tmp_path / "in", tmp_path, prompt="pick the cube")
    assert [each.info.outcome for each in recordings] == ["success", "failure", "success"]
    for place, recording in enumerate(recordings):
        assert (recording.info.task, recording.specs.control_dt) == ("PickCube-v1", 0.05)
        assert recording.specs.camera_names == ("base_camera",)
        assert_array_equal(recording.actions, -ramp(5 + place, 8, place))
        assert_array_equal(recording.states, ramp(6 + place, 9, place))
        assert_array_equal(frames_of(recording, "base_camera"), plain_frames(6 + place))
    assert opened(tmp_path / "in").unreadable == {"obs/sensor_data/base_camera/depth": "it is depth"}


def test_regenerated_libero_has_only_its_keys_and_file_names(tmp_path):
    upright = plain_frames(5)
    upright[:, 8:] = 0
    keys = {f"obs/{name}": ramp(5, size) for name, size in LIBERO_SIZES.items()}
    keys |= {"actions": ramp(5, 7), "obs/agentview_rgb": upright[:, ::-1]}
    for name in ("KITCHEN_SCENE3_turn_on_the_stove", "open_the_middle_drawer"):
        write_h5(tmp_path / f"in/{name}_demo.hdf5", {f"data/demo_3/{key}": values for key, values in keys.items()})
    recordings, _ = converted(tmp_path / "in", tmp_path)
    for recording, text in zip(recordings, ("turn on the stove", "open the middle drawer"), strict=True):
        assert (recording.info.prompt, recording.info.task, recording.states.shape) == (text, text, (5, 8))
        assert_array_equal(recording.actions, ramp(5, 7))
        assert_array_equal(frames_of(recording, "agentview"), upright)
    assert {"orientation", "prompt_key"} <= set(doubts(tmp_path / "in"))
    (first, _), _ = converted(tmp_path / "in", tmp_path / "given", prompt="cook")
    assert first.info.prompt == "cook"
    assert "prompt_key" not in doubts(tmp_path / "in", prompt="cook")


def test_original_libero_is_realigned(tmp_path):
    moves, after = np.arange(1.0, 6), np.array([1.0, 3, 6, 10, 15])
    keys = {f"obs/{name}": np.outer(after, np.ones(size)) for name, size in LIBERO_SIZES.items()}
    keys |= {"actions": moves[:, None], "states": (after - moves)[:, None], "rewards": [0, 0, 0, 0, 1]}
    contents = {f"data/demo_0/{key}": values for key, values in keys.items()}
    contents["data/demo_0/obs/agentview_rgb"] = plain_frames(5)
    contents["data@problem_info"] = json.dumps({"language_instruction": list('"push the plate"')})
    (recording,), warnings = converted(write_h5(tmp_path / "push_demo.hdf5", contents), tmp_path)
    assert (recording.info.prompt, recording.states[:, 0].tolist()) == ("push the plate", [1, 3, 6, 10, 15])
    assert recording.actions[:, 0].tolist() == [2, 3, 4, 5]
    assert recording.column("sim_state")[:, 0].tolist() == [1, 3, 6, 10]
    assert recording.column("reward").tolist() == [0, 0, 0, 1]
    assert_array_equal(frames_of(recording, "agentview"), plain_frames(5))
    assert any("observation that follows" in warning for warning in warnings)


def test_episodes_may_lie_in_groups_of_tasks(tmp_path):
    groups = ["data/close_lid/demo_2", "data/close_lid/demo_10", "data/open_the_box/first_try"]
    contents = {key: value for number, group in enumerate(groups) for key, value in episode(group, number).items()}
    recordings, _ = converted(write_h5(tmp_path / "a.h5", contents | {"stats/mean": np.ones(2)}), tmp_path)
    found = [(each.info.task, each.info.prompt, each.states[0, 0]) for each in recordings]
    assert found == [("close lid", "close lid", 0), ("close lid", "close lid", 1), ("open the box", "open the box", 2)]


def test_groups_without_the_usual_names(tmp_path):
    branches = write_h5(tmp_path / "a.h5", {"teleop/action": ramp(4, 2), "cameras/top": plain_frames(4)})
    assert {"teleop/action", "cameras/top"} <= set(opened(branches).keys)
    runs = write_h5(tmp_path / "b.h5", {f"run_{number}/{key}": ramp(4, 2) for number in (1, 2) for key in ("q", "u")})
    recordings, _ = converted(runs, tmp_path, state=["q"], action=["u"])
    assert [each.info.source["episode"] for each in recordings] == ["run_1 of b.h5", "run_2 of b.h5"]


@pytest.mark.parametrize("name", ["episode_{}.txt", "episode_{}_instruction.txt", "instruction_{}.txt"])
def test_a_side_file_of_one_episode_says_nothing_of_another(tmp_path, name):
    for number in range(3):
        write_h5(tmp_path / f"in/episode_{number}.h5", episode())
    for number in range(2):
        (tmp_path / "in" / name.format(number)).write_text(f"open door {number}")
    recordings, _ = converted(tmp_path / "in", tmp_path)
    assert [each.info.prompt for each in recordings] == ["open door 0", "open door 1", ""]


def test_two_arms_are_one_episode_and_a_group_for_each_step_is_refused(tmp_path):
    assert opened(write_h5(tmp_path / "a.h5", episode("left") | episode("right"))).count == 1
    with pytest.raises(SourceError, match="a group for each step"):
        opened(write_h5(tmp_path / "b.h5", episode("episode_0/step_0") | episode("episode_0/step_1")))


@pytest.mark.parametrize(
    "ends",
    [
        {"episode_ends": [3, 7]},
        {"timeouts": [0, 0, 1, 0, 0, 0, 0]},
        {"dones": [0, 1, 1, 0, 0, 0, 1]},
        {"is_first": [1, 0, 0, 1, 0, 0, 0]},
        {"episode_index": [4, 4, 4, 5, 5, 5, 5], "done": [1, 0, 1, 0, 1, 0, 1]},
    ],
)
def test_episodes_may_lie_end_to_end(tmp_path, ends):
    recordings, _ = converted(write_h5(tmp_path / "a.h5", episode(steps=7, **ends)), tmp_path)
    assert [each.actions.tolist() for each in recordings] == [(-ramp(7, 2))[:3].tolist(), (-ramp(7, 2))[3:].tolist()]


def test_episodes_end_to_end_have_their_own_prompts_and_outcomes(tmp_path):
    contents = episode(steps=9, episode_ends=[3, 7], success=[True, False], instruction=["open it", "close it"])
    recordings, warnings = converted(write_h5(tmp_path / "a.h5", contents), tmp_path)
    found = [(each.info.steps, each.info.prompt, each.info.outcome) for each in recordings]
    assert found == [(3, "open it", "success"), (4, "close it", "failure")]
    assert warnings == ["The rows after the last episode's end are left out: a.h5."]
    with pytest.raises(SourceError, match="it has 5 rows, and its episodes end at row 7"):
        opened(write_h5(tmp_path / "b.h5", episode(steps=5, episode_ends=[3, 7])))


@pytest.mark.parametrize(("name", "group"), [("episode_3.h5", ""), ("a.h5", "data/first_try")])
def test_a_flag_that_flickers_does_not_split_a_demonstration(tmp_path, name, group):
    assert opened(write_h5(tmp_path / name, episode(group, terminals=[0, 1, 0, 1]))).count == 1
    for take in "ab":
        write_h5(tmp_path / f"in/take_{take}.h5", episode(group, done=[0, 1, 0, 1]))
    assert opened(tmp_path / "in").count == 2


@pytest.mark.parametrize(
    ("holder", "other"),
    [
        ("data", "actions"),
        ("data", "scales/actions"),
        ("data", "calibration/0/matrix"),
        ("data", "data/norm_stats/obs/mean"),
        ("", "metadata/action"),
    ],
)
def test_what_lies_beside_the_episodes_is_none_of_them(tmp_path, holder, other):
    contents = episode(f"{holder}/demo_0") | episode(f"{holder}/demo_1", 1) | episode("held_out/demo_0", 2)
    recordings, warnings = converted(write_h5(tmp_path / "a.h5", contents | {other: ramp(2, 2)}), tmp_path, prompt="go")
    assert ([each.states[0, 0] for each in recordings], warnings) == ([0, 1, 2], [])


def test_a_camera_with_more_frames_than_steps_is_a_warning(tmp_path):
    contents = episode(steps=8, fast=plain_frames(10), whole=plain_frames(9))
    _, (warning,) = converted(write_h5(tmp_path / "a.h5", contents), tmp_path, prompt="go")
    assert warning.startswith("fast has more frames than there are steps")


def test_an_action_with_several_rows_a_step_is_doubted(tmp_path):
    for shape, doubted in (((4, 5, 2), True), ((4, 1, 2), False)):
        assert ("action" in doubts(write_h5(tmp_path / "a.h5", episode(actions=np.ones(shape))))) == doubted


@pytest.mark.parametrize("video", ["day/recordings/MP4/17.mp4", "day/wrist.MP4", "videos/0/top.mkv"])
def test_videos_beside_a_file_without_cameras_are_a_warning(tmp_path, video):
    (tmp_path / video).parent.mkdir(parents=True)
    (tmp_path / video).touch()
    write_h5(tmp_path / "day/trajectory.h5", episode())
    (warning,) = opened(tmp_path).warnings.sentences()
    assert f"such as {video}, are not imported" in warning
    write_h5(tmp_path / "day/trajectory.h5", episode(front=plain_frames(4)))
    assert opened(tmp_path).warnings.sentences() == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", b"2024-05-01 12:00 started"),
        ("a.txt", b"d41d8cd98f00b204  a.h5"),
        ("a.txt", b"d\xe9mo"),
        ("a.json", b'{"loss": 1}\n{"loss": 2}'),
    ],
)
def test_a_file_that_only_has_a_side_files_name_is_passed_over_with_a_warning(tmp_path, name, text):
    (tmp_path / name).write_bytes(text)
    (recording,), (warning,) = converted(write_h5(tmp_path / "a.h5", episode()), tmp_path, prompt="lift it")
    assert recording.info.prompt == "lift it"
    assert warning.startswith("Not read as a side file")


def test_episodes_of_one_file_may_state_their_own_rates_and_numbered_tasks(tmp_path):
    contents = {}
    for number, rate in enumerate((30, 29.5, 24)):
        contents |= episode(f"data/demo_{number}") | {
            f"data/demo_{number}@fps": rate,
            f"data/demo_{number}@task": number,
        }
    recordings, warnings = converted(write_h5(tmp_path / "a.h5", contents), tmp_path, prompt="go")
    assert [each.info.task for each in recordings] == ["0", "1", "2"]
    assert warnings == ["States another rate than 30 per second: demo_2 of a.h5."]


NOISE = np.random.default_rng(0).integers(256, size=(4, 16, 24, 3), dtype="u1")
NOISE[0] //= 200  # a first frame so dark that it alone looks like 0 to 1
PNGS = [encoded(frame, "PNG") for frame in NOISE]


@pytest.mark.parametrize(
    "stored",
    [
        NOISE.astype("f4"),
        NOISE.astype("f2") / 255,
        NOISE.astype("i8"),
        NOISE.transpose(0, 3, 1, 2) / 255,
        NOISE[:, None],
        np.concatenate([NOISE, NOISE[..., :1]], axis=3),
        padded(PNGS),
        np.array(PNGS),
        np.array([np.void(row.tobytes()) for row in padded(PNGS)]),
        np.array([np.frombuffer(row, "u1") for row in PNGS], h5py.vlen_dtype("u1")),
        np.array([base64.b64encode(row) for row in PNGS], h5py.string_dtype()),
    ],
    ids=lambda stored: f"{stored.dtype.kind}{stored.ndim}",
)
def test_frames_however_they_are_stored(tmp_path, stored):
    path = write_h5(tmp_path / "a.h5", episode(**{"obs/front": stored}))
    assert_array_equal(np.array(first_frames(path, "obs/front")), NOISE, strict=True)
    episodes = opened(path).episodes()
    pictures = next(episodes).pictures("obs/front")
    assert (pictures and list(pictures)) == (PNGS if stored.ndim < 3 else None)


def test_strings_that_claim_to_end_at_a_nul_keep_their_pictures(tmp_path):
    rows = np.array(PNGS)
    with h5py.File(write_h5(tmp_path / "a.h5", episode()), "r+") as file:
        kind = h5py.h5t.C_S1.copy()
        kind.set_size(rows.itemsize)
        dataset = h5py.h5d.create(file.id, b"front", kind, h5py.h5s.create_simple(rows.shape))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, rows, kind)
    assert_array_equal(first_frames(tmp_path / "a.h5", "front"), NOISE)


def test_float_frames_of_two_scales_are_not_mixed(tmp_path):
    contents = episode("demo_0", front=NOISE / 255) | episode("demo_1", front=NOISE.astype("f4"))
    with pytest.raises(SourceError, match="values from 0 to 1, where the others have 0 to 255"):
        converted(write_h5(tmp_path / "a.h5", contents), tmp_path)


def test_other_pictures_are_neither_cameras_nor_vectors(tmp_path):
    others = {
        "obs/depth": (np.ones((4, 8, 8), "f4"), "depth"),
        "obs/front": (np.ones((4, 16, 24), "u1"), "one channel"),
        "obs/side": (padded([encoded(np.ones((8, 8), "u2"), "PNG")] * 4), "one channel"),
        "obs/segmentation": (np.ones((4, 16, 24, 3), "i4"), "segmentation"),
        "obs/scan": (np.ones((4, 512, 3), "f4"), "point cloud"),
        "obs/whitened": (NOISE / 50 - 2, "neither 0 to 1 nor 0 to 255"),
        "obs/top": (np.array([b"\xff\xd8\xff\xe0"] * 4, h5py.string_dtype("ascii")), "first NUL"),
        "obs/raw_image": (np.ones((4, 300), "u1"), "neither JPEG nor PNG"),
        "obs/fast": (plain_frames(12), "another clock"),
        "obs/table": (np.zeros(4, [("a", "f4")]), "plain numbers"),
    }
    source = opened(write_h5(tmp_path / "a.h5", episode(**{key: values for key, (values, _) in others.items()})))
    assert {name for name, key in source.keys.items() if key.kind != "text"} == {"actions", "obs/qpos"}
    for name, (_, reason) in others.items():
        assert reason in source.unreadable[name]


@pytest.mark.parametrize(
    ("contents", "beside"),
    [
        ({"data/demo_7/instruction": "wipe it"}, {}),
        ({"data/demo_7/language_instruction": ["wipe it", "clean it"]}, {}),
        ({"data/demo_7@ep_meta": json.dumps({"lang": "wipe it", "layout_id": 3})}, {}),
        ({"data/demo_7@prompt": "wipe it", "@prompt": "any task"}, {}),
        ({"@current_task": "wipe it"}, {}),
        ({"metadata/task_description": "wipe it"}, {}),
        ({"instruction": "wipe it"}, {}),
        ({}, {"data/a.TXT": "\ufeffwipe it\r\n"}),
        ({}, {"data/instruction.txt": "wipe it"}),
        ({}, {"instructions/a.json": '{"seen": ["wipe it", "clean it"], "unseen": ["dry it"]}'}),
        (
            {},
            {"data/a.json": '{"episodes": [{"id": 0, "prompt": "no"}, {"episode_id": 7, "prompt": "wipe it"}]}'},
        ),
        ({}, {"data/a.json": '[{"episode_index": 7.0, "instruction": "wipe it"}]'}),
        ({}, {"data/a.json": '{"demo_0": "no", "demo_7": "wipe it"}'}),
    ],
)
def test_the_prompt_wherever_it_is(tmp_path, contents, beside):
    write_h5(tmp_path / "in/data/a.h5", episode("data/demo_7") | contents)
    for name, text in beside.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    (recording,), _ = converted(tmp_path / "in", tmp_path)
    assert recording.info.prompt == "wipe it"
    assert {path.name for path in opened(tmp_path / "in").files()} == {"a.h5", *(name.split("/")[1] for name in beside)}


@pytest.mark.parametrize("keys", [("prompt",), ("language", "language_per_step")])
def test_a_prompt_for_each_step(tmp_path, keys):
    texts = ["reach", "reach", "lift", "drop"]
    path = write_h5(tmp_path / "a.h5", episode(**{keys[0]: "reach"} | {keys[-1]: texts}))
    episodes = opened(path).episodes()
    assert next(episodes).texts(keys[0]) == texts


@pytest.mark.parametrize("name", ["episode_3", "dataset", "lift_low_dim", "push_demo", "alice_monday", "2024-05-01"])
def test_a_file_name_that_is_no_instruction_is_no_prompt(tmp_path, name):
    assert opened(write_h5(tmp_path / f"{name}.h5", episode())).prompt_key is None


@pytest.mark.parametrize(
    ("contents", "rate"),
    [
        ({"@fps": 30}, 30),
        ({"@fps": "12.5"}, 12.5),
        ({"@dt": np.float32(0.02)}, 50),
        ({"control_freq": 15}, 15),
        ({"@config": json.dumps({"camera": {"fps": 60}, "robot": {"control_hz": 25}})}, 25),
        ({"@config": json.dumps({"camera": {"fps": 60}, "sim": {"dt": 0.002}})}, None),
        ({"@env_args": json.dumps({"controller_configs": {"control_freq": 500}, "control_freq": 20})}, 20),
        ({"@dt": 0.002}, None),
        ({"timestamp": 1.7e9 + np.arange(4) / 25}, 25),
        ({"obs/timestamp/control/step_start": 1_700_000_000_000 + np.array([0, 67, 133, 200])}, 15),
        ({"time": np.arange(4)}, None),
    ],
)
def test_the_rate_wherever_it_is(tmp_path, contents, rate):
    assert opened(write_h5(tmp_path / "a.h5", episode() | contents)).rate == rate


def test_outcomes_and_tasks_from_folders(tmp_path):
    for folder in ("bread/failure/1", "bread/success_episodes/2", "cups/success_episodes/2"):
        write_h5(tmp_path / f"in/{folder}/data/trajectory.hdf5", episode())
    recordings, _ = converted(tmp_path / "in", tmp_path)
    found = [(each.info.task, each.info.outcome) for each in recordings]
    assert found == [("bread", "failure"), ("bread", "success"), ("cups", "success")]
    assert recordings[0].info.source["episode"] == "bread/failure/1/data/trajectory.hdf5"


def test_timestamps_of_another_rate_are_a_warning(tmp_path):
    for number, rate in enumerate((10, 10, 30)):
        write_h5(tmp_path / f"in/episode_{number}.h5", episode(timestamp=np.arange(4) / rate))
    _, warnings = converted(tmp_path / "in", tmp_path)
    assert "The timestamps give another rate than 10 per second: episode_2.h5." in warnings


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (episode() | {"@fps": 10}, "differ in rate or orientation: .* episode_1.h5 has 10 steps"),
        (episode() | {"@fps": 30, "@macros_image_convention": "opengl"}, "differ in rate or orientation"),
        (episode("demo_0") | episode("demo_1"), "episode_1.h5: it is not one episode"),
    ],
)
def test_many_files_are_sampled_and_each_is_checked_when_it_is_read(tmp_path, monkeypatch, odd, message):
    monkeypatch.setattr("episodes.formats.hdf5.read._SAMPLED_EPISODES", 3)
    for number in range(9):
        write_h5(tmp_path / f"episode_{number}.h5", odd if number == 1 else episode(number=number) | {"@fps": 30})
    source = opened(tmp_path)
    assert [each.vector("obs/qpos")[0, 0] for each in source.episodes(5, 7)] == [5, 6]
    for read in (source.survey, lambda: list(source.episodes(1, 2))):
        with pytest.raises(SourceError, match=message):
            read()


@pytest.mark.parametrize("name", ["b.h5", "a.json", "instruction.txt", "more"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, name):
    write_h5(tmp_path / "in/a.h5", episode())
    target = write_h5(tmp_path / "out/b.h5", episode())
    (tmp_path / "in" / name).symlink_to(target.parent if name == "more" else target)
    with pytest.raises(SourceError, match=f"{name} leads outside"):
        opened(tmp_path / "in")


def test_a_link_that_the_user_names_or_that_stays_inside_is_followed_once(tmp_path):
    file = write_h5(tmp_path / "in/day/a.h5", episode())
    (tmp_path / "link.h5").symlink_to(file)
    (tmp_path / "in/latest").symlink_to(file.parent)
    (tmp_path / "in/newest.h5").symlink_to(file)
    (tmp_path / "in/day/loop").symlink_to(tmp_path / "in")
    assert [opened(tmp_path / name).count for name in ("link.h5", "in")] == [1, 1]


@pytest.mark.parametrize(("name", "given"), [("a.hdf5", "a.hdf5"), ("a.hdf5", ""), ("a.zip", "a.zip"), ("a.zip", "")])
def test_a_git_lfs_pointer_is_named(tmp_path, name, given):
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(SourceError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        opened(tmp_path / given)


@pytest.mark.parametrize(("key", "shape"), [("actions", (4, 10**9)), ("obs/front", (4, 9000, 9000, 3))])
def test_a_huge_declared_shape_is_refused(tmp_path, key, shape):
    with h5py.File(write_h5(tmp_path / "a.h5", episode()), "r+") as file:
        file.pop(key, None)
        file.create_dataset(key, shape, "u1", chunks=True)
    with pytest.raises(SourceError, match="too large"):
        converted(tmp_path / "a.h5", tmp_path)


def test_a_huge_key_that_is_not_chosen_does_not_stop_the_preview(tmp_path):
    with h5py.File(write_h5(tmp_path / "a.h5", episode()), "r+") as file:
        file.create_dataset("obs/scan", (4, 10**8), "f4", chunks=True)
    seen = previews.of_source(opened(tmp_path / "a.h5"))
    assert [each.first for each in seen.vectors if each.key.startswith("obs/")] == ["0, 0.001, 0.002", ""]
