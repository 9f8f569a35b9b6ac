"""An import keeps encoded frames as they are. The oracle decodes the source from its first frame to its last."""

import io

import av
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from episodes import kept_frames, recorder
from episodes.formats.sources import SourceError
from policies.samples import observations
from rollyard.video import read_steps
from tests.support.import_fixtures import converted, stored_frames
from tests.support.lerobot_fixtures import AV1, H264, decoded, encode, moving_texture, rows_of, v2, v3, video_file

CODECS = {
    "av1": AV1,
    "av1, reordered": ("libsvtav1", {"g": "16", "preset": "12"}),
    "h264 with B-frames": ("libx264", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}),
    "h264, open GOP": ("libx264", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
    "hevc": ("libx265", {"g": "12", "preset": "ultrafast", "x265-params": "log-level=none"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("codec", CODECS)
def test_training_sees_the_pixels_of_an_independent_decode(tmp_path, codec):
    lengths = [11, 1, 46, 13, 22]  # most episodes begin and end between two keyframes
    encode(source := video_file(v3(tmp_path / "set", lengths)), moving_texture(sum(lengths)), CODECS[codec])
    recordings, warnings = converted(tmp_path / "set", tmp_path)
    assert warnings == []
    for recording, frames in zip(recordings, np.split(decoded(source), np.cumsum(lengths)[:-1]), strict=True):
        assert_array_equal(stored_frames(recording, "top"), frames)
        for start in range(0, len(frames), 5):
            seen = [each.images["top"] for each in observations(recording, ["top"], slice(start, start + 3))]
            assert_array_equal(seen, frames[start : start + 3])
        assert recording.info.lossy_frames
        assert (recording.folder / "videos").exists() == (codec in ("hevc", "mpeg4"))
        shown = decoded(recording.file("videos/top.mp4"))[: len(frames)]
        assert np.abs(shown.astype(int) - frames).mean() < (40 if codec in ("hevc", "mpeg4") else 1e-9)


@pytest.mark.parametrize("codec", ["av1", "h264 with B-frames"])
def test_a_video_that_is_faster_than_the_rows_gives_the_nearest_frames(tmp_path, codec):
    root = v3(tmp_path / "set", [10, 14], spans=[30, 42], fps=90)
    encode(source := video_file(root), moving_texture(72), CODECS[codec], fps=90)
    (first, second), _ = converted(root, tmp_path, rate=7)
    assert_array_equal(stored_frames(first, "top"), decoded(source)[:30:3])
    assert_array_equal([pixels for _, pixels in second.frames("top", 6)], decoded(source)[48::3])
    kept_frames.retime(second.folder / "frames/top.mp4", tmp_path / "fast.mp4", 1 / 7, 1 / 50)
    assert_array_equal(list(read_steps(tmp_path / "fast.mp4", range(6, 14), 1 / 50)), decoded(source)[48::3])


@pytest.mark.parametrize("corrections", [{}, {"orientation": "rotate_180", "channels": "bgr"}])
def test_a_compressed_source_grows_by_less_than_half(tmp_path, corrections):
    encode(source := video_file(v3(tmp_path / "set", [60, 60])), moving_texture(120, 128, 192), AV1)
    (_, second), _ = converted(tmp_path / "set", tmp_path, **corrections)
    assert size_of(tmp_path / "recordings") <= 1.5 * size_of(tmp_path / "set")
    upright = decoded(source)[60:, ::-1, ::-1, ::-1] if corrections else decoded(source)[60:]
    assert_array_equal(stored_frames(second, "top"), upright)
    assert np.abs(decoded(second.file("videos/top.mp4")).astype(int) - upright).mean() < 20


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_picture_files_are_kept_byte_for_byte(tmp_path, kind):
    files = []
    for frame in moving_texture(40, 96, 128):
        Image.fromarray(frame[:95, :127]).save(file := io.BytesIO(), kind)
        files.append(file.getvalue())
    cells = [None if step in (0, 7) else {"bytes": data} for step, data in enumerate(files)]
    rows = [row | {"image": cell} for row, cell in zip(rows_of(0, 40), cells, strict=True)]
    root = v2(tmp_path / "set", rows, features={"image": {"dtype": "image", "shape": [95, 127, 3]}})
    (recording,), _ = converted(root, tmp_path)
    with av.open(str(recording.folder / "frames/image.mp4")) as file:
        assert [bytes(packet) for packet in file.demux() if packet.size] == [cell["bytes"] for cell in cells if cell]
    assert [step for step, _ in recording.frames("image", 6, 10)] == [6, 8, 9]
    for step, pixels in recording.frames("image", 6):
        assert_array_equal(pixels, Image.open(io.BytesIO(files[step])))
    assert recording.info.lossy_frames == (kind == "JPEG")
    assert len(decoded(recording.folder / "videos/image.mp4")) == 38
    assert size_of(recording.folder / "videos") < 0.4 * sum(map(len, files))


@pytest.mark.parametrize("codec", [AV1, H264])
def test_a_sample_of_a_large_video_shows_a_frozen_camera_and_a_hole(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(recorder, "_CHECKED_PIXELS", 0)
    frames = moving_texture(140)
    encode(source := video_file(v3(tmp_path / "set", [100, 40])), frames[:100] + frames[100:101] * 40, codec)
    recordings, _ = converted(tmp_path / "set", tmp_path)
    assert [each.info.flaws for each in recordings] == [[], ["frozen video: top"]]
    with av.open(str(source)) as file:
        position, size = [(packet.pos, packet.size) for packet in file.demux() if packet.size][5]
    with source.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * size)
    with pytest.raises(SourceError, match=r"file-000\.mp4"):
        converted(tmp_path / "set", tmp_path / "again")
