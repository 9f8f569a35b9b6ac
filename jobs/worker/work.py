"""Inside a run's subprocess: claims items one by one and hands them to the kind's executor."""

import logging
import pkgutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from django.db import DatabaseError

from episodes.formats.exporting import ExportError
from episodes.formats.sources import SourceError
from jobs.errors import BadParameters, ClaimLost, RunFailed, StorageLost, WorkerFault
from jobs.kind import Executor
from jobs.launch import allowlist
from jobs.models import Run
from jobs.processes import hardware, shutdown
from jobs.processes.servers import ServerFailed, ServerLost
from jobs.queue import claims, dispatch, faults, lifecycle, scheduling
from jobs.queue.claims import Claim
from jobs.serving.tunnels import TunnelUnavailable
from jobs.storage import database, disk
from policies.base import PolicyError, PolicyUnusable
from policies.checkpoint import CheckpointError
from policies.training import HostLost, TrainingError
from rollyard.devices import gpus_given
from rollyard.errors import DeviceUnavailable
from rollyard.recording import RecordingError
from simulators.client import SimulatorError, SimulatorLost

logger = logging.getLogger(__name__)

_STAGE_POLL_SECONDS = 0.2
_QUICK_TO_RANK = 30  # runs of one benchmark

# These explain themselves; anything else is a crash, and its traceback goes to the log.
_EXPLAINED = (
    RunFailed,
    BadParameters,
    PolicyError,
    PolicyUnusable,
    ServerFailed,
    SimulatorError,
    CheckpointError,
    DeviceUnavailable,
    RecordingError,
    ExportError,
    SourceError,
    TrainingError,
)


def work_through(run_id: int, holder: str, scratch: Path, worker: str = "") -> None:
    """A lost database or a full disk ends the process, and its supervisor deals with what it held."""
    threading.Thread(target=_send_heartbeats, args=(holder,), daemon=True).start()
    if worker:
        shutdown.expect()
    executor: Executor[Any] | None = None
    had_them_alone = any(run.gpu_need.owns for run in Run.objects.filter(pk=run_id).defer("preflight"))
    try:
        for claim in _claims(run_id, holder, worker):
            try:
                if executor is None:
                    run = Run.objects.get(pk=run_id)
                    # A link within an allowed path may have changed since the launch.
                    allowlist.check(run.owner, run.spec.form_model(run.params), run.params, only_paths=True)
                    executor = pkgutil.resolve_name(run.spec.executor)(run, scratch)
                executor.execute(claim)
            except ClaimLost as error:
                logger.info("Dropped the work: %s", error)
            except database.LOST:
                raise
            except WorkerFault as error:
                _hand_back(claim, worker, str(error), had_them_alone)
                return
            except TunnelUnavailable as error:
                claims.release(claims.held_by(holder), str(error), count_attempt=False)
                return  # it waits in the queue, without a slot
            except (SimulatorLost, HostLost, ServerLost, StorageLost) as error:
                shutdown.rule_out()
                claim.release(f"{str(error).rstrip('.')}.")
                if isinstance(error, ServerLost) and executor is not None:
                    executor.close()
                    executor = None
            except _EXPLAINED as error:
                if disk.full_folder():  # which is then the cause behind the one that it gives
                    raise
                if faults.is_of_our_gpu(claim.item.run, str(error)):
                    _hand_back(claim, worker, str(error), had_them_alone)
                    return
                _fail(claim, str(error))
            except Exception as error:
                if disk.cause_of(error):
                    raise
                logger.exception("The run crashed on %s", claim.item.key)
                if faults.is_of_our_gpu(claim.item.run, str(error)):
                    _hand_back(claim, worker, f"{type(error).__name__}: {error}", had_them_alone)
                    return
                _fail(claim, f"{type(error).__name__}: {error}. The log has the traceback.")
    finally:
        if executor is not None:
            executor.close()
    _rank_ahead(run_id)


def _rank_ahead(run_id: int) -> None:
    """Ranks a large leaderboard in advance, so that its next reader does not wait."""
    run = Run.evaluations().filter(pk=run_id).exclude(status__in=Run.ACTIVE).first()
    if run and run.benchmark and run.benchmark.runs.count() > _QUICK_TO_RANK:
        from jobs.results import cached_boards  # SciPy would delay every run's start

        cached_boards.store(run.benchmark, run.split)


def _claims(run_id: int, holder: str, worker: str) -> Iterator[Claim]:
    if Run.objects.filter(pk=run_id, hosts__gt=1).exists():
        yield from filter(None, [claims.claim_of(holder)])  # a process can join a cluster only once
        return
    while True:
        if claim := claims.claim_next(run_id, holder):
            yield claim
        elif dispatch.has_stages_to_come(run_id):
            time.sleep(_STAGE_POLL_SECONDS)  # it stays warm for the next stage
        else:
            return
        if worker and scheduling.should_preempt(run_id, worker, _gpu_ids()):
            return


def _gpu_ids() -> list[str]:
    return hardware.visible_ids() if gpus_given() else []


def _hand_back(claim: Claim, worker: str, cause: str, had_them_alone: bool) -> None:
    shutdown.rule_out()
    try:
        faults.hand_back(claim, worker, _gpu_ids(), cause, had_them_alone=had_them_alone)
    except ClaimLost:
        logger.info("Work that was no longer ours met a fault: %s", cause)


def _fail(claim: Claim, message: str) -> None:
    shutdown.rule_out()
    try:
        with claim.writing() as run:
            lifecycle.fail(run.pk, message)
    except ClaimLost:
        logger.info("Work that was no longer ours failed: %s", message)


def _send_heartbeats(holder: str) -> None:
    while True:
        time.sleep(claims.HEARTBEAT_SECONDS)
        try:
            claims.heartbeat(holder)
        except DatabaseError as error:
            database.reconnect(error)
