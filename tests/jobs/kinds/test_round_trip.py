"""Importing an export gives the dataset back, and an export can resize."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jobs.catalog import versions
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Dataset
from tests.support.export_fixtures import dataset, make, recordings_of
from tests.support.export_oracles import read_lerobot
from tests.support.helpers import run_now

pytestmark = pytest.mark.usefixtures("runs_in_process")

FORMATS = {
    "v3.0": {"format": "lerobot"},
    "v2.1": {"format": "lerobot", "version": "v2.1"},
    "rlds": {"format": "rlds"},
    "hdf5": {"format": "hdf5"},
}
# In no alphabetical order, and with names that a reader would shorten, or take for something else.
CAMERAS = {"wrist.L-1": (8, 12), "state": (6, 6), "state_image": (7, 9), "depth_rgb": (8, 8)}
ACTION = {"names": ["grip/é", "grip/é"], "low": [-0.1, 0], "high": [1 / 3, 255]}
TOLD = [
    {"task": "pick-place", "prompt": "Pick it up.", "prompts": {2: "Put it\ndown."}},
    {"task": "unspoken", "prompt": ""},
    {"task": "same", "prompt": "same"},
    {"task": "late", "prompt": "", "prompts": {1: "Now.", 2: ""}},
]


def done(run):
    assert (run.status, run.error) == ("succeeded", "")
    return run


@pytest.mark.parametrize("params", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    ("cameras", "width", "dt"), [(CAMERAS, 0, 0.0123456789), ({}, 1, 0.08)], ids=["only cameras", "only a state"]
)
def test_an_imported_export_equals_its_original_and_merges_with_it(home, params, cameras, width, dt):
    episodes = make([4, 1, 3, 3], cameras, (width, 2))
    for made in episodes:
        made.labels = made.actions
        if not cameras:  # nor may the import make these up
            made.outcome = made.rewards = None
    state = {"names": ["success"] * width, "low": [-2.5] * width, "high": [2.5] * width}
    told = [each | {"lossy_frames": bool(cameras)} for each in TOLD]
    original = dataset("original", episodes, told, dt=dt, specs={"action": ACTION, "state": state})
    path = done(run_now("export", dataset="original", **params)).result["path"]
    done(run_now("import", path=path, name="copy"))
    assert Dataset.objects.get(name="copy").specs == original.specs
    kept = {"task", "prompt", "prompts", "outcome", "steps", "lossy_frames", "content_hash"}
    for made, one, other in zip(episodes, recordings_of("original"), recordings_of("copy"), strict=True):
        assert other.info.model_dump(include=kept) == one.info.model_dump(include=kept)
        assert_array_equal(other.actions, made.actions)
        assert_array_equal(other.column("reward"), made.rewards)
        for camera, frames in made.frames.items():
            assert_array_equal([pixels for _, pixels in other.frames(camera)], frames[:-1])
    both = versions.merged(original, {"name": "both", "others": ["copy"]})
    assert both.task_counts == {"pick-place": 2, "unspoken": 2, "same": 2, "late": 2}


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"control_dt": 0.08}, "rate: 12.5 Hz, not 20 Hz"),
        ({"control_dt": 0.05000000000000001}, "rate: a step lasts 0.05000000000000001 s, not 0.05 s"),
        ({"cameras": []}, "cameras: none, not top"),
        ({"cameras": [{"name": "top", "height": 6, "width": 8}]}, "cameras: top is 8×6, not 4×4"),
        ({"state": {"names": ["s0", "x", "y"]}}, "state: value 2 is named 'x', not 's1' (and 1 more)"),
        ({"action": {"names": ACTION["names"]}}, "action: it has no lower bounds, unlike the other"),
        ({"action": ACTION | {"high": [1 / 3, 1]}}, "action: the upper bound of 'grip/é' is 1.0, not 255.0"),
        ({"state": {"names": ["s0"]}, "control_dt": 1}, "state: 1 value, not 3; in rate: 1 Hz, not 20 Hz"),
    ],
)
def test_a_refused_merge_says_what_differs(records, member, change, told):
    top = [{"name": "top", "height": 4, "width": 4}]
    specs = {"cameras": top, "state": {"names": ["s0", "s1", "s2"]}, "action": ACTION, "control_dt": 0.05}
    sizes = {"episode_count": 1, "step_count": 1, "task_counts": {}}
    ours = Dataset.objects.create(name="ours", specs=specs, **sizes)
    Dataset.objects.create(name="theirs", specs=specs | change, **sizes)
    with pytest.raises(BadParameters) as refusal:
        versions.merged(ours, {"name": "both", "others": ["theirs"]})
    assert refusal.value.errors == {"others": f"theirs differs in {told}."}
    assert member.get(f"/datasets/{ours.pk}/merge/").context["unlike"][0][1] == told.split("; in ")


def test_an_export_fits_frames_into_a_square(home):
    episodes = make([3], {"wide": (35, 70)})
    episodes[0].frames["wide"][:] = np.uint8([[10, 100, 200], [20, 110, 210], [30, 120, 220], [0, 0, 0]])[:, None, None]
    dataset("data", episodes)
    expected = np.zeros((3, 32, 32, 3), np.uint8)
    expected[:, 8:24] = episodes[0].frames["wide"][:3, :16, :32]
    with h5py.File(done(run_now("export", dataset="data", format="hdf5", image_size=32)).result["path"]) as file:
        assert_array_equal(file["data/demo_0/obs/wide_image"], expected)
        assert json.loads(file["data"].attrs["rollyard"])["cameras"] == {"obs/wide_image": "wide"}
    run = done(run_now("export", dataset="data", frames="lossy", crf=1, image_size=32))  # whose odd size is no obstacle
    info, [found] = read_lerobot(Path(run.result["path"]))
    assert info["features"]["observation.images.wide"]["shape"] == [32, 32, 3]
    assert np.abs(found["observation.images.wide"] - expected.astype(int)).mean() < 5
    for more, words in [({"frames": "lossy"}, "even size"), ({"cameras": "none"}, "no frames to resize")]:
        with pytest.raises(BadParameters, match=words):
            launch("export", {"dataset": "data", "image_size": 33, **more})


def test_a_simulators_noisy_episodes_come_back_as_their_labels(home):
    done(run_now("collect", benchmark="toy/pair", episodes=1, frame_stride=4, name="original"))
    done(run_now("import", path=done(run_now("export", dataset="original")).result["path"], name="copy"))
    original = Dataset.objects.get(name="original")
    assert versions.merged(original, {"name": "both", "others": ["copy"]}).task_counts == {"point": 2, "point-too": 2}
    for one, other in zip(recordings_of("original"), recordings_of("copy"), strict=True):
        assert (other.info.prompt, other.info.outcome) == (one.info.prompt, one.info.outcome)
        assert_array_equal(other.labels, one.labels)
