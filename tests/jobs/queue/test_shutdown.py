"""What becomes of the work when a worker is shut down, or when all its processes get SIGTERM at once."""

import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from django.db import connection, transaction

from jobs.launch.launching import launch
from jobs.models import Run, Worker
from jobs.storage import paths, storage
from jobs.worker.supervisor import Slot, supervise
from tests.support.export_fixtures import dataset, make
from tests.support.helpers import MANAGE, run_now, run_processes, wait_until, work, workers
from tests.support.weights import assert_same_weights

pytestmark = pytest.mark.usefixtures("home")

TRAINING = {"dataset": "data", "batch_size": 4}


@pytest.fixture
def data(home, example_plug_in):
    dataset("data", make([20] * 6, {"front": (16, 16)}))


def saved_steps(run):
    lines = run.log.values_list("text", flat=True)
    return [int(found[1]) for line in lines if (found := re.search(r"the training saved at step (\d+)", line))]


def losses(run):
    return list(run.metrics.filter(name="loss").order_by("step").values_list("step", flat=True))


def assert_handed_back(run):
    assert Run.objects.get(pk=run.pk).status == "queued"
    assert set(run.items.exclude(status="done").values_list("status", "attempts")) == {("pending", 0)}


def assert_ends_alike(stopped, whole):
    assert [(run.status, run.error) for run in (whole, stopped)] == [("succeeded", "")] * 2
    assert losses(stopped) == losses(whole)
    assert_same_weights("stopped", "whole")
    assert len(list(storage().local_path(paths.run_folder(stopped.pk)).iterdir())) == 1, "a resume point was left"


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("train", {"preset": "linear", "steps": 600}),
        pytest.param("train", {"preset": "tiny", "steps": 150}, marks=pytest.mark.slow),
        pytest.param("train", {"preset": "act", "steps": 150}, marks=pytest.mark.slow),
        pytest.param("correct", {"policy": "base", "steps": 300}, marks=pytest.mark.slow),
    ],
)
def test_a_training_saves_at_a_shutdown_and_ends_with_the_same_weights(data, kind, params):
    if "policy" in params:
        run_now("train", **TRAINING, preset="linear", steps=5, name="base")
    whole, stopped = (launch(kind, TRAINING | params | {"name": name}, inline=True) for name in ("whole", "stopped"))
    with workers(stopped) as stopping:
        wait_until(lambda: stopped.metrics.filter(step__gt=2).exists(), 200)
        stopping.set()
    assert_handed_back(stopped)
    (step,) = saved_steps(stopped)
    before = set(stopped.metrics.values_list("pk", flat=True))
    assert 2 < step < params["steps"]
    assert_ends_alike(work(stopped), work(whole))
    assert before < set(stopped.metrics.values_list("pk", flat=True)), "steps were taken again"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_save_when_one_gets_the_signal(data, rank):
    training = TRAINING | {"hosts": 2, "fsdp_devices": 0, "steps": 40}
    whole, stopped = (launch("train", training | {"name": name}, inline=True) for name in ("whole", "stopped"))
    with workers(whole, 2):
        pass
    with workers(stopped, 2):
        wait_until(lambda: stopped.metrics.filter(step__gt=2).exists(), 200)
        holder = stopped.items.get(payload__rank=rank).holder
        next(each for each in run_processes() if holder in each.cmdline()).terminate()
    assert len(saved_steps(stopped)) == 1
    assert set(stopped.items.values_list("attempts", flat=True)) == {1}
    assert_ends_alike(stopped, whole)


def test_a_training_that_cannot_save_in_time_keeps_its_last_save(data):
    run = launch("train", TRAINING | {"preset": "linear", "steps": 10**6, "resume_every": 50}, inline=True)
    stopping = threading.Event()

    def supervised():
        supervise(run.pk, stopping=stopping, slot=Slot(save_seconds=0.3))
        connection.close()

    with ThreadPoolExecutor(1) as pool:
        supervision = pool.submit(supervised)
        try:
            wait_until(lambda: run.items.get().payload.get("resume_point"))
            with transaction.atomic():  # so that it does not freeze with SQLite's write lock
                run_processes()[0].suspend()
        finally:
            stopping.set()
        supervision.result(60)
    assert_handed_back(run)
    assert run.log.filter(text__contains="did not save within 0.3 s").exists()
    step, path = run.items.get().payload["resume_point"]
    assert step % 50 == 0 and (storage().local_path(path) / "checkpoint.json").exists()


@contextmanager
def worker(*arguments):
    """A real worker with no broker, as on a compute node."""
    command = [*MANAGE, "worker", "--slots", "1", *arguments]
    with subprocess.Popen(command, env=os.environ | {"CELERY_BROKER_URL": "memory://"}) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.ci
def test_a_signal_that_reaches_the_simulator_first_is_no_error_and_an_idle_worker_leaves():
    run = launch("evaluate", {"policy": "zero", "benchmark": "toy/slow", "episodes": 2, "max_steps": 100}, inline=True)
    run.update(dispatch_after=run.created_at)
    run.items.update(attempts=2)  # at its last attempt, a lost simulator makes an episode an error
    with worker() as process:
        wait_until(run.episodes.exists)
        everything = psutil.Process(process.pid).children(recursive=True)
        for each in sorted(everything, key=lambda each: -len(each.parents())):
            with suppress(psutil.NoSuchProcess):
                each.terminate()
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert list(run.items.order_by("pk").values_list("status", "attempts")) == [("done", 3), ("pending", 2)]
    with worker("--idle-seconds", "1") as process:
        assert process.wait(90) == 0
    assert list(run.episodes.values_list("outcome", flat=True)) == ["failure"] * 2
    assert not Worker.objects.exists()
