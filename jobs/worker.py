"""A Celery worker. Its tasks only supervise subprocesses, so threads are all the pool it needs."""

import logging
import os
import socket
import threading
from collections import Counter

from celery import signals
from django.db import DatabaseError, connection
from django.utils import timezone

from jobs import claims, dispatch
from jobs.celery import app
from jobs.models import Worker
from jobs.supervisor import supervise
from simulators import gl

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1.0
_REPORT_EVERY_SWEEPS = 5

_stopping = threading.Event()
_busy: Counter[int] = Counter()  # run id → slots
_busy_lock = threading.Lock()


@app.task(name=dispatch.TASK_NAME)
def supervise_run(run_id: int) -> None:
    if _stopping.is_set() or not dispatch.claimable().filter(pk=run_id).exists():
        return
    with _busy_lock:
        _busy[run_id] += 1
    try:
        supervise(run_id, stopping=_stopping, ask_for_help=True)
    finally:
        with _busy_lock:
            _busy[run_id] -= 1
    dispatch.send_due(limit=100)  # those that were waiting for this run


def run_worker(slots: int) -> None:
    """Works until SIGTERM or Ctrl-C, then hands its unfinished items back."""
    name = f"{socket.gethostname()}:{os.getpid()}"
    try:
        gl.ensure_backend()  # once, for every run that this worker starts
        renderer = os.environ["MUJOCO_GL"]
    except gl.NoRenderer as error:
        logger.warning("%s", error)
        renderer = ""
    Worker.objects.update_or_create(name=name, defaults={"slots": slots, "renderer": renderer})
    signals.worker_shutting_down.connect(lambda **_: _stopping.set(), weak=False)
    sweeper = threading.Thread(target=_sweep, args=(name, slots), daemon=True)
    sweeper.start()
    try:
        app.Worker(
            hostname=name,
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
        Worker.objects.filter(name=name).delete()


def _sweep(name: str, slots: int) -> None:
    """Makes up for dead workers and lost messages: while a slot is idle, no claimable run stays unannounced."""
    reported: list[int] = []
    sweeps = 0
    while not _stopping.wait(_SWEEP_SECONDS):
        with _busy_lock:
            run_ids = sorted(_busy.elements())
        sweeps += 1
        try:
            if run_ids != reported or sweeps % _REPORT_EVERY_SWEEPS == 0:
                Worker.objects.filter(name=name).update(run_ids=run_ids, seen_at=timezone.now())
                reported = run_ids
            claims.release_silent()
            if len(run_ids) < slots:
                dispatch.send_due(limit=slots - len(run_ids))
        except DatabaseError:
            logger.exception("The database did not answer; trying again")
            connection.close()
