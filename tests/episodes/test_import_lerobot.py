"""LeRobot datasets as labs really have them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from episodes.formats.detect import open_source
from episodes.formats.sources import SourceError, Warnings
from tests.support import lerobot_fixtures as lerobot
from tests.support.import_fixtures import converted, stored_frames
from tests.support.lerobot_fixtures import TOP, encode, placed, rows_of, table, v2, v3, video_file

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def stamped(counts):
    """Red tells the step, and green the episode."""
    return [
        np.full((48, 64, 3), (20 * t, 200 * e, 0), np.uint8) for e, count in enumerate(counts) for t in range(count)
    ]


@pytest.mark.parametrize(("spans", "clock"), [((9, 12), 30), ((12, 12), 24), ((9, 12), 24)])
def test_an_episode_gets_no_frame_of_the_next(tmp_path, spans, clock):
    encode(video_file(v3(tmp_path / "set", [12, 12], spans=spans, clock=clock)), stamped(spans))
    (first, second), warnings = converted(tmp_path / "set", tmp_path)
    assert (first.info.steps, second.info.steps) == (12, 12)
    assert stored_frames(first, "top")[..., 1].max() < 10
    assert_allclose(stored_frames(second, "top")[:, 5, 5], [(20 * t, 200, 0) for t in range(12)], atol=4)
    if spans[0] == 12 or clock == 30:
        assert first.info.frame_steps["top"] == list(range(spans[0]))
        assert_allclose(stored_frames(first, "top")[:, 5, 5, 0], 20 * np.arange(spans[0]), atol=4)
    assert warnings == ([f"Some steps have no frame of {TOP}: episode 0."] if spans[0] == 9 else [])


@pytest.mark.parametrize("info", [{"is_depth_map": True}, {"video.is_depth_map": True}, {}])
def test_depth_is_no_camera(tmp_path, info):
    cameras = {TOP: {"dtype": "video", "shape": [48, 64, 3]}}
    cameras[other := "observation.images.range"] = {"dtype": "video", "shape": [48, 64, 1], "info": info}
    encode(video_file(v3(tmp_path / "set", [6], cameras=cameras)), stamped([6]))
    encode(video_file(tmp_path / "set", other), stamped([6]))
    (recording,), _ = converted(tmp_path / "set", tmp_path)
    assert recording.specs.camera_names == ("top",)
    assert "depth" in open_source(str(tmp_path / "set"), tmp_path, Warnings()).unreadable[other]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["episode_000000.parquet", "file-001.parquet"])
def test_left_over_tables_are_named_and_not_read(tmp_path, count, name):
    table(v3(tmp_path / "set", [5] * count, cameras={}), f"data/chunk-000/{name}", rows_of(0, 5, offset=100))
    recordings, (warning,) = converted(tmp_path / "set", tmp_path)
    assert_allclose([each.actions[:, 0] for each in recordings], [e + np.arange(5) / 10 for e in range(count)], 1e-6)
    assert f"data/chunk-000/{name}" in warning


def test_an_episode_that_was_taken_off_the_list_stays_out(tmp_path):
    table(root := v2(tmp_path / "set", rows_of(0, 4)), name := "data/chunk-000/episode_000001.parquet", rows_of(1, 5))
    lerobot.describe(root, "v2.1", total_episodes=1)
    (recording,), (warning,) = converted(root, tmp_path)
    assert recording.info.steps == 4 and name in warning


@pytest.mark.parametrize(
    ("spans", "frames", "doubt"),
    [((8, 8), 14, "any episode in it may be shifted"), ((8, 12), 20, "after the last row")],
)
def test_a_video_of_another_length_than_its_rows_is_said_to_be_shifted(tmp_path, spans, frames, doubt):
    encode(video_file(v3(tmp_path / "set", [8, 8], spans=spans)), lerobot.moving_texture(frames))
    _, warnings = converted(tmp_path / "set", tmp_path)
    assert doubt in warnings[0] and warnings[0].endswith(": episode 1.")


def test_episodes_are_found_where_the_list_names_another_table(tmp_path):
    root = v3(tmp_path / "set", [3, 4, 5], cameras={})
    table(root, "data/chunk-000/file-000.parquet", rows_of(0, 3) + rows_of(1, 4)[:1])
    table(root, "data/chunk-000/file-001.parquet", rows_of(1, 4)[1:] + rows_of(2, 5))
    recordings, warnings = converted(root, tmp_path)
    assert [(each.info.steps, each.actions[0, 0]) for each in recordings] == [(3, 0), (4, 1), (5, 2)]
    assert not any("file-001" in warning for warning in warnings)


def test_any_range_of_a_shared_table_gives_its_own_rows(tmp_path):
    lengths = [70, 3, 47, 130, 1, 50]
    source = open_source(str(v3(tmp_path, lengths, cameras={})), tmp_path, Warnings())
    for start in (3, 4, 1, 1, 5, 0, 2):
        (episode,) = source.episodes(start, start + 1)
        assert_allclose(episode.vector("action")[:, 0], start + np.arange(lengths[start]) / 10)


def with_paths(root, path_of):
    for step in range(4):
        Image.new("RGB", (32, 24), (40 * step, 9, 9)).save(placed(root, f"images/image/episode_000000/f{step}.png"))
    rows = [row | {"image": {"bytes": None, "path": path_of(step)}} for step, row in enumerate(rows_of(0, 4))]
    return v2(root, rows, features={"image": {"dtype": "image", "shape": [24, 32, 3]}})


@pytest.mark.parametrize("before", ["images/image/episode_000000/", "/recorder/set/images/image/episode_000000/", ""])
def test_an_image_column_may_hold_paths(tmp_path, before):
    (recording,), warnings = converted(with_paths(tmp_path / "set", lambda step: f"{before}f{step}.png"), tmp_path)
    assert_array_equal(stored_frames(recording, "image")[:, 23, 31], [(40 * step, 9, 9) for step in range(4)])
    assert (recording.info.prompt, recording.info.lossy_frames, warnings) == ("sort the blocks", False, [])


@pytest.mark.parametrize("way", ["absolute", "relative", "link", "linked folder"])
def test_no_file_outside_the_dataset_is_read(tmp_path, way):
    Image.new("RGB", (32, 24)).save(outside := placed(tmp_path, "other/private.png"))
    paths = {"absolute": str(outside), "relative": "../other/private.png", "link": "images/link.png"}
    root = with_paths(tmp_path / "set", lambda _: paths.get(way, "images/other/private.png"))
    if "link" in way:
        (root / ("images/link.png" if way == "link" else "images/other")).symlink_to(
            outside if way == "link" else outside.parent
        )
    with pytest.raises(SourceError, match="outside the dataset's folder"):
        converted(root, tmp_path)


def test_a_snapshot_in_hugging_faces_cache_is_read_through_its_links(tmp_path):
    root = v2(tmp_path / "datasets--lab--cups/snapshots/abc", rows_of(0, 4))
    for number, file in enumerate([each for each in root.rglob("*") if each.is_file()]):
        file.symlink_to(file.rename(placed(tmp_path, f"datasets--lab--cups/blobs/{number}")))
    assert converted(root, tmp_path)[0][0].info.steps == 4


def test_prompts_change_within_an_episode(tmp_path):
    tasks = ["open the drawer", "put the cup in", "close the drawer"]
    rows = [row | {"task_index": task} for row, task in zip(rows_of(0, 9), [0, 0, 0, 1, 1, 1, 1, 2, 2], strict=True)]
    (recording,), warnings = converted(v2(tmp_path / "set", rows, tasks), tmp_path)
    assert (recording.info.prompt, recording.info.prompts, warnings) == (tasks[0], {3: tasks[1], 7: tasks[2]}, [])


@pytest.mark.parametrize("pattern", ["data/*/*", "videos/*/*/*", "meta/tasks.parquet", "meta/info.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, pattern):
    encode(video_file(root := v3(tmp_path / "set", [3])), stamped([3]), lerobot.H264)
    (file := next(root.glob(pattern))).write_text(POINTER)
    with pytest.raises(SourceError, match=rf"{file.name} is a Git LFS pointer.*git lfs pull"):
        converted(root, tmp_path)


def test_an_image_column_is_preferred_to_a_left_over_video_of_its_name(tmp_path):
    root = with_paths(tmp_path / "set", lambda step: f"f{step}.png")
    encode(placed(root, "videos/chunk-000/image/episode_000000.mp4"), stamped([4]))
    (recording,), _ = converted(root, tmp_path)
    assert_array_equal(stored_frames(recording, "image")[:, 23, 31], [(40 * step, 9, 9) for step in range(4)])
