"""One round of `rollyard slurm`: learns how the jobs stand, then submits and cancels until they fit the work.

All that it knows is in the database, so it can be restarted at any moment.
"""

import logging
import secrets
import socket
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

from django.db import connection
from django.db.models import Q
from django.utils import timezone

from jobs.errors import Refused
from jobs.models import Run, SlurmJob, SlurmPool, Worker, WorkItem
from jobs.queue import claims, pools
from jobs.slurm import commands, demand, files
from jobs.slurm.commands import Listed, SlurmFailed
from jobs.slurm.config import Pool
from jobs.storage.locks import exclusive
from jobs.worker import capabilities
from rollyard.api_keys import is_loopback

logger = logging.getLogger(__name__)

_UNLISTED, _REFUSED = "UNLISTED", "REFUSED"  # our own states
_NO_FAULT_OF_THE_WORK = {"CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}
_MAY_APPEAR_FOR = timedelta(minutes=10)  # a job that sbatch gave no answer for
_KEPT_FOR = timedelta(days=7)
_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(minutes=1), timedelta(hours=1)
_JOBS_BEFORE_GIVING_UP = 2  # since one node may be faulty


def require_shared_database(pool_name: str, pool: Pool) -> None:
    """Raises Refused if the pool has nodes that cannot use our database, or SlurmFailed."""
    host = connection.settings_dict["HOST"]
    if connection.vendor != "sqlite" and host and not host.startswith("/") and not is_loopback(host):
        return
    here = socket.gethostname().partition(".")[0]
    if others := sorted(each for each in commands.hosts_of(pool.partition) if each.partition(".")[0] != here):
        if connection.vendor == "sqlite":
            cause = "SQLite would be corrupted if other machines opened it. Move the records to PostgreSQL"
        else:
            cause = "DATABASE_URL leads to the database only on this one. Give it a host name that they can reach"
        raise Refused(
            f"The pool {pool_name} has other machines, such as {others[0]}, but {cause}, as docs/slurm.md describes."
        )


class Submitter:
    def __init__(self, settings: Mapping[str, Pool]) -> None:
        self._settings = settings
        self._loaded, self._silence = False, ""

    def round(self) -> None:
        with exclusive("slurm"):
            try:
                self._load()
                self._follow_jobs()
            except SlurmFailed as error:  # without a listing, no job can be taken for ended
                if self._silence != str(error):
                    logger.warning("Slurm does not answer, so nothing is submitted for now: %s", error)
                self._silence = str(error)
                SlurmPool.objects.update(silence=self._silence, seen_at=timezone.now())
                return
            able, self._silence = capabilities.of_this_host(renders=True), ""
            SlurmPool.objects.update(silence="", seen_at=timezone.now(), capabilities=able)
            for pool in SlurmPool.objects.all():
                _give_up_on_runs(pool)
            self._meet_demand()

    def leave(self) -> None:
        """Its jobs go on, and pending ones keep their places in Slurm's queue."""
        if self._loaded:
            SlurmPool.objects.update(seen_at=None)

    def _load(self) -> None:
        """Starts the pools afresh, since a restart usually follows a repair."""
        digests = {name: pool.digest for name, pool in self._settings.items()}
        if self._loaded:
            if dict(SlurmPool.objects.filter(max_jobs__gt=0).values_list("name", "digest")) != digests:
                self._loaded = False
                raise Refused("Another `rollyard slurm` has been started with other pools, and takes over.")
            return
        for name, pool in self._settings.items():
            require_shared_database(name, pool)
        SlurmPool.objects.exclude(name__in=digests).update(max_jobs=0, digest="")
        for place, (name, pool) in enumerate(self._settings.items()):
            shared = pool.model_dump(
                include={"max_jobs", "slots", "items_per_slot", "cpus", "gpus", "idle_seconds", "save_seconds"}
            )
            own = {"place": place, "digest": pool.digest, "partition": pool.partition or "", "limit_seconds": pool.time}
            own |= {"gpu_type": pool.gpu_type or "", "gpu_megabytes": round(1024 * (pool.gpu_memory or 0))}
            own |= {"memory": pool.memory or ""}
            fresh = {
                "loaded_at": timezone.now(),
                "retry_at": timezone.now(),
                "failures": 0,
                "problem": "",
                "log_tail": "",
            }
            SlurmPool.objects.update_or_create(name=name, defaults=shared | own | fresh)
        self._loaded = True

    def _follow_jobs(self) -> None:
        now = timezone.now()
        unsure = Q(slurm_id="", ended_at__gt=now - _MAY_APPEAR_FOR)
        jobs = SlurmJob.objects.filter(Q(ended_at=None) | unsure)
        names = list(jobs.values_list("name", flat=True))
        listing = commands.jobs_named(names) if names else []
        for job in jobs.all():  # read after the listing, so that an ended job has written all that it will
            same = (each for each in listing if each.name == job.name and job.slurm_id in ("", each.slurm_id))
            if listed := next(same, None):
                _note(job, listed)
            elif job.ended_at is None:
                _note(job, Listed(job.slurm_id, job.name, _UNLISTED, job.node, ""))
        for job in SlurmJob.objects.filter(ended_at__lt=now - _MAY_APPEAR_FOR, slurm_id=""):
            _forget(job)
        for job in SlurmJob.objects.filter(ended_at__lt=now - _KEPT_FOR):
            _forget(job)
        SlurmPool.objects.filter(max_jobs=0, jobs=None).delete()

    def _meet_demand(self) -> None:
        for job in SlurmJob.objects.filter(ended_at=None, state=SlurmJob.PENDING).select_related("pool"):
            if job.pool_digest != job.pool.digest:
                _cancel(job, "its pool has changed")
        seats = demand.plan(list(pools.current()))
        counted_on = {seat.job.pk: sorted(set(seat.run_ids)) for seat in seats if seat.job}
        for job in SlurmJob.objects.filter(ended_at=None).select_related("pool"):
            run_ids = counted_on.get(job.pk, [])
            if not run_ids and job.run_ids and _are_held_back(job.run_ids):
                continue
            needed_at = timezone.now() if run_ids else job.needed_at
            SlurmJob.objects.filter(pk=job.pk).update(run_ids=run_ids, needed_at=needed_at)
            # Not at once, since the next stage or launch may need its place in Slurm's queue.
            if job.state == SlurmJob.PENDING and (timezone.now() - needed_at).total_seconds() > job.pool.idle_seconds:
                _cancel(job, "no run needs it any more")
        for seat in seats:
            if seat.pool and seat.is_new and _may_submit(seat.pool):
                _submit(seat.pool, self._settings[seat.pool.name], sorted(set(seat.run_ids)))


def _are_held_back(run_ids: list[int]) -> bool:
    """Ranks that did not all come try again shortly."""
    runs = Run.objects.filter(pk__in=run_ids, status=Run.Status.QUEUED, hosts__gt=1)
    return runs.filter(dispatch_after__gt=timezone.now()).exists()


def _may_submit(pool: SlurmPool) -> bool:
    """After a failure, one job must show that the pool works before more follow."""
    pool.refresh_from_db(fields=["failures", "retry_at"])
    is_on_trial = pool.failures and SlurmJob.objects.filter(pool=pool, ended_at=None, joined_at=None).exists()
    return not pool.backing_off and not is_on_trial


def _submit(pool: SlurmPool, settings: Pool, run_ids: list[int]) -> None:
    name = f"rollyard-{pool.name}-{secrets.token_hex(4)}"
    job = SlurmJob.objects.create(pool=pool, pool_digest=pool.digest, name=name, run_ids=run_ids)
    row, log = SlurmJob.objects.filter(pk=job.pk), str(files.log_of(name)).replace("%", "%%")
    try:
        script = files.write_script(name, settings)
        slurm_id = commands.submit([*settings.sbatch_options(), f"--job-name={name}", f"--output={log}"], script)
    except (SlurmFailed, OSError) as error:
        row.update(state=_REFUSED, ended_at=timezone.now())
        _back_off(pool.pk, f"Its job could not be submitted: {error}")
    else:
        row.update(slurm_id=slurm_id)
        logger.info("Submitted job %s to the pool %s, for run %s.", slurm_id, pool.name, ", ".join(map(str, run_ids)))


def _cancel(job: SlurmJob, cause: str) -> None:
    try:
        commands.cancel_if_pending(job.slurm_id, job.name)
    except SlurmFailed as error:
        logger.warning("Cannot cancel job %s, so that will be tried again: %s", job.slurm_id, error)
    else:
        logger.info("Cancelled job %s, since %s.", job.slurm_id, cause)


def _note(job: SlurmJob, listed: Listed) -> None:
    has_ended = listed.state in (*commands.ENDED, _UNLISTED)
    if has_ended and listed.slurm_id:
        _wind_up(job, listed)
    reason = "" if listed.reason == "None" else listed.reason
    news = {"slurm_id": listed.slurm_id, "state": listed.state, "node": listed.node, "reason": reason}
    SlurmJob.objects.filter(pk=job.pk).update(**news, ended_at=timezone.now() if has_ended else None)


def _wind_up(job: SlurmJob, listed: Listed) -> None:
    """A worker that was killed has handed nothing back."""
    ending = f"Slurm job {listed.slurm_id} ended as {listed.state}."
    logger.info("%s", ending)
    excused = listed.state in _NO_FAULT_OF_THE_WORK
    claims.release(
        claims.last_taken_by(job.name).filter(status=WorkItem.Status.CLAIMED), ending, count_attempt=not excused
    )
    Worker.objects.filter(name=job.name).delete()
    files.delete_script(job.name)
    if not job.joined_at and listed.state not in ("CANCELLED", "PREEMPTED"):
        _back_off(job.pool_id, f"Job {listed.slurm_id} ended as {listed.state} before its worker had started.", job)
    elif job.joined_at and not job.left_in_order and not excused:
        _back_off(job.pool_id, f"The worker of job {listed.slurm_id} died, and the job ended as {listed.state}.", job)


def _back_off(pool_id: int, problem: str, job: SlurmJob | None = None) -> None:
    pool = SlurmPool.objects.get(pk=pool_id)
    if not pool.backing_off:  # jobs that fail together count once
        pause = min(_FIRST_PAUSE * 2 ** min(pool.failures, 10), _LONGEST_PAUSE)
        pool.failures, pool.retry_at = pool.failures + 1, timezone.now() + pause
    pool.problem, pool.log_tail = problem, files.log_tail(job.name) if job else ""
    pool.save(update_fields=["failures", "retry_at", "problem", "log_tail"])
    wait = (pool.retry_at - timezone.now()).total_seconds()
    logger.warning("%s", f"The pool {pool.name} pauses for {wait:.0f} s. {problem}\n{pool.log_tail}".strip())


def _give_up_on_runs(pool: SlurmPool) -> None:
    """A run that several jobs were of no use to gets no more, until it makes progress elsewhere or we are restarted."""
    notes = pool.jobs.filter(submitted_at__gte=pool.loaded_at).exclude(declined={}).values_list("declined", flat=True)
    counts = Counter((pk, mark, why) for each in notes for pk, (mark, why) in each.items())
    active = Run.objects.filter(status__in=Run.ACTIVE).in_bulk({int(pk) for pk, _, _ in counts})
    given_up = {
        pk: why
        for (pk, mark, why), jobs in counts.items()
        if jobs >= _JOBS_BEFORE_GIVING_UP and int(pk) in active and mark in ("", demand.progress_mark(active[int(pk)]))
    }
    for pk in given_up.keys() - pool.given_up.keys():
        logger.warning("Run %s gets no further job of the pool %s, whose jobs %s.", pk, pool.name, given_up[pk])
    SlurmPool.objects.filter(pk=pool.pk).update(given_up=given_up)


def _forget(job: SlurmJob) -> None:
    files.delete(job.name)
    job.delete()
