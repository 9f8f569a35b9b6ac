"""The real `lerobot` and `tensorflow-datasets` read our exports, and we import what `lerobot` writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from episodes.formats.lerobot import write as write_lerobot
from episodes.formats.rlds import write as write_rlds
from jobs.models import Dataset
from jobs.storage import storage
from rollyard.recording import Recording
from tests.support.export_fixtures import CAMERAS, dataset, make, write
from tests.support.helpers import run_now
from tests.support.peers.environments import run_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("peers")]

LEROBOTS = [("lerobot-0.3", "v2.1"), ("lerobot-0.4", "v3.0"), ("lerobot-0.7", "v3.0")]


@pytest.fixture
def read(tmp_path):
    def with_peer(peer, root, *more):
        script = "tfds_read.py" if peer == "tfds" else "lerobot_read.py"
        run_in(peer, script, root, tmp_path / "read.npz", *more, scratch=tmp_path)
        with np.load(tmp_path / "read.npz") as arrays:
            return dict(arrays)

    return with_peer


def exported(episodes, **params):
    dataset("made", episodes)
    run = run_now("export", dataset="made", **params)
    assert (run.status, run.error) == ("succeeded", "")
    return run.result["path"]


def joined(episodes, column):
    return np.concatenate([column(made)[: made.steps] for made in episodes])


def is_last(made):
    return np.arange(made.steps) == made.steps - 1


def assert_frames(found, episodes, camera, frames):
    expected = joined(episodes, lambda made: made.frames[camera])
    assert found.shape == expected.shape
    if frames == "lossless":
        assert_array_equal(found, expected)
    else:  # two of these frames differ by about 60 levels
        assert np.abs(found - expected.astype(int)).mean((1, 2, 3)).max() < 5


def assert_lerobot_read(found, episodes, frames):
    actions = joined(episodes, lambda made: made.labels)
    assert_array_equal(found["action"], actions)
    assert_array_equal(found["observation.state"], joined(episodes, lambda made: made.states))
    assert_array_equal(found["next.reward"], joined(episodes, lambda made: made.rewards))
    assert_array_equal(found["next.done"], joined(episodes, is_last))
    assert_array_equal(found["task"], joined(episodes, lambda made: [made.prompt] * made.steps))
    # A chunk of three actions is padded exactly where it would run into the next episode.
    past_the_end = joined(episodes, lambda made: np.add.outer(range(made.steps), range(3)) >= made.steps)
    assert_array_equal(found["padded"], past_the_end)
    assert_allclose([found["action mean"], found["action std"]], [actions.mean(0), actions.std(0)], atol=1e-6)
    for camera in episodes[0].frames:
        assert_frames(found[f"observation.images.{camera}"], episodes, camera, frames)


@pytest.mark.parametrize("frames", ["lossless", "lossy"])
@pytest.mark.parametrize(("peer", "version"), LEROBOTS)
def test_lerobot_loads_our_export(home, read, peer, version, frames):
    episodes = make(smooth=frames == "lossy")
    root = exported(episodes, format="lerobot", version=version, frames=frames)
    for backend in ("torchcodec", "pyav"):
        found = read(peer, root, backend)
        assert found["fps"] == 20
        assert_lerobot_read(found, episodes, frames)


@pytest.mark.parametrize(("peer", "version"), LEROBOTS)
def test_lerobot_loads_many_files_at_a_fractional_rate(tmp_path, monkeypatch, read, peer, version):
    limits = {"_CHUNK_SIZE": 2, "_DATA_FILE_MB": 4e-4, "_VIDEO_FILE_SECONDS": 0.3, "_EPISODES_PER_FILE": 2}
    for name, value in limits.items():
        monkeypatch.setattr(write_lerobot, name, value)
    episodes = make([4, 15, 3, 7, 2, 6, 4], {"odd": (35, 47)})
    root = write(write_lerobot.write_lerobot, tmp_path, episodes, dt=1001 / 30000, version=version)
    assert_lerobot_read(read(peer, root, "torchcodec"), episodes, "lossless")


@pytest.mark.parametrize(("peer", "version"), LEROBOTS)
def test_we_import_what_lerobot_writes(home, tmp_path, read, peer, version):
    episodes, root = make(cameras=CAMERAS | {"front": (64, 96)}, smooth=True), tmp_path / "theirs"
    columns = {
        "action": lambda made: made.actions,
        "observation.state": lambda made: made.states,
        "observation.images.front": lambda made: made.frames["front"],
        "observation.images.wrist": lambda made: made.frames["wrist"],
        "task": lambda made: [made.prompt] * made.steps,
        "is_last": is_last,
    }
    np.savez(tmp_path / "rows.npz", **{key: joined(episodes, column) for key, column in columns.items()})
    run_in(peer, "lerobot_write.py", tmp_path / "rows.npz", root, scratch=tmp_path)
    assert f'"{version}"' in (root / "meta/info.json").read_text()
    run = run_now("import", path=str(root), name="theirs")
    assert (run.status, run.error) == ("succeeded", "")
    ours = [
        Recording(storage().local_path(each.path)) for each in Dataset.objects.get(name="theirs").ordered_episodes()
    ]
    for made, recording in zip(episodes, ours, strict=True):
        assert (recording.info.prompt, recording.specs.control_dt) == (made.prompt, 0.05)
        assert_array_equal(recording.actions, made.actions)
        assert_array_equal(recording.states, made.states[:-1])
    seen = {camera: np.array([pixels for each in ours for _, pixels in each.frames(camera)]) for camera in CAMERAS}
    assert_frames(seen["wrist"], episodes, "wrist", "lossless")
    assert_frames(seen["front"], episodes, "front", "lossy")
    assert_array_equal(seen["front"], read(peer, root, "pyav")["observation.images.front"])


@pytest.mark.parametrize("frames", ["lossless", "lossy"])
@pytest.mark.parametrize(
    ("layout", "name", "widths", "cameras"),
    [
        ("generic", "made", (3, 1), {"front": "front_image", "wrist": "wrist_image"}),
        ("planning_twodim_dataset", None, (9, 5), {"top": "base_image"}),
        ("planning_threedim_dataset", None, (19, 11), {key: f"{key}_image" for key in ("overview", "base", "wrist")}),
    ],
)
def test_tfds_decodes_our_export(home, read, layout, name, widths, cameras, frames):
    episodes = make(cameras=dict.fromkeys(cameras, (24, 32)), widths=widths, smooth=frames == "lossy")
    found = read("tfds", exported(episodes, format="rlds", layout=layout, frames=frames))
    assert (found["name"], found["episodes"]) == (name or layout, 3)
    assert {key for key in found if key.startswith("observation/")} == {
        f"observation/{key}" for key in ("state", *cameras.values())
    }
    succeeds = joined(episodes, lambda made: is_last(made) & (made.outcome == "success"))
    assert_array_equal(found["action"], joined(episodes, lambda made: made.labels), strict=True)
    assert_array_equal(found["observation/state"], joined(episodes, lambda made: made.states), strict=True)
    assert_array_equal(found["reward"], joined(episodes, lambda made: made.rewards) if name else succeeds)
    assert_array_equal(found["is_last"], joined(episodes, is_last), strict=True)
    assert_array_equal(found["is_terminal"], succeeds)
    assert_array_equal(found["language_instruction"], joined(episodes, lambda made: [made.prompt] * made.steps))
    for camera, key in cameras.items():
        assert_frames(found[f"observation/{key}"], episodes, camera, frames)


def test_tfds_decodes_several_shards(tmp_path, monkeypatch, read):
    monkeypatch.setattr(write_rlds, "_SHARD_BYTES", 100_000)
    episodes = make([13, 1, 24, 2])
    root = write(write_rlds.write_rlds, tmp_path, episodes)
    found = read("tfds", root)
    assert len(list(root.glob("*-of-00003"))) == 3
    assert found["episode_metadata/success"].tolist() == [True, True, False, True]
    assert_frames(found["observation/front_image"], episodes, "front", "lossless")
