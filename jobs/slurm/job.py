"""The worker within a Slurm job. It notes what the job was of no use for, so that such jobs do not come for ever."""

import os
import tempfile
import time
from pathlib import Path

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from jobs.errors import Refused
from jobs.models import LogLine, Run, SlurmJob, SlurmPool, Worker, WorkItem
from jobs.queue import claims, dispatch, pools, scheduling
from jobs.slurm import demand, files
from jobs.storage.database import retrying
from jobs.worker.terms import Terms

_RUNS_WATCHED = 500


def work_as(job_name: str) -> None:
    if (job := SlurmJob.objects.select_related("pool").filter(name=job_name).first()) is None:
        raise Refused(f"The database has no job {job_name}. Only `rollyard slurm` starts this command.")
    from jobs.worker.worker import run_worker  # importing it connects to the broker

    terms = JobTerms(job)
    with tempfile.TemporaryDirectory(
        prefix="rollyard-", ignore_cleanup_errors=True
    ) as folder:  # on the node's own disk
        os.environ["ROLLYARD_SCRATCH_IN"], settings.SCRATCH = folder, Path(folder, "scratch").resolve()
        run_worker(job.pool.slots, job.name, terms)
    retrying(terms.note_the_end)


class JobTerms(Terms):
    def __init__(self, job: SlurmJob) -> None:
        super().__init__(job.pool.name, job.pool.idle_seconds, job.pool.save_seconds)
        self._job, self._row, self._began = job, SlurmJob.objects.filter(pk=job.pk), time.monotonic()
        self._marks = {run.pk: demand.progress_mark(run) for run in dispatch.ready()[:_RUNS_WATCHED]}
        self._declined: dict[int, tuple[str, str]] | None = None  # set if it leaves for want of work

    def begin(self, worker: Worker) -> None:
        if self._job.pool.gpus and not worker.has_accelerator:
            raise Refused(f"The job asked for a GPU, but sees none. {worker.gpu_problem}".strip())
        self._row.update(joined_at=timezone.now())
        SlurmPool.objects.filter(pk=self._job.pool_id).update(failures=0, problem="", log_tail="")

    @transaction.atomic
    def take(self, run: Run) -> None:
        # Slurm sets these. The job's row may not have them yet.
        slurm_id, node = (os.environ.get(name, "unknown") for name in ("SLURM_JOB_ID", "SLURMD_NODENAME"))
        log = files.log_of(self._job.name).relative_to(settings.ROLLYARD_HOME)
        text = f"Slurm job {slurm_id} on the node {node} takes this run. Its log is {log} in the home."
        if Run.objects.select_for_update().filter(pk=run.pk).values("pk"):
            LogLine.objects.get_or_create(run=run, text=text)

    def may_leave(self, worker: Worker) -> bool:
        if worker.draining:
            self._declined = {}
            return True
        if self._ranks_to_come():
            return False
        current, self._declined = list(pools.current()), {}
        for run in demand.waiting():
            missing = scheduling.lacking(worker, run)
            if self._job.pool in demand.pools_for(run, current) and (missing or run.hosts == 1):
                self._declined[run.pk] = (
                    "",
                    f"turn out to lack {' and '.join(missing)}" if missing else "do not take it",
                )
        return True

    def note_the_end(self) -> None:
        declined = self._without_progress() if self._declined is None else self._declined
        self._row.update(left_in_order=True, declined=declined)

    def _ranks_to_come(self) -> list[int]:
        """The runs on several hosts that count on this job, while their other jobs are pending."""
        job = self._row.select_related("pool").get()
        counting = job.run_ids if job.pool.attended else []
        return list(dispatch.ready().filter(pk__in=counting, hosts__gt=1).values_list("pk", flat=True))

    def _without_progress(self) -> dict[int, tuple[str, str]]:
        """The runs that had this job for most of its time limit, and have nothing to show for it."""
        taken = claims.last_taken_by(self._job.name)
        was_brief = time.monotonic() - self._began < (self._job.pool.limit_seconds - self.save_seconds) / 2
        if was_brief or taken.filter(status=WorkItem.Status.DONE).exists():
            return {}
        runs = Run.objects.filter(pk__in=[*taken.values_list("run", flat=True), *self._ranks_to_come()])
        why = "reach their time limit before it has saved anything"
        return {run.pk: (mark, why) for run in runs if (mark := self._marks.get(run.pk)) == demand.progress_mark(run)}
