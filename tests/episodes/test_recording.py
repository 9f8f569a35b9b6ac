import json
import struct

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from episodes.recorder import Recorder
from episodes.video import VideoWriter
from rollyard.keys import EpisodeKey
from rollyard.recording import EpisodeInfo, Recording, RecordingError
from rollyard.specs import Specs
from rollyard.video import read_frames


def record(folder, frames, steps, dt=0.05):
    height, width, _ = next(iter(frames.values())).shape
    camera = {"name": "front", "height": height, "width": width}
    recorder = Recorder(
        folder, Specs(cameras=[camera], state={"names": ["a", "b"]}, action={"names": ["u"]}, control_dt=dt)
    )
    for step in range(steps + 1):
        recorder.add_observation([step, -step], np.array([step / 3]))
        recorder.add_frames({"front": frames[step]} if step in frames else {})
        if step < steps:
            recorder.add_action([step + 0.5], label=[step], chunk=step // 2, offset=step % 2)
    recorder.finish(EpisodeInfo(task="t", outcome="success"))
    return Recording(folder)


def noise(seed, shape=(24, 32)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def top_level_boxes(path):
    data, names = path.read_bytes(), []
    while data:
        size, name = struct.unpack(">I4s", data[:8])
        names.append(name.decode())
        data = data[size:]
    return names


def test_row_t_holds_the_observation_before_action_t(tmp_path):
    record(tmp_path, {0: noise(0)}, steps=3)
    rows = pq.read_table(tmp_path / "steps.parquet").to_pylist()
    assert rows[2] == {
        "step": 2,
        "state": [2, -2],
        "sim_state": [2 / 3],
        "action": [2.5],
        "label": [2],
        "chunk": 1,
        "offset": 0,
    }
    assert (len(rows), rows[3]["state"], rows[3]["action"]) == (4, [3, -3], None)


@pytest.mark.parametrize("shape", [(24, 32), (95, 127)])
def test_sparse_frames_come_back_exactly(tmp_path, shape):
    frames = {step: noise(step, shape) for step in (0, 4, 5, 70)}
    stored = dict(record(tmp_path, frames, steps=70).frames("front"))
    assert list(stored) == [0, 4, 5, 70]
    for step, pixels in frames.items():
        np.testing.assert_array_equal(stored[step], pixels)


@pytest.mark.parametrize("count", [1, 8, 9, 10, 17, 45])
def test_frames_drawn_into_one_buffer_all_come_back_in_order(tmp_path, count):
    writer, buffer = VideoWriter(tmp_path / "v.mp4", 24, 32, 0.05, lossless=True), noise(0)[::-1, ::-1]
    for step in range(count):
        buffer[:] = noise(step)
        writer.add(step, buffer)
    writer.close()
    np.testing.assert_array_equal(list(read_frames(tmp_path / "v.mp4")), [noise(step) for step in range(count)])


@pytest.mark.parametrize(("shape", "shown"), [((95, 127), [0]), ((95, 127), [0, 8, 40, 41, 90]), ((1, 1), [0, 1])])
def test_the_video_is_one_that_browsers_play_at_true_speed(tmp_path, shape, shown):
    record(tmp_path, {step: noise(step, shape) for step in shown}, steps=shown[-1])
    path = tmp_path / "videos/front.mp4"
    boxes = top_level_boxes(path)
    assert boxes.index("moov") < boxes.index("mdat")
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        frames = list(file.decode(stream))
        assert (stream.codec_context.name, frames[0].format.name) == ("h264", "yuv420p")
        assert [frame.time for frame in frames] == pytest.approx([step * 0.05 for step in shown])
        assert float(stream.duration * stream.time_base) == pytest.approx((shown[-1] + 1) * 0.05)
        assert all(frame.key_frame for frame in frames if round(frame.time, 2) in (0, 2, 4.5))


def test_a_newer_format_is_refused_by_name(tmp_path):
    record(tmp_path, {0: noise(0)}, steps=1)
    info = tmp_path / "episode.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 3}))
    with pytest.raises(RecordingError, match=r"format version 3.*Upgrade"):
        Recording(tmp_path)


@pytest.mark.parametrize("name", ["episode.json", "steps.parquet", "frames/front.mp4"])
def test_a_truncated_file_is_named(tmp_path, name):
    record(tmp_path, {step: noise(step) for step in range(6)}, steps=5)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3000][:4000])
    with pytest.raises(RecordingError, match=name):
        recording = Recording(tmp_path)
        len(recording.states), list(recording.frames("front"))


def test_a_stream_name_cannot_leave_the_folder(tmp_path):
    recorder = Recorder(tmp_path, Specs(cameras=[], state={"names": []}, action={"names": []}, control_dt=1))
    with pytest.raises(ValueError, match="pattern"):
        recorder.add_extra("../outside", np.zeros(1))


def test_keys_give_the_seeds_that_stored_results_rely_on():
    key = EpisodeKey(task="reach", split="test", seed=0, index=0)
    assert key.reset_seed() == 0x7EA275F6C1335D3F >> 1  # sha256sum of ["scene", "reach", "test", 0, 0]
    others = [
        key.model_copy(update=change) for change in ({"split": "train"}, {"seed": 1}, {"index": 1}, {"task": "push"})
    ]
    assert len({each.reset_seed() for each in [key, *others]}) == 5
    sibling = key.model_copy(update={"sample": 1})
    assert sibling.reset_seed() == key.reset_seed()
    assert len({key.noise_key(0), key.noise_key(8), sibling.noise_key(0)}) == 3
