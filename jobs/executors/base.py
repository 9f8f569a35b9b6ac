"""Inside a run's subprocess: claims items one by one and hands them to the kind's executor."""

import logging
import pkgutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from django.db import DatabaseError, connection

from episodes.recording import RecordingError
from jobs import claims, dispatch, lifecycle
from jobs.claims import Claim
from jobs.errors import BadParameters, ClaimLost, RunFailed
from jobs.kinds.registry import kind_of
from jobs.models import Run
from jobs.rollout.loop import TimeoutTooShort
from jobs.rollout.servers import ServerFailed
from policies.base import PolicyError, PolicyUnusable
from policies.checkpoint import CheckpointError
from policies.training import HostLost, TrainingError
from simulators.client import SimulatorError, SimulatorLost
from simulators.installation import InstallFailed

logger = logging.getLogger(__name__)

_STAGE_POLL_SECONDS = 0.2

# These explain themselves; anything else is a crash, and its traceback goes to the log.
_EXPLAINED = (
    RunFailed,
    BadParameters,
    PolicyError,
    InstallFailed,
    TimeoutTooShort,
    PolicyUnusable,
    ServerFailed,
    SimulatorError,
    CheckpointError,
    RecordingError,
    TrainingError,
)


class Executor(ABC):
    """Built once per subprocess, so servers and models stay warm between items."""

    def __init__(self, run: Run, scratch: Path) -> None:
        self.run, self.scratch = run, scratch

    @abstractmethod
    def execute(self, claim: Claim) -> None:
        """Does the item's work and ends with `claim.committing()`."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Stops whatever it started."""


def add_warning(claim: Claim, message: str) -> None:
    """Shows a message on the run's page, once."""
    with claim.writing() as run:
        if message not in run.warnings:
            logger.warning("%s", message)
            Run.objects.filter(pk=run.pk).update(warnings=[*run.warnings, message])


def work_through(run_id: int, holder: str, scratch: Path, *, in_a_slot: bool = False) -> None:
    threading.Thread(target=_beat, args=(holder,), daemon=True).start()
    executor: Executor | None = None
    try:
        for claim in _claims(run_id, holder, in_a_slot):
            try:
                if executor is None:
                    run = Run.objects.get(pk=run_id)
                    executor = pkgutil.resolve_name(kind_of(run.kind, run.params).executor)(run, scratch)
                executor.execute(claim)
            except ClaimLost as error:
                logger.info("Dropped the work: %s", error)
            except (SimulatorLost, HostLost) as error:
                claim.release(f"{error}.")
            except _EXPLAINED as error:
                _fail(claim, str(error))
            except Exception as error:
                logger.exception("The run crashed on %s", claim.item.key)
                _fail(claim, f"{type(error).__name__}: {error}. The log has the traceback.")
    finally:
        if executor is not None:
            executor.close()


def _claims(run_id: int, holder: str, in_a_slot: bool) -> Iterator[Claim]:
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
        if in_a_slot and dispatch.should_make_way(run_id):
            return


def _fail(claim: Claim, message: str) -> None:
    try:
        with claim.writing() as run:
            lifecycle.fail(run.pk, message)
    except ClaimLost:
        logger.info("Work that was no longer ours failed: %s", message)


def _beat(holder: str) -> None:
    while True:
        time.sleep(claims.HEARTBEAT_SECONDS)
        try:
            claims.heartbeat(holder)
        except DatabaseError:
            logger.exception("Could not record a heartbeat; trying again")
            connection.close()
