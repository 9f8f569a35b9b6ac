"""A Celery worker. Its tasks only supervise subprocesses, so threads are all the pool it needs."""

import logging
import os
import socket
import threading
from collections import Counter
from glob import glob

from celery import signals
from django.db import DatabaseError, connection
from django.utils import timezone

from jobs import claims, dispatch, gangs
from jobs.celery import app
from jobs.models import Run, Worker
from jobs.supervisor import supervise
from simulators import gl

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1.0
_REPORT_EVERY_SWEEPS = 5
_PASS_ON_SECONDS = 0.2
_NAME = f"{socket.gethostname()}:{os.getpid()}"

_stopping = threading.Event()
_busy: Counter[int] = Counter()  # run id → slots
_busy_lock = threading.Lock()


@app.task(name=dispatch.TASK_NAME)
def supervise_run(run_id: int) -> None:
    if _stopping.is_set() or not (run := dispatch.claimable().filter(pk=run_id).first()):
        return
    with _busy_lock:
        if run.hosts > 1 and not _takes_a_rank(run):
            return
        _busy[run_id] += 1
    try:
        _report()
        supervise(run_id, stopping=_stopping, ask_for_help=True)
    finally:
        with _busy_lock:
            _busy[run_id] -= 1
        _report()
    dispatch.send_due(limit=100)  # those that were waiting for this run


def _takes_a_rank(run: Run) -> bool:
    """If not, but the run is assembling, the message is passed on."""
    if not dispatch.may_assemble(run.pk):
        return False
    me = Worker.objects.get(name=_NAME)
    if (_busy[run.pk] and gangs.should_pass_on(me, run)) or (me.has_accelerator and not me.free_seats):
        threading.Timer(_PASS_ON_SECONDS, dispatch.send, [run.pk]).start()
        return False
    return True


def _report() -> None:
    with _busy_lock:
        Worker.objects.filter(name=_NAME).update(run_ids=sorted(_busy.elements()), seen_at=timezone.now())


def _has_accelerator() -> bool:
    """By its device files, since a worker must not load JAX."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == "" or os.environ.get("JAX_PLATFORMS") == "cpu"
    return not hidden and any(glob(pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/accel[0-9]*"))


def run_worker(slots: int) -> None:
    """Works until SIGTERM or Ctrl-C, then hands its unfinished items back."""
    try:
        gl.ensure_backend()  # once, for every run that this worker starts
        renderer = os.environ["MUJOCO_GL"]
    except gl.NoRenderer as error:
        logger.warning("%s", error)
        renderer = ""
    fields = {"slots": slots, "renderer": renderer, "has_accelerator": _has_accelerator(), "run_ids": []}
    Worker.objects.update_or_create(name=_NAME, defaults=fields)
    signals.worker_shutting_down.connect(lambda **_: _stopping.set(), weak=False)
    sweeper = threading.Thread(target=_sweep, args=(slots,), daemon=True)
    sweeper.start()
    try:
        app.Worker(
            hostname=_NAME,
            pool="threads",
            concurrency=slots,
            quiet=True,
            loglevel="WARNING",
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()
    finally:
        _stopping.set()
        sweeper.join()
        Worker.objects.filter(name=_NAME).delete()


def _sweep(slots: int) -> None:
    """Makes up for dead workers and lost messages: while a slot is idle, no claimable run stays unannounced."""
    sweeps = 0
    while not _stopping.wait(_SWEEP_SECONDS):
        sweeps += 1
        try:
            if sweeps % _REPORT_EVERY_SWEEPS == 0:
                _report()
            claims.release_silent()
            with _busy_lock:
                idle = slots - _busy.total()
            if idle:
                dispatch.send_due(limit=idle)
        except DatabaseError:
            logger.exception("The database did not answer; trying again")
            connection.close()
