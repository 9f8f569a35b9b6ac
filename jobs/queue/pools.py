"""Which Slurm pools suit a run, and what a queued run is waiting for there."""

from collections.abc import Callable, Iterable, Sequence

from django.db.models import Prefetch, QuerySet

from jobs.models import Run, SlurmJob, SlurmPool, Worker

Lacking = Callable[[Worker, Run], list[str]]


def current() -> QuerySet[SlurmPool]:
    """The pools of the file. Their `jobs` are those that have not ended."""
    unended = Prefetch("jobs", SlurmJob.objects.filter(ended_at=None))
    return SlurmPool.objects.filter(max_jobs__gt=0).prefetch_related(unended)


def with_larger_gpus(worker: Worker) -> list[Worker]:
    """The workers that other pools could bring, for a run that has run out of memory on this one."""
    largest = max((gpu["megabytes"] for gpu in worker.gpus), default=0)
    larger = SlurmPool.objects.filter(max_jobs__gt=0, gpu_megabytes__gt=largest).exclude(name=worker.pool)
    return [pool.expected_worker() for pool in larger]


def nominal_megabytes(worker: Worker) -> int:
    """The size that its pool states for a GPU, which is often a little more than the GPU has, or else 0."""
    return SlurmPool.objects.filter(name=worker.pool).values_list("gpu_megabytes", flat=True).first() or 0


def in_place_of(worker: Worker, run: Run) -> list[Worker]:
    """The next worker of its pool, if the run has met a fault on no other, since one node may be faulty."""
    if any(each["avoid"] and each["worker"] != worker.name for each in run.faults):
        return []
    return [pool.expected_worker() for pool in SlurmPool.objects.filter(name=worker.pool, max_jobs__gt=0)]


def is_left_to_others(worker: Worker, run: Run) -> bool:
    """A job leaves the runs that its pool has given up, and those for which a job with GPUs will come."""
    if not worker.pool or (own := SlurmPool.objects.filter(name=worker.pool).first()) is None:
        return False
    return str(run.pk) in own.given_up or (not own.gpus and needs_gpu_pool(run, SlurmPool.objects.exclude(max_jobs=0)))


def suiting(run: Run, pools: Sequence[SlurmPool], lacking: Lacking) -> list[SlurmPool]:
    """The pools whose workers could do the run, those with the fewest GPUs first, unless it would use more."""
    workers = {pool: pool.expected_worker() for pool in pools}
    able = [pool for pool, worker in workers.items() if not lacking(worker, run) and run.spec.suits(worker, run)]
    if needs_gpu_pool(run, pools):
        able = [pool for pool in able if pool.gpus]
    able = [pool for pool in able if run.hosts <= pool.max_jobs * (1 if pool.gpus else pool.slots)]
    return sorted(able, key=lambda pool: -pool.gpus if run.spec.wants_all_gpus(run) else pool.gpus)


def awaited(run: Run, pools: Sequence[SlurmPool], workers: Sequence[Worker], lacking: Lacking) -> str | None:
    """In words, or None if Slurm has no part in it. `workers` are those that are online."""
    jobs = [job for pool in pools for job in pool.jobs.all() if run.pk in job.run_ids and not job.joined_at]
    if jobs := [job for job in jobs if job.slurm_id]:
        more = f", and {len(jobs) - 1} more" if len(jobs) > 1 else ""
        return f"Slurm job {jobs[0].slurm_id} in the pool {jobs[0].pool.name} ({_state_of(jobs[0])}){more}"
    if sum(not lacking(each, run) and _may_have(each, run, pools) for each in workers) >= run.hosts:
        return None
    if able := suiting(run, pools, lacking):
        return _awaited_in(min(able, key=lambda pool: (str(run.pk) in pool.given_up, pool.backing_off)), run)
    if missing := min((lacking(pool.expected_worker(), run) for pool in pools), key=len):
        return f"a worker with {' and '.join(missing)}, which no Slurm pool has"
    if run.hosts > 1:
        return f"{run.hosts} workers at once, which is more than any Slurm pool that suits it may have"
    return "a worker outside Slurm, since no pool suits it"


def needs_gpu_pool(run: Run, pools: Iterable[SlurmPool]) -> bool:
    """A model is not left to a job without GPUs while the cluster has some."""
    return run.gpu_need.loads_model and any(pool.gpus for pool in pools)


def _may_have(worker: Worker, run: Run, pools: Sequence[SlurmPool]) -> bool:
    return run.spec.suits(worker, run) and not (worker.pool and not worker.gpus and needs_gpu_pool(run, pools))


def _state_of(job: SlurmJob) -> str:
    if job.pool.silence or not job.pool.attended:
        return "Slurm does not answer" if job.pool.attended else "rollyard slurm is not running"
    return job.in_words


def _awaited_in(pool: SlurmPool, run: Run) -> str:
    if not pool.attended:
        return "a Slurm job, but rollyard slurm is not running"
    if why := pool.given_up.get(str(run.pk)):
        return f"another worker, since the jobs of the pool {pool.name} {why}"
    if pool.silence:
        return "Slurm to answer"
    if pool.backing_off:
        return f"the pool {pool.name} to be tried again. {pool.problem.rstrip('.')}"
    if len(pool.jobs.all()) >= pool.max_jobs:
        return f"room in the pool {pool.name}, which is at its limit of jobs ({pool.max_jobs})"
    return f"a job to be submitted to the pool {pool.name}"
