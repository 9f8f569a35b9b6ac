"""A Celery worker. Its tasks only supervise subprocesses, so threads are all the pool it needs."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
from celery import signals
from django.db import connection
from django.utils import timezone

from jobs.models import Run, Tunnel, Worker
from jobs.processes import hardware
from jobs.processes.hardware import Gpu
from jobs.processes.interpreter import handler_that_sets
from jobs.queue import claims, dispatch, lifecycle, scheduling, webhook
from jobs.queue.celery import QUEUE, app, declare
from jobs.storage import database, storage, tidying
from jobs.worker import capabilities
from jobs.worker.slots import READING_SECONDS, Host, Slot
from jobs.worker.supervisor import supervise
from jobs.worker.terms import Terms

logger = logging.getLogger(__name__)

_SWEEP_SECONDS, _REPORT_SECONDS, _TIDY_SECONDS = 1.0, 5.0, 3600.0
_WAKE_AGAIN_SECONDS = 3.0  # if the last message has not arrived by then
_PAUSE_SECONDS = 0.1  # between two runs, so that one that is given up at once cannot spin the slot
_BACK_OFF_SECONDS = 30.0  # a run whose process cannot start here is left to the others for this long


class _ThisWorker:
    def __init__(self) -> None:
        self.name = ""
        self.stopping = threading.Event()
        self._lock = threading.RLock()
        self.host: Host
        self._backed_off: dict[int, float] = {}
        self._facts: dict[str, Any] = {}
        self._woken_at = 0.0
        self._busy_at = time.monotonic()
        self.terms = Terms()

    @property
    def queue(self) -> str:
        return f"{QUEUE}.{self.name}"

    def begin(self, name: str, slots: int) -> None:
        self.name, self.host = name, Host(name)
        self.host.find_renderers(self.host.gpus)  # once, for every run that this worker starts
        self._facts = {
            "slots": slots,
            "pool": self.terms.pool,
            "renderer": self.host.renderer,
            "has_accelerator": bool(self.host.gpus) or hardware.has_accelerator(),
            "memory_bytes": psutil.virtual_memory().total,
            "started_at": timezone.now(),
        }
        if self.host.gpus:
            self.host.read_gpus()
        self.terms.begin(Worker(**self._facts, **self._state()))
        self.survey()
        self._busy_at = time.monotonic()

    def survey(self) -> None:
        """Reports this host's capabilities, which change as simulators and recipes come and go."""
        self._facts["capabilities"] = capabilities.of_this_host(renders=bool(self._facts["renderer"]))
        self._report()

    def work(self) -> None:
        """Fills one slot, for as long as there is a run for it."""
        self._woken_at = 0
        while not self.stopping.is_set() and (taken := database.retrying(self._take)):
            run, slot = taken
            try:
                self.wake()  # so that the run spreads over the other slots
                database.retrying(partial(self.terms.take, run))
                if not supervise(run.pk, stopping=self.stopping, slot=slot):
                    self._backed_off[run.pk] = time.monotonic()
            finally:
                with self._lock:
                    self.host.release(slot)
                    self._busy_at = time.monotonic()
                if slot.gpu_ids:  # a busy worker has no other moment at which to see what other programs hold
                    database.retrying(self.host.read_gpus)
                database.retrying(self._report)
            self.stopping.wait(_PAUSE_SECONDS)

    def wake(self) -> None:
        """Makes up for lost messages, and for those that reached a worker that could not do the run."""
        if time.monotonic() - self._woken_at > _WAKE_AGAIN_SECONDS and (found := self._next()):
            self._woken_at = time.monotonic()
            dispatch.send(found[0].pk, self.queue)

    def leave_if_idle(self, seconds: float) -> None:
        with self._lock:
            if self.host.placements or time.monotonic() - self._busy_at < seconds or self._next():
                return
            if self.terms.may_leave(self._report()):
                logger.warning("This worker has had no work for %g s, so it leaves.", seconds)
                self.stopping.set()
                os.kill(os.getpid(), signal.SIGTERM)

    def _next(self) -> tuple[Run, list[Gpu]] | None:
        lately = time.monotonic() - _BACK_OFF_SECONDS
        left_to_others = [pk for pk, since in self._backed_off.copy().items() if since > lately]
        with self._lock:
            me = Worker.objects.filter(name=self.name).first() or self._report()
            for name, value in self._state().items():
                setattr(me, name, value)
            return scheduling.next_for(me, left_to_others)

    def _take(self) -> tuple[Run, Slot] | None:
        with self._lock:
            if (found := self._next()) is None:
                return None
            slot = self.host.occupy(*found)
            slot.save_seconds = self.terms.save_seconds
            try:
                self._report()
            except BaseException:
                self.host.release(slot)
                raise
            return found[0], slot

    def _report(self) -> Worker:
        with self._lock:
            now = self._state() | {"seen_at": timezone.now()}
            return Worker.objects.update_or_create(name=self.name, defaults=self._facts | now)[0]

    def _state(self) -> dict[str, Any]:
        placements, gpus = self.host.placements, [gpu.copy() for gpu in self.host.gpus]
        run_ids = sorted(pk for pk, _ in placements)
        return {"run_ids": run_ids, "placements": placements, "gpus": gpus, "gpu_problem": self.host.problem}

    def repeat(self, seconds: float, chore: Callable[[], object]) -> threading.Thread:
        def loop() -> None:
            while not self.stopping.wait(seconds):
                try:
                    chore()
                except database.LOST as error:
                    database.reconnect(error)
                except Exception:
                    logger.exception("A chore of the worker failed; it will be tried again")

        (thread := threading.Thread(target=loop, daemon=True)).start()
        return thread


_worker = _ThisWorker()


@app.task(name=dispatch.TASK_NAME)
def supervise_run(run_id: int) -> None:
    """The message only wakes a slot. The database says which run comes first, and it may be another by now."""
    try:
        _worker.work()
    finally:
        connection.close()


def _tidy() -> None:
    tidying.tidy()
    Tunnel.objects.filter(run=None, benchmark=None).delete()
    Worker.objects.filter(seen_at__lt=timezone.now() - Worker.FORGOTTEN_AFTER).delete()
    # A training reads its copies for days. A cluster's nodes share theirs, which `rollyard slurm` trims.
    if not _worker.terms.pool and not Worker.objects.get(name=_worker.name).run_ids:
        storage().trim_copies()


def run_worker(slots: int, name: str | None, terms: Terms) -> None:
    """Works until SIGTERM, Ctrl-C or too long without work. Then trainings save, and items are handed back."""
    _worker.terms = terms
    _worker.begin(name or f"{socket.gethostname()}:{os.getpid()}", slots)
    declare(_worker.queue)
    signals.worker_shutting_down.connect(handler_that_sets(_worker.stopping), weak=False)
    reporter = _worker.repeat(_REPORT_SECONDS, _worker.survey)
    for chore in (claims.release_silent, _worker.wake, webhook.announce_due):
        _worker.repeat(_SWEEP_SECONDS, chore)
    _worker.repeat(_REPORT_SECONDS, lifecycle.fail_abandoned)
    _worker.repeat(_TIDY_SECONDS, _tidy)
    if _worker.host.gpus:
        _worker.repeat(READING_SECONDS, _worker.host.read_gpus)
    if seconds := terms.idle_seconds:  # not before Celery handles the signal by which it leaves
        leave = partial(_worker.leave_if_idle, seconds)
        signals.worker_ready.connect(lambda **_: _worker.repeat(_SWEEP_SECONDS, leave), weak=False)
    try:
        app.Worker(
            hostname=_worker.name,
            queues=[QUEUE, _worker.queue],
            pool="threads",
            concurrency=slots,
            quiet=True,
            loglevel="WARNING",
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()
    finally:
        _worker.stopping.set()
        reporter.join()
        Worker.objects.filter(name=_worker.name).delete()
