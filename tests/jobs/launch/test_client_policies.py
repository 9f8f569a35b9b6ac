"""Versions of a client's policy, and how the queue treats its tunnel."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from jobs.errors import BadParameters
from jobs.launch import registered_servers
from jobs.launch.client_policies import ClientEvaluation, launch_evaluation
from jobs.launch.launching import launch
from jobs.models import Tunnel, Worker
from jobs.queue import lifecycle, scheduling
from jobs.serving.external_servers import ExternalServer
from tests.support.helpers import next_run
from webapp.forms import suggestions


def begin(user="ana", **fields):
    request = ClientEvaluation(**{"name": "gru", "params": {"benchmark": "toy/point"}} | fields)
    return launch_evaluation(request, User.objects.get_or_create(username=user)[0])


def worker(name, *busy):
    fields = {"slots": 4, "capabilities": [("simulator", "toy")], "run_ids": [run.pk for run in busy]}
    Worker.objects.update_or_create(name=name, defaults=fields)
    return Worker.objects.get(name=name)


@pytest.mark.postgresql
def test_each_evaluation_is_a_new_version_unless_its_weights_and_inputs_are_the_same(records):
    asked = [{}, {}, {"weights": "a"}, {"weights": "a", "user": "bo"}, {"weights": "b"}, {"weights": "a", "history": 2}]
    runs = [begin(**each) for each in asked]
    assert [run.policy for run in runs] == ["gru", "gru:v2", "gru:v3", "gru:v3", "gru:v4", "gru:v5"]
    assert len({run.tunnel_id for run in runs}) == len(runs)
    registered_servers.register({"name": "theirs", "url": "ws://gpu-1.invalid:8000"})
    with pytest.raises(BadParameters, match="another kind of policy"):
        begin(name="theirs")


def test_nobody_else_can_launch_clone_or_retry_it(records):
    run = begin(weights="a")
    for kind in ("evaluate", "collect"):
        with pytest.raises(BadParameters, match="with the same `weights`"):
            launch(kind, {"policy": "gru", "benchmark": "toy/point"})
    lifecycle.cancel(run)
    run.refresh_from_db()
    assert "Call rollyard.evaluate again" in lifecycle.retry_obstacle(run)


@pytest.mark.postgresql
def test_a_run_waits_for_its_process_takes_no_more_slots_than_that_serves_and_fails_when_it_has_gone(records):
    run = begin(connections=2)
    assert next_run(worker("one")) is None
    assert scheduling.queued_for(run) == "the process that serves its policy to connect"
    Tunnel.objects.update(connected=True)
    assert next_run(worker("one", run)) == run
    assert next_run(worker("two", run)) is None
    for minutes, status in ((5, "queued"), (11, "failed")):
        Tunnel.objects.update(seen_at=timezone.now() - timedelta(minutes=minutes))
        assert next_run(worker("two")) is None
        lifecycle.fail_abandoned()
        run.refresh_from_db()
        assert run.status == status
    assert "has gone" in run.error


@pytest.mark.parametrize(
    ("declared", "ours", "limit"),
    [
        (None, None, 1),
        (4, None, 4),
        (None, {}, None),
        (4, {}, 4),
        (None, {"connections": 2}, 2),
        (4, {"connections": 1}, 1),
    ],
)
def test_a_server_never_gets_more_episodes_than_it_says_it_takes(declared, ours, limit):
    assert ExternalServer("ws://gpu-1.invalid", declared).connections_with(ours) == limit


def test_no_page_offers_to_launch_it(records, member):
    run = begin()
    registered_servers.register({"name": "theirs", "url": "ws://gpu-1.invalid:8000"})
    assert [name for name, _ in suggestions("policy")] == ["theirs", "expert", "zero"]
    for page in (f"/runs/{run.pk}/", f"/checkpoints/{run.checkpoint_id}/"):
        assert "/launch/evaluate/" not in member.get(page).text
    assert "A version of" in member.get(page).text
