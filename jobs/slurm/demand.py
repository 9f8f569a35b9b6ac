"""How many jobs the waiting work can use. It seats each run as the workers themselves would, on paper."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jobs.models import Run, SlurmJob, SlurmPool, Worker, WorkItem
from jobs.processes.hardware import cuda_id
from jobs.queue import backlog, placement, scheduling
from jobs.queue.pools import suiting


@dataclass(eq=False)
class Seat:
    """A worker that is online, one that a job will bring, or one for which a job is to be submitted."""

    worker: Worker
    job: SlurmJob | None = None
    pool: SlurmPool | None = None
    run_ids: list[int] = field(default_factory=list)  # the waiting runs that it would take

    @property
    def is_new(self) -> bool:
        return self.pool is not None and self.job is None

    def takes(self, run: Run) -> bool:
        """If it has room for one more of the run's processes, it now has that process."""
        worker = self.worker
        if not scheduling.has_slot(worker, run) or (run.hosts > 1 and not worker.free_seats):
            return False
        if (gpus := placement.choose(worker, run)) is None:
            return False
        worker.run_ids = [*worker.run_ids, run.pk]
        worker.placements = [*worker.placements, [run.pk, [cuda_id(gpu) for gpu in gpus]]]
        self.run_ids.append(run.pk)
        return True

    def drop(self, run: Run) -> None:
        """Undoes `takes`, if no other run has been seated since."""
        for _ in range(self.run_ids.count(run.pk)):
            for each in (self.run_ids, self.worker.run_ids, self.worker.placements):
                each.pop()


def waiting() -> Iterator[Run]:
    """The runs that one more process could work on now."""
    attending = _attending()
    return (run for run in scheduling.in_queue_order(scheduling.due()) if scheduling.has_place(run, attending))


def pools_for(run: Run, pools: Sequence[SlurmPool]) -> list[SlurmPool]:
    return [pool for pool in suiting(run, pools, scheduling.lacking) if str(run.pk) not in pool.given_up]


def plan(pools: Sequence[SlurmPool]) -> list[Seat]:
    """`pools` are from `jobs.queue.pools.current`."""
    online, attending = {each.name: each for each in Worker.online()}, _attending()
    seats = []
    for pool in pools:
        for job in pool.jobs.all():
            if job.name in online:
                seats.append(Seat(online.pop(job.name), job, pool))
            elif not job.joined_at and job.state in (SlurmJob.PENDING, "CONFIGURING", "RUNNING"):
                seats.append(Seat(pool.expected_worker(), job, pool))
    seats += [Seat(each) for each in online.values()]
    seats.sort(key=lambda seat: (seat.worker.pk is None, seat.job is not None and seat.job.state == SlurmJob.PENDING))
    for run in waiting():
        if any(_room_in(pool, seats) for pool in pools) or any(len(s.worker.run_ids) < s.worker.slots for s in seats):
            _seat(run, pools_for(run, pools), seats, attending)
    return seats


def _seat(run: Run, pools: list[SlurmPool], seats: list[Seat], attending: Counter[int]) -> None:
    # A pool's worker that is online shows what the next one would lack too.
    lacking = {seat.pool for seat in seats if seat.worker.pk and scheduling.lacking(seat.worker, run)}
    pools = [pool for pool in pools if pool not in lacking]
    if run.hosts == 1:
        _fill(run, pools, seats, attending)
        return
    for pool in pools:  # ranks need equal devices, and some of them are of no use without the rest
        before = attending[run.pk]
        _fill(run, [pool], seats, attending)
        if attending[run.pk] >= run.hosts:
            return
        attending[run.pk] = before
        for seat in seats:
            seat.drop(run)
        seats[:] = [seat for seat in seats if seat.run_ids or not seat.is_new]


def _fill(run: Run, pools: list[SlurmPool], seats: list[Seat], attending: Counter[int]) -> None:
    left = run.items.filter(status__in=[WorkItem.Status.PENDING, WorkItem.Status.CLAIMED]).count()
    left += backlog.unwritten(run)

    def is_wanted(pool: SlurmPool | None) -> bool:
        """A job takes minutes to come, so it is not worth having for a few items."""
        worth = math.ceil(left / pool.items_per_slot) if pool and run.hosts == 1 else left
        return attending[run.pk] < (1 if run.serial else worth) and scheduling.may_connect(run, attending)

    for seat in seats:
        if seat.pool is None or seat.pool in pools:
            while is_wanted(None if seat.worker.pk else seat.pool) and seat.takes(run):
                attending[run.pk] += 1
    for pool in pools:
        while is_wanted(pool) and _room_in(pool, seats):
            seat = Seat(pool.expected_worker(), pool=pool)
            while is_wanted(pool) and seat.takes(run):
                attending[run.pk] += 1
            if not seat.run_ids:
                break
            seats.append(seat)


def _room_in(pool: SlurmPool, seats: Sequence[Seat]) -> bool:
    new = sum(seat.is_new and seat.pool == pool for seat in seats)
    return not pool.backing_off and len(pool.jobs.all()) + new < pool.max_jobs


def _attending() -> Counter[int]:
    return Counter(pk for worker in Worker.online() for pk in worker.run_ids)


def progress_mark(run: Run) -> str:
    """Changes whenever the run stores something that a later attempt builds on."""
    first = run.items.order_by("pk").values_list("payload", flat=True).first() or {}
    return (
        f"{run.items.filter(status=WorkItem.Status.DONE).count()} {run.checkpoints.count()} {first.get('resume_point')}"
    )
