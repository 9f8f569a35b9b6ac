"""An external policy server gets one episode at a time, whoever asks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import numpy as np
import pytest
from django.db import connection
from django.utils import timezone
from openpi_client import msgpack_numpy
from websockets.sync.client import connect

from jobs.errors import BadParameters
from jobs.launch import registered_servers
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Output, Run, ServerLease, Worker, WorkItem
from jobs.queue import claims, dispatch, scheduling
from jobs.serving import external_servers
from jobs.serving.external_servers import ExternalServer
from policies.serving.remote import Endpoint, RemoteChunkPolicy
from policies.serving.server import Serving, open_server
from rollyard.specs import Specs, VectorSpec
from tests.jobs.recipes.setting_up import write_recipes
from tests.support import synthetic
from tests.support.helpers import next_run, serving, wait_until, workers
from tests.support.scripted_servers import counting, counts, recordings, scripted, still

TOY = {"benchmark": "toy/never", "episodes": 4, "max_steps": 5}
ADDRESS = "ws://gpu-1.invalid:8000"  # no process is started for it


def queue(policy=ADDRESS, kind="evaluate", **params):
    return launch(kind, TOY | {"policy": policy} | params)


def worker(*busy):
    fields = {"slots": 4, "capabilities": [("simulator", "toy")], "run_ids": [run.pk for run in busy]}
    return Worker.objects.update_or_create(name="one", defaults=fields)[0]


@pytest.mark.postgresql
def test_a_server_with_one_counter_for_all_connections_serves_two_runs_on_three_workers(home):
    def shared_counter(server, request):
        time.sleep(0.04)
        return [[server.steps / 100, 0]]

    with scripted(shared_counter, protocol="behavior") as server:
        alias = f"ws://LOCALHOST:{server.port}/"
        registered_servers.register({"name": "comet", "url": alias, "protocol": "behavior"})
        first = launch("evaluate", TOY | {"policy": server.url, "protocol": "behavior"}, inline=True)
        second = launch("collect", TOY | {"policy": "comet", "noise": 0}, inline=True)
        with workers(first, 2), workers(second):
            pass
    assert [counts(each) for run in (first, second) for each in recordings(run)] == [[1, 2, 3, 4, 5]] * 8
    assert not ServerLease.objects.exists()


@pytest.mark.parametrize("lifted_by", ["registration", "metadata"])
def test_a_stateless_server_or_one_of_ours_gets_episodes_at_once(home, lifted_by):
    both_asking = threading.Barrier(2, timeout=60)

    def waits_for_another(server, request):
        both_asking.wait()
        return still(server, request)

    declared, metadata = ({"connections": 2}, {}) if lifted_by == "registration" else ({}, {"rollyard": {"horizon": 8}})
    with scripted(waits_for_another, metadata) as server:
        registered_servers.register({"name": "lab", "url": server.url, **declared})
        with workers(run := launch("evaluate", TOY | {"policy": "lab", "episodes": 2}, inline=True), 2):
            pass
    assert (run.result.get("failures"), run.connections) == (2, declared.get("connections"))


@pytest.mark.postgresql
def test_a_run_waits_for_its_turn_without_a_slot_and_says_so(records):
    first, second, other = queue(), queue("ws://GPU-1.invalid:8000/"), queue("zero")
    assert next_run(worker()) == first
    assert next_run(worker(first)) == other  # while the first process is still starting
    claim = claims.claim_next(first.pk, "a")
    assert [claims.claim_next(run.pk, "b") for run in (first, second)] == [None, None]
    assert list(dispatch.claimable()) == [other]
    waiting = f"its turn at the policy server gpu-1.invalid:8000, which is in use by run {first.pk}"
    assert [scheduling.queued_for(run) for run in Run.objects.order_by("pk")[:2]] == [None, waiting]

    with claim.committing():
        pass
    assert claims.claim_next(second.pk, "b") is None and claims.claim_next(first.pk, "a")
    assert not scheduling.should_preempt(first.pk, "one")
    queue(priority="high")
    assert scheduling.should_preempt(first.pk, "one")


@pytest.mark.parametrize("killed", ["in an episode", "between two"])
@pytest.mark.postgresql
def test_the_turn_of_a_killed_worker_lapses(records, killed):
    first, second = queue(), queue()
    claim, long_ago = claims.claim_next(first.pk, "dead"), timezone.now() - timedelta(hours=1)
    assert claims.claim_next(second.pk, "b") is None
    if killed == "in an episode":
        WorkItem.objects.update(heartbeat_at=long_ago)
        claims.release_silent()
    else:
        with claim.committing():
            ServerLease.objects.update(heartbeat_at=long_ago)
    assert claims.claim_next(second.pk, "b")
    claims.heartbeat("dead")  # it was only stalled
    assert claims.claim_next(first.pk, "dead") is None


@pytest.mark.postgresql
def test_of_runs_that_claim_at_the_same_moment_one_gets_the_turn(home):
    def claim(run):
        with closing(connection):
            together.wait()
            return bool(claims.claim_next(run.pk, f"holder {run.pk}"))

    runs, together = [queue() for _ in range(6)], threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(claim, runs)) == 1


@pytest.mark.postgresql
def test_connections_lifts_the_limit_but_not_for_another_run(records):
    wide, narrow = queue(connections=2), queue()
    held = [claims.claim_next(wide.pk, holder) for holder in "abc"]
    assert list(map(bool, held)) == [True, True, False]
    held[0].release("Stopped.")
    assert claims.claim_next(narrow.pk, "d") is None
    held[1].release("Stopped.")
    assert claims.claim_next(narrow.pk, "d") and claims.claim_next(wide.pk, "a") is None
    for wrong in ({"policy": "zero", "connections": 2}, {"connections": 0}):
        with pytest.raises(BadParameters, match="connections"):
            queue(**wrong)


def test_a_recipes_server_gets_one_episode_at_a_time_unless_the_recipe_declares_more(records, tmp_path, monkeypatch):
    def recipe(**serve):
        return {
            "title": "T",
            "python": "python",
            "checkpoints": {"finished": ["done"]},
            "serve": {"command": ["x"], **serve},
        }

    file = write_recipes(tmp_path / "recipes.toml", plain=recipe(), wide=recipe(connections=2))
    monkeypatch.setenv("ROLLYARD_RECIPES", str(file))
    for name in ("plain", "wide"):
        Output.objects.create(kind="checkpoint", name=name, ready=True)
        Checkpoint.objects.create(name=name, bytes=0, step=0, colour=0, info_json=synthetic.recipe_info(name))
    runs = [queue("plain"), queue("plain"), queue("wide"), queue("plain", connections=3)]  # each starts its own
    taken = [sum(bool(claims.claim_next(run.pk, f"{run.pk}{holder}")) for holder in "abcd") for run in runs]
    assert taken == [1, 1, 2, 3]


def test_a_second_connection_to_a_relay_is_told_why_it_gets_no_turn(home, monkeypatch, caplog):
    monkeypatch.setattr(external_servers, "_BEHIND_CLIENT_SECONDS", 0.2)
    specs = Specs(cameras=(), state=VectorSpec(names=("x", "y")), action=VectorSpec(names=("x", "y")), control_dt=0.1)
    with scripted(counting) as server, closing(RemoteChunkPolicy(Endpoint(server.url), specs)) as policy:
        serving = Serving(prompt="", turn=external_servers.RelayedServer(ExternalServer(server.url)).turn)
        with open_server(policy, "behavior", "127.0.0.1", 0, serving) as relay:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            url = f"ws://127.0.0.1:{relay.socket.getsockname()[1]}"
            with connect(url, proxy=None) as first:
                first.recv(30)
                with connect(url, proxy=None) as second:
                    refusal = second.recv(30)
                first.send(msgpack_numpy.packb({"observation/state": np.zeros(2)}))
                assert msgpack_numpy.unpackb(first.recv(30))["action"][0] == pytest.approx(0.01)
                first.send(msgpack_numpy.packb({"observation/state": np.zeros((2, 2))}))
                assert "one environment at a time" in first.recv(30)
            wait_until(lambda: not ServerLease.objects.exists())
    assert "in use by a client of serve_policy" in refusal and "`connections`" in refusal
    assert "Waiting for up to" in caplog.text


def test_clients_of_a_relay_take_turns_with_runs_and_start_each_episode_afresh(home):
    def first_action(client):
        client.send(msgpack_numpy.packb({"observation/image": np.zeros((32, 32, 3), np.uint8), **seen}))
        return round(100 * msgpack_numpy.unpackb(client.recv(30))["action"][0])

    seen = {"observation/state": np.zeros(2), "prompt": ""}
    with scripted(counting) as server:
        registered_servers.register({"name": "lab", "url": server.url})
        with serving("serve_policy", "lab", "--benchmark", "toy/never", "--protocol", "behavior") as port:
            run = queue("lab")
            with connect(f"ws://127.0.0.1:{port}", proxy=None) as client:
                metadata = msgpack_numpy.unpackb(client.recv(30))
                assert [first_action(client), first_action(client)] == [1, 2]
                client.send(msgpack_numpy.packb({"reset": True}))
                assert first_action(client) == 1
                assert claims.claim_next(run.pk, "a") is None and metadata["model"].startswith("lab, ")
            claim = wait_until(lambda: claims.claim_next(run.pk, "a"))
            with connect(f"ws://127.0.0.1:{port}", proxy=None) as client:
                with pytest.raises(TimeoutError):
                    client.recv(0.3)
                server.metadata = {"model": "another"}
                claim.release("Stopped.")
                assert 'model was absent and is now "another"' in client.recv(30)
