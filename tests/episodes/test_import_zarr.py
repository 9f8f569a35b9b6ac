"""Zarr replay buffers."""

import json
import pickle
import shutil
import zlib

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from episodes.formats.sources import SourceError
from episodes.formats.unpack import unpack
from tests.support.demo_files import LFS_POINTER, doubts, frames_of, opened, plain_frames, ramp
from tests.support.helpers import run_now
from tests.support.import_fixtures import converted, zipped

FRAMES = plain_frames(9)


def write_array(folder, values, rows=2, encode=zlib.compress, **metadata):
    """Version 2, from its specification."""
    folder.mkdir(parents=True, exist_ok=True)
    chunks = [rows, *values.shape[1:]]
    about = {"zarr_format": 2, "shape": values.shape, "chunks": chunks, "dtype": values.dtype.str, "order": "C"}
    about |= {"compressor": {"id": "zlib", "level": 1}, "filters": None, "fill_value": 0}
    (folder / ".zarray").write_text(json.dumps(about | metadata))
    for number, start in enumerate(range(0, len(values), rows)):
        name = ".".join([str(number), *["0"] * (values.ndim - 1)])
        (folder / name).write_bytes(encode(np.resize(values[start : start + rows], chunks)))


@pytest.fixture
def store(tmp_path):
    root = tmp_path / "in/push.zarr"
    for name, values in {"img": FRAMES.astype("f4"), "state": ramp(9, 5), "action": -ramp(9, 2)}.items():
        write_array(root / "data" / name, values)
    write_array(root / "meta/episode_ends", np.array([3, 9]))
    return root


def assert_whole(recordings):
    for recording, rows in zip(recordings, (slice(0, 3), slice(3, 9)), strict=True):
        assert_array_equal(recording.states, ramp(9, 5)[rows])
        assert_array_equal(recording.actions, -ramp(9, 2)[rows])
        assert_array_equal(frames_of(recording, "img"), FRAMES[rows])


def test_a_folder_and_a_zip(store, tmp_path):
    (store / ".zattrs").write_text('{"fps": 12, "instruction": "push it"}')
    unpack(zipped(store, tmp_path / "push.zarr.zip"), tmp_path / "unpacked", 10**7)
    for path in (store.parent, tmp_path / "unpacked"):
        recordings, warnings = converted(path, tmp_path / f"from_{path.name}")
        assert_whole(recordings)
        assert (recordings[0].info.prompt, recordings[0].specs.control_dt, warnings) == ("push it", 1 / 12, [])


@pytest.mark.parametrize(
    "options", [{"zarr_format": 2, "compressors": {"id": "blosc"}}, {"zarr_format": 3}, {"zarr_format": 3, "shards": 4}]
)
def test_as_the_library_writes_it(tmp_path, options):
    contents = {"data/img": FRAMES, "data/state": ramp(9, 5), "data/action": -ramp(9, 2)}
    for name, values in (contents | {"meta/episode_ends": np.array([3, 9])}).items():
        shards = {"shards": (4, *values.shape[1:])} if "shards" in options else {}
        zarr.create_array(tmp_path / "in", name=name, data=values, chunks=(2, *values.shape[1:]), **options | shards)
    assert_whole(converted(tmp_path / "in", tmp_path)[0])


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_umi_has_compressed_frames_and_no_action(tmp_path, codec):
    encode = getattr(pytest.importorskip("imagecodecs"), f"{codec}_encode")
    root, sizes = tmp_path / "in", {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1, "demo_start_pose": 6}
    for name, size in sizes.items():
        write_array(root / f"data/robot0_{name}", ramp(9, size) + 1)
    compressor = {"id": f"imagecodecs_{codec}", "level": 99, "numthreads": 1}
    write_array(root / "data/camera0_rgb", FRAMES, 1, lambda chunk: encode(chunk[0]), compressor=compressor)
    write_array(root / "meta/episode_ends", np.array([9]))
    (recording,), _ = converted(root, tmp_path)
    assert_array_equal(recording.actions, np.hstack([ramp(9, size) + 1 for size in (3, 3, 1)]))
    assert_array_equal(frames_of(recording, "camera0"), FRAMES)
    assert recording.info.lossy_frames
    assert "no action" in doubts(root)["action"]


def test_missing_chunks_are_no_frames_and_a_warning(store, tmp_path):
    (store / "data/img/2.0.0.0").unlink()
    (store / "data/state/0.0").unlink()
    (_, second), warnings = converted(store, tmp_path)
    assert second.info.frame_steps["img"] == [0, 3, 4, 5]
    assert "Some steps have no frame of img: episode 1." in warnings
    assert any(warning.startswith("Chunks of state are missing") for warning in warnings)


def test_videos_beside_a_store_without_cameras_are_a_warning(store):
    (store.parent / "videos").mkdir()
    assert opened(store).warnings.sentences() == []
    shutil.rmtree(store / "data/img")
    assert "videos beside the replay buffer is not imported" in opened(store).warnings.sentences()[0]


@pytest.mark.usefixtures("home")
def test_a_run_imports_a_zip_and_names_the_dataset_after_it(store, tmp_path):
    result = run_now("import", path=str(zipped(store, tmp_path / "push.zarr.zip"))).result
    assert [result[name] for name in ("dataset", "format", "episodes", "frames")] == ["push", "Zarr", 2, 9]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["data/action", "meta/episode_ends"])
@pytest.mark.parametrize(
    "metadata",
    [
        {"compressor": {"id": "pickle"}},
        {"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"},
        {"zarr_format": 3, "codecs": [{"name": "sharding_indexed", "configuration": {"codecs": [{"name": "pickle"}]}}]},
    ],
)
def test_a_codec_that_is_not_listed_is_refused_undecoded(store, tmp_path, name, metadata):
    write_array(store / name, np.arange(9), 9, lambda _: pickle.dumps(Touch(tmp_path / "ran")), **metadata)
    with pytest.raises(SourceError, match=f"{name}: its codec 'pickle' is not allowed"):
        converted(store, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_array_of_other_things_than_numbers_is_left_out(store):
    write_array(store / "data/words", np.arange(9), dtype="|O", filters=[{"id": "vlen-utf8"}])
    write_array(store / "data/point_cloud", np.ones((9, 64, 6)))
    assert opened(store).unreadable == {"point_cloud": "it is a point cloud", "words": "it does not hold plain numbers"}


@pytest.mark.parametrize(
    ("name", "values", "metadata", "message"),
    [
        ("meta/episode_ends", [6, 3], {}, "must not be negative or fall"),
        ("meta/episode_ends", [3.0, 9.0], {}, "whole number"),
        ("meta/episode_ends", [3, 12], {}, "it has 9 rows, and meta/episode_ends counts 12"),
        ("meta/episode_ends", [3, 9], {"shape": [4]}, "a chunk of it is missing"),
        ("data/action", range(9), {"chunks": [10**10]}, "its chunks have the shape"),
        ("data/action", range(9), {"encode": lambda _: b"damage"}, "Cannot read data/action in episode 0"),
    ],
)
def test_a_damaged_store_is_refused(store, tmp_path, name, values, metadata, message):
    write_array(store / name, np.array(values), **metadata)
    with pytest.raises(SourceError, match=message):
        converted(store, tmp_path)


@pytest.mark.parametrize("name", ["data/action/1.0", "data/action/.zarray", "data/action", "meta"])
def test_a_link_out_of_the_store_is_refused(store, tmp_path, name):
    (store / name).symlink_to(shutil.move(store / name, tmp_path / "elsewhere"))
    with pytest.raises(SourceError, match="leads outside"):
        converted(store, tmp_path)


def test_a_chunk_that_is_a_git_lfs_pointer_is_named(store, tmp_path):
    (store / "data/action/1.0").write_text(LFS_POINTER)
    with pytest.raises(SourceError, match=r"data/action/1\.0 is a Git LFS pointer"):
        converted(store, tmp_path)
