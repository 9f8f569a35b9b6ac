"""A Git LFS pointer is named as one, in place of any file that Rollyard reads."""

from types import SimpleNamespace

import pytest

from episodes.formats.sources import SourceError
from jobs.storage import uploads
from policies.checkpoint import CheckpointError, load_model
from rollyard.errors import RollyardError
from rollyard.lfs import pointer_within
from rollyard.policy.weights import weights_hash
from rollyard.recording import EpisodeInfo, Recording, RecordingError
from rollyard.training.run import take_snapshot
from tests.support.checkpoint_folders import POINTER
from tests.support.import_fixtures import converted
from tests.support.uploading import write_files


def naming(file):
    return f"{file} is a Git LFS pointer.*`git lfs pull`"


def test_a_file_that_only_mentions_git_lfs_is_no_pointer(tmp_path):
    write_files(tmp_path, {"README": b"See " + POINTER, "long": POINTER + bytes(2000), ".git/lfs/bad": POINTER})
    assert pointer_within(tmp_path) is None


def test_weights_that_name_a_policy(tmp_path):
    write_files(tmp_path, {"config.json": b"{}", "inner/last.pt": POINTER})
    for weights in (tmp_path, str(tmp_path / "inner/last.pt")):
        with pytest.raises(RollyardError, match=naming("last.pt")):
            weights_hash(weights)


def test_a_logged_checkpoint_is_not_even_copied(tmp_path):
    said, path = [], write_files(tmp_path, {"last.pt": POINTER}) / "last.pt"
    assert take_snapshot(SimpleNamespace(warn=said.append), path, 1, {}) is None
    assert f"{path} is a Git LFS pointer" in said[0]


@pytest.mark.parametrize("name", ["checkpoint.json", "params/d/0a1b"])
def test_a_native_checkpoint(tmp_path, name):
    with pytest.raises(CheckpointError, match=naming(name)):
        load_model(write_files(tmp_path, {"checkpoint.json": b"{}"} | {name: POINTER}))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("episode.json", repr),
        ("steps.parquet", lambda recording: recording.column("state")),
        ("streams/z.parquet", lambda recording: recording.stream("z")),
        ("frames/top.mp4", lambda recording: list(recording.frames("top"))),
    ],
)
def test_a_recording(tmp_path, name, read):
    info = EpisodeInfo(task="pour", streams={"z": [2]}, frame_steps={"top": [0]}).model_dump_json().encode()
    with pytest.raises(RecordingError, match=naming(name)):
        read(Recording(write_files(tmp_path, {"episode.json": info} | {name: POINTER})))


def test_a_zip(tmp_path, settings):
    folder = write_files(tmp_path / "clone", {"demos.zip": POINTER})
    for path in (folder, folder / "demos.zip"):
        with pytest.raises(SourceError, match=naming("demos.zip")):
            converted(path, tmp_path)
    settings.MEDIA_ROOT = tmp_path / "storage"
    with pytest.raises(SourceError, match=naming("demos.zip")):
        uploads.receive("demos.zip", [POINTER])
    assert not list(settings.MEDIA_ROOT.rglob("*.zip"))
