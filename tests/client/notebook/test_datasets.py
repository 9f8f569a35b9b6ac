"""Datasets in somebody else's Python. What a sample must hold follows from the formulas that wrote the recordings."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest
import torch
from django.core.servers.basehttp import WSGIRequestHandler
from PIL import Image
from torch.utils.data import DataLoader

import rollyard
from episodes.recorder import Recorder
from jobs.catalog import outputs
from jobs.catalog.datasets import create_dataset
from jobs.catalog.deletion import Deletion
from jobs.catalog.episode_records import episode_record
from jobs.models import Episode, Run
from jobs.storage import storage
from rollyard.dashboard import dashboard
from rollyard.notebook.cache import CachedRecording
from rollyard.recording import EpisodeInfo, RecordingError
from rollyard.specs import Specs
from webapp import ranges

SPECS = Specs(
    cameras=[{"name": name, "height": 12, "width": 16} for name in ("front", "wrist")],
    state={"names": ["episode", "step"]},
    action={"names": ["u"]},
    control_dt=0.05,
)


def picture(episode, step, camera="front"):
    return np.random.default_rng([episode, step, camera == "front"]).integers(0, 256, (12, 16, 3), np.uint8)


def make_dataset(name, lengths, *, stride=1, first_frame=0, dropped=None):
    """`lengths` maps each episode's number to its steps. The dataset's order is the reverse of that of their ids."""
    run, episodes = Run.objects.create(kind="collect", params={"name": name}, status="succeeded"), []
    for number, length in reversed(lengths.items()):
        recorder = Recorder(storage().local_path(path := f"made/{uuid4().hex}"), SPECS)
        for step in range(length + 1):
            recorder.add_observation([number, step])
            if step >= first_frame and step != dropped and (step % stride == 0 or step == length):
                recorder.add_frames({camera: picture(number, step, camera) for camera in SPECS.camera_names})
            if step < length:
                recorder.add_action([-1], label=[100 * number + step])
        recorder.add_extra("prefix_z", np.array([number]))
        info = recorder.finish(
            EpisodeInfo(
                source={"format": "HDF5"} if dropped else {},
                task="t",
                prompt="open",
                prompts={2: "close"},
                outcome="success",
            )
        )
        episodes.insert(0, episode_record(info, run=run, path=path, bytes=1, index=number))
        episodes[0].save()
    return create_dataset(name, episodes, run=run)


def files(requested):
    return [path.split("/", 5)[5] for path in requested if path.startswith("/api/v1/recordings/")]


def test_it_is_a_sequence_of_recordings_that_are_downloaded_lazily_and_once(requested, capsys):
    make_dataset("a b?", dict.fromkeys(range(7), 2))
    data = rollyard.dataset("a b?")
    assert (len(data), data.specs, files(requested)) == (7, SPECS, [])
    assert data[-1].states.tolist() == [[6, 0], [6, 1], [6, 2]] and files(requested).count("steps.parquet") == 1
    assert [each.labels.tolist() for each in data] == [[[100 * n], [100 * n + 1]] for n in range(7)]
    assert "Downloading a b?" in capsys.readouterr().err
    requested.clear()
    for number, recording in enumerate(rollyard.dataset("a b?")[2:5], start=2):
        assert isinstance(recording, rollyard.Recording) and recording.states.flags.writeable
        assert np.array_equal(dict(recording.frames("wrist"))[1], picture(number, 1, "wrist"))
        assert recording.stream("prefix_z")[1].tolist() == [[number]]
    assert (number, files(requested), capsys.readouterr().err) == (4, [], "")
    assert recording.file("videos/front.mp4").read_bytes()[4:8] == b"ftyp"
    with pytest.raises(IndexError):
        data[7]


def test_a_row_of_the_table_of_episodes_opens_its_recording_from_the_same_cache(requested):
    make_dataset("other", {1: 1}), make_dataset("data", {5: 2})
    (cached,) = rollyard.dataset("data")
    requested.clear()
    (row,) = table = rollyard.episodes(dataset="data")
    recording = table.recording(np.int64(row["id"]))
    assert recording.states[:, 0].tolist() == [5, 5, 5] and files(requested) == [] and row["url"] == cached.url
    with pytest.raises(KeyError, match="not its position"):
        table.recording(0)


def test_readers_at_once_download_each_file_once(requested):
    make_dataset("data", {0: 2, 1: 3})
    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(lambda _: [len(each.labels) for each in rollyard.dataset("data")], range(4)))
    assert read == [[2, 3]] * 4 and len(files(requested)) == 2 * len(set(files(requested))) == 10


def test_a_download_that_was_cut_is_done_again_and_leaves_nothing(requested, monkeypatch, tmp_path):
    made, read, cuts = make_dataset("data", {3: 4}), ranges._read, []

    def cut_once(path, span):
        if path.name == "front.mp4" and not cuts:
            cuts.append(path)
            span = range(100)
        yield from read(path, span)

    monkeypatch.setattr(ranges, "_read", cut_once)
    monkeypatch.setattr(WSGIRequestHandler, "protocol_version", "HTTP/1.0")  # so that it hangs up after a reply
    folder = rollyard.dataset("data", cameras=[])[0].folder
    (folder / "frames").mkdir()
    (folder / f"frames/.front.mp4.{uuid4().hex}.part").write_text("what a killed process left")
    (recording,) = rollyard.dataset("data")
    stored = storage().local_path(made.episodes.get().path) / "frames/front.mp4"
    assert cuts == [stored] and (recording.folder / "frames/front.mp4").read_bytes() == stored.read_bytes()
    assert not list(tmp_path.rglob("*.part"))


def test_a_reused_name_and_id_never_give_the_old_recording(requested):
    old = make_dataset("data", {1: 2})
    old_id, listed = old.episodes.get().pk, rollyard.dataset("data", cameras=[])
    assert listed[0].states[0, 0] == 1
    Deletion([old]).carry_out()
    new = make_dataset("data", {2: 2})
    episode = new.episodes.get()
    episode.pk = old_id  # as in a home that was made anew
    episode.save()
    new.members.update(episode=episode)
    assert [(each.id, each.states[0, 0]) for each in rollyard.dataset("data")] == [(old_id, 2)]
    with pytest.raises(rollyard.RollyardError, match="has been deleted"):
        list(listed[0].frames("front"))


def test_no_name_leads_out_of_a_recording(requested):
    episode = make_dataset("data", {1: 1}).episodes.get()
    folder = storage().local_path(episode.path)
    (folder.parent / "secret").write_text("secret")
    with pytest.raises(rollyard.RollyardError, match="has no file"):
        dashboard().get(f"recordings/{episode.pk}/frames%2F..%2F..%2Fsecret")
    with pytest.raises(rollyard.RollyardError, match="malformed key"):
        CachedRecording(dashboard(), episode.pk, "../../outside")
    with pytest.raises(RecordingError, match="No file of a recording"):
        rollyard.dataset("data")[0].file("frames/../../outside")
    (folder / "episode.json").write_text((folder / "episode.json").read_text().replace("prefix_z", "../../outside"))
    Episode.objects.update(created_at="2020-01-01T00:00Z")  # which makes it another recording
    with pytest.raises(RecordingError, match="should match pattern"):
        rollyard.dataset("data")[0]


def test_a_dataset_that_is_not_there_says_why(requested):
    run = Run.objects.create(kind="collect", params={}, status="running", progress=0.4)
    outputs.reserve("dataset", "soon", run)
    with pytest.raises(rollyard.RollyardError, match=f"still being collected: run {run.pk} is running, and 40%"):
        rollyard.dataset("soon")
    with pytest.raises(rollyard.RollyardError, match=r"No dataset is named 'son'. Known: soon"):
        rollyard.dataset("son")
    run.update(status="failed")
    with pytest.raises(rollyard.RollyardError, match="never finished"):
        rollyard.dataset("soon")


def test_samples_are_the_steps_with_frames_with_clean_padded_chunks(requested):
    make_dataset("data", {1: 6, 2: 4}, stride=4)
    samples = rollyard.dataset("data").torch(horizon=3, cameras=["wrist"])
    assert isinstance(samples, torch.utils.data.Dataset) and "frames/front.mp4" not in files(requested)
    seen = [(obs["state"].tolist(), obs["prompt"], chunk[:, 0].tolist()) for obs, chunk in samples]
    assert seen == [
        ([1, 0], "open", [100, 101, 102]),
        ([1, 4], "close", [104, 105, 105]),
        ([2, 0], "open", [200, 201, 202]),
    ]
    observation, chunk = samples[-2]
    assert observation["action_is_pad"].tolist() == [False, False, True]
    assert list(observation["images"]) == ["wrist"] and observation["state"].dtype == chunk.dtype == np.float32
    assert np.array_equal(observation["images"]["wrist"], picture(1, 4, "wrist"))
    observation["state"][:], chunk[:] = 0, 0  # as an augmentation might
    assert (samples[1][0]["state"].tolist(), samples[1][1][0, 0]) == ([1, 4], 104)


def test_history_repeats_the_first_step_and_frames_are_fitted_into_a_square(requested):
    make_dataset("data", {1: 4})
    data = rollyard.dataset("data")
    samples = data.torch(image_size=8, history=3)
    for (observation, _), steps in zip(samples, [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]], strict=True):
        assert observation["state"][:, 1].tolist() == steps
        small = [np.asarray(Image.fromarray(picture(1, step)).resize((8, 6), Image.BILINEAR)) for step in steps]
        assert np.array_equal(observation["images"]["front"], np.pad(small, ((0, 0), (1, 1), (0, 0), (0, 0))))
    assert data.torch(history=1)[0][0]["images"]["front"].shape == (1, 12, 16, 3)
    make_dataset("late", {1: 4}, first_frame=1)
    late = rollyard.dataset("late").torch(history=2)
    assert [observation["state"][:, 1].tolist() for observation, _ in late] == [[1, 2], [2, 3]]
    make_dataset("imported", {1: 6}, dropped=2)
    imported = rollyard.dataset("imported").torch(history=2)
    assert [observation["state"][:, 1].tolist() for observation, _ in imported] == [[0, 0], [0, 1], [3, 4], [4, 5]]


def test_states_alone_need_no_video_and_give_every_step(requested, monkeypatch):
    make_dataset("data", {1: 6}, stride=4)
    data = rollyard.dataset("data")
    with pytest.raises(ValueError, match=r"only 2 of its 6 steps. Collect the dataset with frame_stride=1"):
        data.torch(history=2)
    monkeypatch.setitem(sys.modules, "av", None)
    samples = data.torch(cameras=[], history=2)
    assert (len(samples), samples[5][0]["images"], samples[5][0]["state"][:, 1].tolist()) == (6, {}, [4, 5])
    with pytest.raises(ModuleNotFoundError, match="pip install av"):
        data.torch()
    assert set(files(requested)) == {"episode.json", "steps.parquet"}


def test_what_cannot_work_is_refused_before_any_video_is_downloaded(requested, monkeypatch):
    make_dataset("data", {1: 2})
    data = rollyard.dataset("data")
    for wrong in ({"horizon": 0}, {"image_size": (8, 8)}, {"history": True}, {"cameras": ["frnt"]}):
        with pytest.raises(ValueError, match=r"whole number|no camera 'frnt'. Its cameras: front, wrist"):
            data.torch(**wrong)
    with pytest.raises(ValueError, match="No step of the 0 episodes"):
        data[:0].torch()
    nearly_full = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("rollyard.notebook.samples.shutil", nearly_full)  # and not the dashboard's disk
    with pytest.raises(rollyard.RollyardError, match="smaller image_size"):
        data.torch()
    assert set(files(requested)) == {"episode.json", "steps.parquet"}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_collate_batches_without_the_dashboard(start, requested):
    make_dataset("data", {1: 3, 2: 1})
    samples = rollyard.dataset("data").torch(horizon=2)
    assert b"Bearer" not in pickle.dumps(samples)
    requested.clear()
    _, (observation, chunks) = DataLoader(samples, batch_size=2, num_workers=2, multiprocessing_context=start)
    assert chunks[..., 0].tolist() == [[102, 102], [200, 200]] and observation["prompt"] == ["close", "open"]
    assert np.array_equal(observation["images"]["front"], [picture(1, 2), picture(2, 0)]) and requested == []
