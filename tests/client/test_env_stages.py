"""A user's environment reports its own stages, events and positions, and no policy sees them."""

import re
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from websockets.sync.server import serve

from episodes.formats.read_rollyard import Copier
from episodes.formats.sources import SourceError, Warnings
from episodes.recorder import write_info
from jobs.catalog.episode_records import episode_record
from jobs.processes.servers import start_env_server
from jobs.rollout.loop import run_episode
from jobs.rollout.progress import Progress
from jobs.rollout.settings import EpisodeSettings
from rollyard import RollyardError, codec
from rollyard.env.events import MOST_EVENT_NAMES
from rollyard.env.handler import RequestHandler
from rollyard.env.serving import prepare
from rollyard.env.trial import Options
from rollyard.keys import EpisodeKey
from rollyard.recording import EpisodeInfo, Recording
from simulators.client import EnvClient
from simulators.remote.entry import ENTRY as REMOTE
from tests.support.helpers import constant, external_server, remote
from tests.support.lab_envs import Crane

REPORTED = {"stages": ["grasped", "aligned"], "events": ["dropped"], "positions": {"object": "cube"}}


def prepared(make_env=Crane, **reported):
    return prepare(make_env, "lab", Options(), reported=REPORTED | reported)


@contextmanager
def listening(benchmark, change=lambda reply: reply):
    def answer(connection):
        handler = RequestHandler(benchmark.simulator())
        for message in connection:
            connection.send(codec.encode(change(handler.answer(codec.decode(message)))))

    with serve(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def rolled_out(url, folder):
    """The recording, and what the policy's server was sent."""
    settings = EpisodeSettings(EpisodeKey(task="lab", split="test", seed=0, index=0))
    with (
        external_server(constant([0], 2)) as (policy_url, requests),
        closing(remote(policy_url)) as policy,
        closing(EnvClient(url)) as env,
    ):
        run_episode(env, policy, settings, folder)
    return Recording(folder), requests


def test_events_are_recorded_when_they_begin_and_reach_no_policy(tmp_path):
    with listening(prepared()) as url:
        recording, requests = rolled_out(url, tmp_path / "with")
    info = recording.info
    assert info.events == [(3, "grasped"), (6, "dropped"), (8, "grasped")]
    assert (info.stages, info.stage) == (["grasped", "aligned", "succeeded"], "grasped")
    assert recording.positions["object"].tolist() == [[0.25, step, 0] for step in range(11)]
    assert info.specs.state.size == 1  # the angle: a guess would otherwise take in the cube and the flag
    with listening(prepare(Crane, "lab", Options(state=["angle"]))) as url:
        _, unreported = rolled_out(url, tmp_path / "without")
    assert len(requests) == 5
    np.testing.assert_equal(requests, unreported)


def test_a_stage_of_its_own_that_is_not_reached_is_the_cause(tmp_path):
    with listening(prepared()) as url:
        assert rolled_out(url, tmp_path)[0].info.cause == "never aligned"


def test_an_external_servers_reports_come_through_the_remote_simulator(tmp_path):
    with listening(prepared()) as url:
        config = REMOTE.config(url=url, tasks="lab").model_dump(mode="json")
        with closing(start_env_server(REMOTE.adapter, config)) as server:
            recording, _ = rolled_out(server.url, tmp_path)
    assert (recording.info.stage, len(recording.info.events), recording.info.object_start) == ("grasped", 3, [0.25, 0])


def test_a_download_keeps_its_stage_when_it_is_imported_and_damaged_positions_are_refused(tmp_path):
    with listening(prepared()) as url:
        recording, _ = rolled_out(url, tmp_path / "original")
    [(folder, info)] = Copier([recording.folder], Warnings()).convert(tmp_path / "copy", 0, 1)
    row = episode_record(info)
    assert (row.stage, row.cause, row.object_start) == ("grasped", "never aligned", [0.25, 0])
    write_info(folder, info.model_copy(update={"position_names": ["object", "hand"]}))
    with pytest.raises(SourceError, match="lacks the positions of object, hand"):
        list(Copier([folder], Warnings()).convert(tmp_path / "again", 0, 1))


def test_tasks_can_have_stages_of_their_own():
    stages = {"one": ["grasped", "succeeded"], "two": {"held": lambda obs: obs["grasped"], "aligned": "aligned"}}
    reported = {"stages": stages, "positions": ["cube"], "events": {"holding": "grasped"}}
    simulator = prepare({"one": Crane, "two": Crane}, "lab", Options(), reported=reported).simulator()
    assert [simulator.reset({"task": task, "seed": 0}).stages for task in stages] == [["grasped"], ["held", "aligned"]]


@pytest.mark.parametrize(
    ("reported", "message"),
    [
        ({"stages": ["grapsed"]}, "stages: in a whole episode, neither the info nor the observation had 'grapsed'"),
        ({"stages": ["grasped", "grasped"]}, "listed only once"),
        ({"stages": ["succeeded", "grasped"]}, "leave them out"),
        ({"stages": [f"s{number}" for number in range(21)]}, "at most 20 stages"),
        ({"stages": 3}, "must be a list of names"),
        ({"events": {"x" * 41: "dropped"}}, "1 to 40 printable characters"),
        ({"events": {"grasped": "dropped"}}, "'grasped' is the name of a stage already"),
        ({"events": {"fell": 3}}, "give a key or a function for 'fell'"),
        ({"events": {"far": lambda: 0.3}}, "'far' must be true or false, not 0.3"),
        ({"events": ["cube"]}, "'cube' must be true or false"),
        ({"positions": ["angle"]}, "'angle' must be two or three finite numbers"),
        ({"positions": {"hand": lambda: [0, np.nan]}}, "'hand' must be two or three finite numbers"),
    ],
)
def test_a_mistake_is_named_before_anything_is_served(reported, message):
    with pytest.raises(RollyardError, match=re.escape(message)):
        prepared(**reported)


@pytest.mark.parametrize(
    ("instead", "message"),
    [
        ({"events": "grasped"}, "must be a list of names"),
        ({"events": ["a\0b"]}, "printable characters"),
        ({"positions": {"object": [0, 1]}}, "three finite numbers for each of object"),
        ({"positions": {"object": [0, 1, float("inf")]}}, "three finite numbers for each of object"),
        ({"positions": {"other": [0, 1, 2]}}, "three finite numbers for each of object"),
    ],
)
def test_a_bad_report_ends_its_episode_with_an_error_and_a_readable_recording(instead, message, tmp_path):
    def spoil(reply):
        for frame in reply.get("frames", ()):
            frame.update(instead if frame["positions"]["object"][1] == 5 else {})
        return reply

    with listening(prepared(), spoil) as url:
        recording, _ = rolled_out(url, tmp_path)
    info = recording.info
    assert (info.outcome, info.stage, info.cause, len(recording.positions["object"])) == ("error", "grasped", "", 5)
    assert "step 5" in info.error
    assert message in info.error


@pytest.mark.parametrize("positions", [{"object": [0, 1, float("nan")]}, 7, {"": [0, 1, 2]}])
def test_a_bad_report_at_the_reset_is_recorded_like_a_failed_reset(positions, tmp_path):
    with listening(prepared(), lambda reply: reply | {"positions": positions}) as url:
        recording, requests = rolled_out(url, tmp_path)
    assert (recording.info.outcome, recording.info.steps, recording.positions, requests) == ("error", 0, {}, [])
    assert "step 0" in recording.info.error and recording.info.specs is None


def test_a_recording_holds_as_many_events_as_a_server_can_report_and_no_more():
    names = [f"event {number}" for number in range(MOST_EVENT_NAMES)]
    progress = Progress([], frame := SimpleNamespace(positions={}, events=names, goal_met=False))
    for _ in range(119):
        progress.add(frame)
    written = progress.completed(EpisodeInfo(task="lab")).model_dump()
    kept = EpisodeInfo(**written).events
    assert [step for step, name in kept if name == names[7]] == [*range(99), 119]
    with pytest.raises(ValidationError, match="at most 5000"):
        EpisodeInfo(**written | {"events": [*kept, kept[0]]})
