"""Generated input, for the API, the protocol decoders and the dataset readers. Each must refuse in its own words."""

import os
import shutil
from contextlib import closing, suppress
from itertools import combinations

import h5py
import msgpack
import numpy as np
import pytest
import schemathesis
from django.core import signals
from django.core.wsgi import get_wsgi_application
from django.db import close_old_connections
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from toy_simulator import Toy

from episodes.formats import key_choice
from episodes.formats.detect import open_source
from episodes.formats.exporting import Demo, recorded_frames, survey
from episodes.formats.hdf5.write import write_hdf5
from episodes.formats.importing import Converter
from episodes.formats.lerobot.write import write_lerobot
from episodes.formats.read_rollyard import Copier
from episodes.formats.rlds.write import write_rlds
from episodes.formats.sources import SourceError, Warnings
from jobs.launch.launching import launch
from policies.base import PolicyError, checked_actions
from rollyard import codec
from rollyard.env import server
from rollyard.env.handler import RequestHandler
from rollyard.recording import Recording
from tests.support.training import numbered
from webapp.access import member_named
from webapp.api.routes import api
from webapp.models import ApiToken

# These formats have no checksum on these parts, so no reader can tell changed bytes there from other values.
UNCHECKED = {".mp4": {"pixels"}, ".hdf5": {"actions", "states", "pixels"}}
ROUNDS = int(os.environ.get("ROLLYARD_FUZZ_ROUNDS", "1"))  # more for a longer hunt
LENIENT = {"suppress_health_check": list(HealthCheck), "phases": [Phase.generate]}
WORDS = [
    "cmd",
    "reset",
    "step",
    "observe",
    "token",
    "task",
    "point",
    "seed",
    "action",
    "actions",
    "render",
    "max_steps",
]
MARKS = [b"__ndarray__", b"__npgeneric__", b"data", b"dtype", b"shape"]
DTYPES = ["<f4", "|u1", "O", "V8", "<U0", "S0", "<U9", "M8[s]", "(2,2)f4", "f4,f4", "<i8", "?", "T", ""]
LEAVES = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary(max_size=16)
ARRAYS = st.fixed_dictionaries(
    {b"dtype": st.sampled_from(DTYPES), b"data": LEAVES, b"shape": st.lists(st.integers(-2, 2**40), max_size=3)},
    optional=dict.fromkeys(MARKS[:2], st.just(True)),
)
VALUES = st.recursive(
    LEAVES | ARRAYS | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS + MARKS), inner, max_size=4),
    max_leaves=8,
)
FRAMES = st.binary(max_size=40) | st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=4).map(msgpack.packb)


@settings(max_examples=300 * ROUNDS, **LENIENT)
@given(FRAMES | st.integers(1, 100_000).map(lambda depth: b"\x81\xa1a" * depth + b"\x00"))
def test_any_frame_is_decoded_or_refused_and_the_env_server_always_answers(frame):
    with suppress(codec.CodecError):
        for value in codec.decode(frame).values():
            with suppress(PolicyError):
                assert np.isfinite(checked_actions(value, 2)).all()
    handler = RequestHandler(Toy({"height": 8, "width": 8}))
    handler.answer({"cmd": "reset", "token": {"task": "point", "seed": 0}})
    assert isinstance(codec.decode(server._reply(handler, frame)), dict)


@pytest.fixture(scope="module", params=["hdf5", "rlds", "v2.1", "v3.0", "rollyard"])
def sound(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    recordings = [numbered(root / "rollyard", number, 3) for number in range(2)]
    contents = survey("data", recordings[0].specs, recordings, print)
    demos = (Demo.of(each, recorded_frames(each, ["front"]), labels=False) for each in recordings)
    if request.param == "hdf5":
        write_hdf5(root / "hdf5", contents, demos)
    elif request.param == "rlds":
        write_rlds(root / "rlds", contents, demos, layout="generic", quality=None)
    elif request.param != "rollyard":
        write_lerobot(root / request.param, contents, demos, version=request.param, crf=None)
    assert imported(root / request.param, root / "out") == ([written(0), written(1)], [])
    return root / request.param


def imported(path, work):
    """Each episode's numbers, as `written` gives them, and the warnings."""
    source = open_source(str(path), work / "downloads", warnings := Warnings())
    if isinstance(source, list):
        episodes = Copier(source, warnings).convert(work, 0, len(source))
    else:
        source.survey()
        episodes = Converter(source, key_choice.choose(source, {}), "data").convert(work)
    with closing(episodes):
        recordings = [Recording(folder) for folder, _ in episodes]
    return [
        {
            "actions": each.actions.tolist(),
            "states": each.states[: each.info.steps].tolist(),
            "pixels": [pixels[8, 8, :2].tolist() for name in each.info.frame_steps for _, pixels in each.frames(name)],
        }
        for each in recordings
    ], warnings.sentences()


def written(number):
    return {part: [[number, step] for step in range(3)] for part in ("actions", "states", "pixels")}


@settings(max_examples=25 * ROUNDS, **LENIENT)
@given(st.integers(0, 2**32))
def test_a_damaged_dataset_is_refused_or_gives_what_was_written(sound, tmp_path_factory, seed):
    work, random = tmp_path_factory.mktemp("damaged"), np.random.default_rng(seed)
    files = sorted(each for each in shutil.copytree(sound, work / "data").rglob("*") if each.is_file())
    file = files[random.integers(len(files))]
    data, place = bytearray(file.read_bytes()), int(random.integers(max(1, file.stat().st_size)))
    patch = [b"", b"\xff" * 8, b"\x00" * 8, b"9" * 12, b"-", b"null", random.bytes(1)][random.integers(7)]
    data[place : place + len(patch) if patch else None] = patch
    file.write_bytes(data)
    with suppress(SourceError):
        episodes, warnings = imported(work / "data", work / "out")
        require_faithful(episodes, warnings, file.suffix)
    shutil.rmtree(work)


def require_faithful(episodes, warnings, damaged):
    """No episode is invented, doubled or reordered, none is lost or cut in silence, and at most one is altered."""
    assert len(episodes) == 2 or (len(episodes) < 2 and warnings)

    def differences(episode, number):
        # A damaged name can take a camera or the state out of the whole dataset, as its preview then shows.
        named = {part for part in episode if part == "actions" or any(np.size(each[part]) for each in episodes)}
        assert warnings or all(len(episode[part]) == 3 for part in named)
        return {part for part in named if episode[part] != written(number)[part][: len(episode[part])]}

    def explains(numbers):
        found = list(map(differences, episodes, numbers))
        return set().union(*found) <= UNCHECKED.get(damaged, set()) and sum(map(bool, found)) <= 1

    assert any(map(explains, combinations(range(2), len(episodes)))), episodes


def test_damage_that_a_library_would_paint_over_is_refused_or_named(tmp_path):
    video = numbered(tmp_path / "video", 0, 3).folder / "frames/front.mp4"
    data = bytearray(video.read_bytes())
    data[-200:-192] = bytes(8)
    video.write_bytes(data)
    with pytest.raises(SourceError, match="Cannot read the 3 frames"):
        imported(tmp_path / "video", tmp_path / "out")

    info = numbered(tmp_path / "unlisted", 0, 3).folder / "episode.json"
    info.write_text(info.read_text().replace("frame_steps", "frame_stops"))
    with pytest.raises(SourceError, match="which steps the frames of 'front' belong to"):
        imported(tmp_path / "unlisted", tmp_path / "out")

    with h5py.File(tmp_path / "interrupted.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.ones((3, 2))
        frames = file.create_dataset("data/demo_0/obs/front", (3, 16, 16, 3), np.uint8, chunks=(1, 16, 16, 3))
        frames[:2] = 9
    (episode,), warnings = imported(tmp_path / "interrupted.hdf5", tmp_path / "out")
    assert episode["pixels"] == [[9, 9]] * 2 and "Some steps have no frame of obs/front" in " ".join(warnings)


def test_a_video_in_an_unknown_codec_is_refused(tmp_path):
    video = numbered(tmp_path / "data", 0, 3).folder / "frames/front.mp4"
    video.write_bytes(video.read_bytes().replace(b"avc1", b"zzzz"))
    with pytest.raises(SourceError, match="no video in a known codec"):
        imported(tmp_path / "data", tmp_path / "out")


@pytest.fixture
def schema(records, monkeypatch):
    """As a member of a deployment, who can name no path or host. Runs are only queued."""
    monkeypatch.setattr("jobs.queue.dispatch.send", lambda *_: None)
    for signal in (signals.request_started, signals.request_finished):
        signal.disconnect(close_old_connections)
    launch("evaluate", {"policy": "zero", "benchmark": "toy/point"}, inline=True)
    loaded = schemathesis.openapi.from_dict(dict(api.get_openapi_schema(path_prefix="/api/v1/")))
    loaded.app = get_wsgi_application()
    yield loaded
    for signal in (signals.request_started, signals.request_finished):
        signal.connect(close_old_connections)


def test_schemathesis_finds_no_server_error(schema):
    headers, statuses = {"Authorization": f"Bearer {ApiToken.issue(member_named('ada'))}"}, set()
    for operation in (each.ok() for each in schema.get_all_operations()):
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])

        @settings(max_examples=(30 if operation.body else 6) * ROUNDS, **LENIENT)
        @given(cases)
        def probe(case):
            statuses.add(case.call_and_validate(headers=headers, checks=[not_a_server_error]).status_code)

        with suppress(Unsatisfiable):
            probe()
    assert {200, 404, 422} <= statuses and 401 not in statuses
