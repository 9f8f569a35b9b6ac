"""Which worker takes which run; and webhooks."""

import hashlib
import hmac
import json
import sys
import threading
from contextlib import closing
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.utils import timezone

from jobs.launch.demo import queue_demo
from jobs.launch.launching import launch
from jobs.models import Output, Run, Worker
from jobs.processes.servers import ServerProcess
from jobs.queue import claims, lifecycle, scheduling, webhook
from jobs.serving.shared_servers import SharedServer
from jobs.worker import supervisor
from tests.support.helpers import next_run

pytestmark = pytest.mark.postgresql

GPUS = [{"index": index, "name": "GPU", "megabytes": 1000, "egl": 2 - index} for index in range(3)]
CAPABILITIES = [("simulator", "toy"), ("package", "jax")]


def queue(kind="evaluate", **params):
    usual = {"evaluate": {"policy": "zero", "benchmark": "toy/point"}, "train": {"dataset": "data"}}[kind]
    Output.objects.get_or_create(kind="dataset", name="data", ready=True)
    return launch(kind, usual | params)


def worker(name="one", busy=(), **fields):
    usual = {"slots": 2, "capabilities": CAPABILITIES, "run_ids": [run.pk for run in busy]}
    for run in busy:
        claims.claim_next(run.pk, name)
    return Worker.objects.update_or_create(name=name, defaults=usual | fields)[0]


def test_a_run_goes_only_to_a_worker_that_can_and_says_what_it_waits_for(records):
    run = queue(benchmark="metaworld/reach")
    assert scheduling.queued_for(run) == "a worker to come online"
    assert next_run(worker()) is None
    assert scheduling.queued_for(run) == "a worker with the simulator metaworld and a renderer"
    assert next_run(worker("two", capabilities=[("simulator", "metaworld"), ("renderer", "")])) == run
    assert scheduling.queued_for(queue("train", preset="act")) == "a worker with torch"
    hungry = queue(gpus=2)
    assert next_run(worker(gpus=GPUS[:1])) is None and next_run(worker(gpus=GPUS)) == hungry


def test_priority_comes_first_then_evaluations_then_age(records):
    low, training, older, newer, high = (
        queue(priority="low"),
        queue("train"),
        queue(),
        queue(),
        queue("train", priority="high"),
    )
    assert list(scheduling.in_queue_order(Run.objects.all())) == [high, older, newer, training, low]
    assert "priority" not in high.params and next_run(worker()) == high


def test_trainings_leave_a_slot(records):
    first, second = queue("train"), queue("train")
    assert next_run(worker(busy=[first])) is None
    assert scheduling.queued_for(second) == "a free slot for training"
    assert next_run(worker(busy=[first], slots=3)) == second


def test_a_slot_is_preempted_for_what_goes_first_and_for_draining(records):
    long = queue(episodes=50)
    worker(busy=[long, long])
    queue()
    assert not scheduling.should_preempt(long.pk, "one")
    urgent = queue(priority="high")
    assert scheduling.should_preempt(long.pk, "one")
    worker("idle")
    assert not scheduling.should_preempt(long.pk, "one")
    drained = worker("idle", draining=True)
    assert next_run(drained) is None and scheduling.should_preempt(urgent.pk, "idle")


def test_a_drained_worker_finishes_its_episode_and_takes_no_other(home):
    run = launch("evaluate", {"policy": "zero", "benchmark": "toy/slow", "episodes": 50}, inline=True)
    worker()

    def drain_once_at_work():
        if run.episodes.exists():
            Worker.objects.update(draining=True)

    supervisor.supervise(run.pk, stopping=threading.Event(), slot=supervisor.Slot("one"), on_poll=drain_once_at_work)
    assert 0 < run.episodes.count() < 50 and not run.items.filter(status="claimed").exists()
    assert run.items.filter(attempts__gt=0).count() == run.episodes.count()


def test_shards_share_a_server_which_outlasts_its_users_and_is_replaced_if_it_dies():
    started = []

    def start():
        command = [
            sys.executable,
            "-m",
            "rollyard.env.server",
            "toy_simulator:Toy",
            "--config",
            '{"height": 8, "width": 8}',
        ]
        started.append(ServerProcess("server", command))
        return started[-1]

    owner, guest = SharedServer("run 1", start), SharedServer("run 1", start)
    assert owner.url == guest.url and len(started) == 1
    (leaving := threading.Thread(target=owner.close)).start()
    leaving.join(0.5)
    assert leaving.is_alive() and guest.alive
    with closing(SharedServer("run 1", start)) as latecomer:
        assert latecomer.url == guest.url
    guest.close()
    leaving.join()
    assert not started[0].alive

    owner, guest = SharedServer("run 1", start), SharedServer("run 1", start)
    assert owner.url == guest.url
    started[1].close()
    assert guest.has_died()
    owner.close()
    guest.close()
    with closing(SharedServer("run 1", start)) as heir:
        assert heir.url == started[2].url


def test_the_webhook_is_told_of_each_end_signed_and_again_after_a_failure(records, settings):
    received, answers = [], iter([500, 200])

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                (self.rfile.read(int(self.headers["Content-Length"])), self.headers["X-Rollyard-Signature"])
            )
            self.send_response(next(answers))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings.WEBHOOK_URL, settings.WEBHOOK_SECRET = f"http://127.0.0.1:{server.server_port}/", "key"
        run, _ = queue(), queue()
        lifecycle.fail(run.pk, "It broke.")
        for expected in (1, 2, 2):
            webhook.announce_due()
            webhook.announce_due()
            assert len(received) == expected
            Run.objects.exclude(announce_at=None).update(announce_at=timezone.now() - timedelta(seconds=1))
        server.shutdown()
    body, signature = received[1]
    assert json.loads(body).items() >= {"id": run.pk, "status": "failed", "error": "It broke."}.items()
    assert signature == "sha256=" + hmac.new(b"key", body, hashlib.sha256).hexdigest()


def test_the_demo_trains_as_soon_as_it_has_its_data(records, admin_user):
    waiting = queue_demo(admin_user).runs.exclude(kind="collect")
    assert scheduling.in_queue_order(waiting).first().kind == "train"
