"""Other people's policy servers, which remember, restart, repeat themselves and exaggerate."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest

from jobs.launch import registered_servers
from jobs.queue import lifecycle
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from policies.base import PolicyUnusable
from policies.correction.tuples import cache_chunks
from policies.serving import link, metadata
from policies.serving.remote import Endpoint, RemoteChunkPolicy
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from tests.support.helpers import remote, run_now, work
from tests.support.reading import board
from tests.support.scripted_servers import counting, counts, recordings, scripted, still
from tests.support.synthetic import evaluation

pytestmark = pytest.mark.usefixtures("runs_in_process")
PROTOCOLS = ["openpi", "behavior", "vla_eval"]
TOY = {"benchmark": "toy/never", "max_steps": 5}
CLEAN = [1, 2, 3, 4, 5]


@pytest.fixture
def roll_out(toy, tmp_path):
    def roll_out(server, episodes=1, steps=5, **options):
        settings = EpisodeSettings(EpisodeKey(task="never", split="test", seed=0, index=0), steps)
        folders = [tmp_path / str(number) for number in range(episodes)]
        with closing(remote(server.url, protocol=server.protocol, **options)) as policy:
            for folder in folders:
                run_episode(toy, policy, settings, folder)
        return [Recording(folder) for folder in folders]

    return roll_out


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_state_on_a_connection_never_reaches_the_next_episode(roll_out, protocol):
    with scripted(counting, protocol=protocol) as server:
        assert list(map(counts, roll_out(server, episodes=3))) == [CLEAN] * 3


def test_encoding_recordings_gives_each_a_connection_and_starts_over_after_losing_one(roll_out, tmp_path):
    def hangs_up_once(server, request):
        return server.here.connection.close() if server.steps == 3 else counting(server, request)

    with scripted(counting) as server:
        (recording,) = roll_out(server)
    with scripted(hangs_up_once) as server, closing(RemoteChunkPolicy(Endpoint(server.url), recording.specs)) as base:
        for name in "ab":
            cache_chunks(base, 0, recording, tmp_path / f"{name}.npz")
            assert np.rint(100 * np.load(tmp_path / f"{name}.npz")["chunk"][:5, 0, 0]).tolist() == CLEAN


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("at", "late"), [(2, False), (5, False), (3, True)])
def test_a_reply_that_nobody_asked_for_makes_just_that_episode_an_error(roll_out, protocol, at, late):
    def repeats_once(server, request):
        if (len(server.requests), len(server.here.requests)) == (1, at):
            server.reply(counting(server, request))
        if late and len(server.requests) == 1:
            time.sleep(0.1)  # so no stray reply is ever waiting when the next request goes out
        return counting(server, request)

    with scripted(repeats_once, protocol=protocol) as server:
        spoilt, whole = roll_out(server, episodes=2)
    assert (spoilt.info.outcome, whole.info.outcome, counts(whole)) == ("error", "failure", CLEAN)
    assert "nobody asked for" in spoilt.info.error or "answered request" in spoilt.info.error


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_after_a_server_was_away_the_episode_starts_again(roll_out, protocol):
    def restarts_once(server, request):
        if (len(server.requests), len(server.here.requests)) != (1, 3):
            return counting(server, request)
        server.stop_listening()
        threading.Timer(0.6, server.start).start()
        return server.here.connection.close_socket()

    with scripted(restarts_once, protocol=protocol) as server:
        (recording,) = roll_out(server)
    assert (recording.info.outcome, counts(recording)) == ("failure", CLEAN)
    assert list(map(len, server.used)) == [3, 5]
    assert [step for step, _ in recording.frames("front")] == [0, 1, 2, 3, 4, 5]


def test_reconnecting_is_bounded(roll_out, monkeypatch):
    with scripted(lambda server, request: server.here.connection.close()) as server:
        (recording,) = roll_out(server)
    assert (recording.info.outcome, list(map(len, server.used))) == ("error", [1, 1, 1])

    def leaves(server, request):
        server.stop_listening()
        server.here.connection.close_socket()

    monkeypatch.setattr(link, "_RECONNECT_SECONDS", 0.3)
    with scripted(leaves) as server, pytest.raises(PolicyUnusable, match=r"after trying for 0\.3 s"):
        roll_out(server)


def test_a_run_stops_when_the_metadata_changes_and_retry_keeps_the_first(home):
    def becomes_another(server, request):
        if len(server.used) == 2 and not switched:
            switched.append(True)
            server.metadata = first | {"model": {"name": "b"}}
        return still(server, request)

    first, switched = {"model": {"name": "a"}, "pose": np.array([0.5, np.nan]), "note": "s3cret\0"}, []
    with scripted(becomes_another, first) as server:
        registered_servers.register({"name": "lab", "url": server.url, "api_key": "s3cret"})
        run = run_now("evaluate", policy="lab", episodes=3, ignore_mismatch=True, **TOY)
        for _ in range(2):
            assert (run.status, run.episodes.count(), len(server.used)) == ("failed", 2, 2)
            assert 'model.name was "a" and is now "b"' in run.error
            if len(switched) == 2:
                server.metadata = first
            switched.append(True)
            lifecycle.retry(run)
            run = work(run)
    assert (run.status, run.result["failures"]) == ("succeeded", 3)
    assert run.server_metadata == {"model": {"name": "a"}, "pose": [0.5, "nan"], "note": "[key]"}
    assert len(run.platforms) == 1 and run.platforms != ["unknown"]


@pytest.mark.postgresql
def test_metadata_is_unchanged_after_the_database_has_held_it(records):
    """PostgreSQL returns a large float as an integer, and not the one that equals it."""
    sent = metadata.storable({"high": [np.finfo(np.float32).max, 1e30, 1e-30, 2.0, -0.0]}, str)
    run = evaluation("a", "S", server_metadata=sent)
    run.refresh_from_db()
    assert metadata.changes(run.server_metadata, sent) == []


EXAGGERATED = [[1e30, 0], [0, -2.5], [1.5, 0], [0, 0], [-1, 1], [1e30, 1e30]]  # the last is never executed


def test_the_run_and_its_row_give_the_share_of_actions_far_out_of_bounds(home, member):
    with scripted(lambda server, request: EXAGGERATED) as server:
        run = run_now("evaluate", policy=server.url, episodes=2, **TOY)
    assert member.get(f"/api/v1/runs/{run.pk}").json()["out_of_bounds"] == 0.4
    assert board(member, "toy/never")["rows"][0]["out_of_bounds"] == 0.4
    assert [each.info.metrics["out_of_bounds_steps"] for each in recordings(run)] == [2, 2]


def test_a_collection_counts_no_noise_as_out_of_bounds(home):
    with scripted(lambda server, request: EXAGGERATED) as server:
        run = run_now("collect", policy=server.url, episodes=2, noise=2, **TOY)
    assert list(run.episodes.values_list("out_of_bounds", flat=True)) == [2, 2]


@pytest.mark.parametrize("schedule", [{}, {"execute": 200, "delay": 3}])
def test_a_huge_chunk_is_cut_to_the_steps_that_remain(roll_out, schedule):
    with scripted(lambda server, request: np.linspace([0, 0], [1, 0], 300_000)) as server:
        (recording,) = roll_out(server, steps=300, **schedule)
    assert (recording.info.outcome, recording.info.steps) == ("failure", 300)
    assert recording.stream("chunk")[1].shape[1:] == (300, 2)
    np.testing.assert_allclose(recording.actions[:200, 0], np.arange(200) / 299_999, rtol=1e-5)
