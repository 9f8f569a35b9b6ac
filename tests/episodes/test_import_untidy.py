"""Sources whose clocks, colours, sizes or file names are not the usual ones."""

import json

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from episodes.formats import key_choice
from episodes.formats.sources import SourceError
from jobs.kinds.importing.spec import ImportParams
from tests.support.demo_files import doubts, encoded, episode, frames_of, opened, padded, plain_frames, ramp, write_h5
from tests.support.import_fixtures import converted
from tests.support.rlds_fixtures import rlds, tensor
from webapp import previews

STEP_TIMES = 1000 + np.arange(4) / 10


def write_zarr(root, contents, **options):
    arrays = {f"data/{name}": values for name, values in ({"action": ramp(4, 2)} | contents).items()}
    for name, values in (arrays | {"meta/episode_ends": np.array([4])}).items():
        zarr.create_array(root, name=name, data=values, chunks=values.shape, **options)
    return root


def frame_at_each_step(recording):
    (camera,) = recording.specs.camera_names
    shown = {step: int(pixels[0, 0, 1]) // 20 for step, pixels in recording.frames(camera)}
    return [shown.get(step) for step in range(4)]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("camera", "clock", "milliseconds", "expected"),
    [
        ("cam/rgb", "cam/timestamps", [0, 200, 300], [0, None, 1, 2]),
        ("cam/rgb", "cam/time_ms", range(0, 396, 33), [0, 3, 6, 9]),
        ("obs/images/top", "times/top", [10, 210], [0, None, 1, None]),
        ("top_image", "top_timestamp", [200, 300, 400, 500], [None, None, 0, 1]),
        ("top_image", "top_timestamp", [-60, 45, 160, 230], [0, 1, 2, 3]),
    ],
)
def test_frames_are_paired_with_steps_by_time(tmp_path, camera, clock, milliseconds, expected, compressed):
    frames = plain_frames(len(milliseconds))
    stored = padded([encoded(frame, "PNG") for frame in frames]) if compressed else frames
    contents = {camera: stored, clock: 10**6 + np.array(milliseconds), "timestamps": STEP_TIMES}
    (recording,), warnings = converted(write_h5(tmp_path / "a.h5", episode(**contents)), tmp_path, prompt="go")
    assert (frame_at_each_step(recording), recording.specs.control_dt) == (expected, 0.1)
    assert warnings == [f"Some steps have no frame of {camera}: a.h5."] * (None in expected)


@pytest.mark.parametrize("times", [{}, {"cam/timestamps": [0, 0.2, 0.3]}, {"other/timestamps": STEP_TIMES[1:]}])
def test_without_times_of_one_clock_the_frames_may_be_shifted(tmp_path, times):
    contents = episode(timestamps=STEP_TIMES, **{"cam/rgb": plain_frames(3), "fast": plain_frames(12)}, **times)
    (recording,), warnings = converted(write_h5(tmp_path / "a.h5", contents), tmp_path, prompt="go")
    assert frame_at_each_step(recording) == [0, 1, 2, None]
    assert "paired from the start and may be shifted" in warnings[0]
    with pytest.raises(SourceError, match="'fast' cannot be imported, because it has 12 frames for 4 steps"):
        converted(tmp_path / "a.h5", tmp_path, cameras=["fast"])


@pytest.mark.parametrize("ticks", [[0, 1, 52, 53], [0, 1, 3, 4]])
def test_a_pause_is_a_warning_and_a_late_step_is_none(tmp_path, ticks):
    contents = {"timestamp": np.array(ticks) / 30, "state": ramp(4, 3)}
    for path in (write_h5(tmp_path / "a.h5", episode(**contents)), write_zarr(tmp_path / "b", contents)):
        _, warnings = converted(path, tmp_path / f"from_{path.stem}", prompt="go")
        assert ["have a pause" in each for each in warnings] == [True] * (52 in ticks)


def test_a_camera_named_bgr_comes_out_right_among_others(tmp_path):
    frames = plain_frames(4)
    contents = {"cameras/front/color": frames, "cameras/wrist/bgr": frames[..., ::-1]}
    for path in (write_h5(tmp_path / "a.h5", episode(**contents)), write_zarr(tmp_path / "b", contents)):
        (recording,), _ = converted(path, tmp_path / f"from_{path.stem}")
        assert_array_equal([frames_of(recording, "front"), frames_of(recording, "wrist")], [frames, frames])
    contents["cameras/wrist/bgr"] = padded([encoded(frame) for frame in frames])
    assert "despite the name" in doubts(write_h5(tmp_path / "a.h5", episode(**contents)))["channels"]


def test_an_odd_first_episode_is_the_one_left_out(tmp_path):
    contents = episode("demo_0", actions=ramp(4, 5)) | episode("demo_1", 1) | episode("demo_2", 2)
    recordings, warnings = converted(write_h5(tmp_path / "a.h5", contents), tmp_path, prompt="go")
    assert [each.states[0, 0] for each in recordings] == [1, 2]
    assert warnings == ["Left out, for actions having 5 values where most have 2: demo_0 of a.h5."]


@pytest.mark.parametrize("success", [True, [0, 0, 0, 1]])
def test_only_keys_of_the_file_that_go_unused_are_left_out(tmp_path, success):
    contents = episode(success=success, spare=ramp(4, 1)) | {"@instruction": "wipe it"}
    source = opened(write_h5(tmp_path / "kitchen_table.h5", contents))
    assert "file_name" in source.keys
    assert list(key_choice.left_out(source, key_choice.guess(source))) == ["spare"]


def test_none_takes_no_key():
    assert ImportParams(path="a.h5", cameras="none", state=["none"]).corrections == {"cameras": [], "state": []}


def test_the_preview_writes_large_values_out(tmp_path):
    path = write_h5(tmp_path / "a.h5", episode(actions=np.tile([9000.2, -999.7, 0.12345], (4, 1))))
    assert previews.of_source(opened(path)).vectors[0].first == "9000, -1000, 0.123"


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}", "set-train.tfrecord-0000{}"),
        ("{SPLIT}/part_{SHARD_X_OF_Y}", "train/part_0000{}-of-00002"),
        ("../{SHARD_INDEX}", "../0000{}"),
    ],
)
def test_shards_are_named_by_the_template(tmp_path, template, name):
    shards = [[{"steps/action": np.full(2, number, "f4")}] for number in (0, 1)]
    root = rlds(tmp_path / "set", {"action": tensor(1)}, shards)
    (root / "train").mkdir()
    for number, shard in enumerate(sorted(root.glob("*tfrecord*"))):
        shard.rename(root / name.format(number))
    split = {"name": "train", "shardLengths": ["1", "1"], "filepathTemplate": template}
    (root / "dataset_info.json").write_text(json.dumps({"name": "set", "splits": [split]}))
    if name.startswith(".."):
        with pytest.raises(SourceError, match="leads outside"):
            opened(root)
    else:
        assert [each.vector("action")[0, 0] for each in opened(root).episodes()] == [0, 1]


@pytest.mark.parametrize("codec", ["zlib", "gzip", "bz2", "lzma", "zstd", "blosc", "lz4", "version 3"])
def test_a_chunk_that_expands_past_its_shape_is_refused(tmp_path, codec):
    options = {"zarr_format": 2, "compressors": {"id": codec}}
    if codec == "version 3":
        options, codec = {"compressors": [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]}, "zstd"
    root = write_zarr(tmp_path / "in", {"state": ramp(4, 3)}, **options)
    assert_array_equal(next(opened(root).episodes()).vector("state"), ramp(4, 3))
    chunk = root / "data/state" / ("0.0" if "zarr_format" in options else "c/0/0")
    checksum = b"" if "zarr_format" in options else bytes(4)
    chunk.write_bytes(bytes(numcodecs.get_codec({"id": codec}).encode(bytes(2**21))) + checksum)
    with pytest.raises(SourceError, match="expands to more than its shape allows"):
        next(opened(root).episodes()).vector("state")
