"""Which run a worker's idle slot takes, when a busy one is preempted, and what a queued run is waiting for."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from django.db.models import Case, QuerySet, When
from django.utils import timezone

from jobs.kind import kinds_that
from jobs.models import Run, SlurmPool, Worker, WorkItem
from jobs.processes.hardware import Gpu, cuda_id
from jobs.queue import dispatch, placement, pools, server_turns, tunnels


def lacking(worker: Worker, run: Run) -> list[str]:
    return [
        *placement.lacking(worker, run),
        *run.spec.lacking(worker, run),
        *(str(each) for each in run.requires if each not in worker.capabilities),
    ]


def in_queue_order(runs: QuerySet[Run]) -> QuerySet[Run]:
    """Higher priority goes first. Within a priority, trainings go last, and older runs first."""
    trains = Case(When(kind__in=kinds_that(lambda kind: kind.trains), then=1), default=0)
    return runs.order_by("-priority", trains, "pk")


def next_for(worker: Worker, excluding: Sequence[int] = ()) -> tuple[Run, list[Gpu]] | None:
    """A run that waits for GPUs to become free keeps the runs after it off them."""
    if worker.draining or len(worker.run_ids) >= worker.slots:
        return None
    others, reserved = list(Worker.online().exclude(pk=worker.pk)), set[str]()
    attending = Counter(pk for each in (worker, *others) for pk in each.run_ids)
    for run in in_queue_order(due().exclude(pk__in=excluding)):
        if not (has_place(run, attending) and _may_start(worker, run)):
            continue
        gpus = placement.choose(worker, run, reserved)
        if gpus is not None and _may_join_gang(worker, run, others):
            return run, gpus
        if not attending[run.pk] and (
            run.hosts == 1 or run.hosts <= sum(_seats(one, run) for one in (worker, *others))
        ):
            reserved |= _to_be_freed(worker, run, reserved) or _ids(placement.choose(worker, run, reserved, _will_end))
    return None


def should_preempt(run_id: int, worker_name: str, gpu_ids: Collection[str] = ()) -> bool:
    """Asked between two items. True if the worker is draining, or a more urgent run needs this slot, GPU or server."""
    worker, run = Worker.objects.filter(name=worker_name).first(), Run.objects.filter(pk=run_id).first()
    if worker is None or run is None or worker.draining:
        return worker is not None
    if _holds_up_a_more_urgent_run(run):
        return True
    if not Run.objects.filter(status=Run.Status.QUEUED).exists():  # far cheaper than asking which of them are due
        return False
    for waiting in in_queue_order(due().filter(status=Run.Status.QUEUED, hosts=1, priority__gte=run.priority)):
        staying = Counter(pk for each in Worker.online() for pk in each.run_ids) - Counter([run_id])
        if not (_goes_first(waiting, run) and _may_start(worker, waiting) and tunnels.have_room(waiting, staying)):
            continue
        if not tunnels.have_room(waiting, staying + Counter([run_id])):
            return True
        if any(waiting.pk in each.run_ids or _has_room(each, waiting) for each in Worker.online()):
            continue
        if placement.choose(worker, waiting) is not None or _to_be_freed(worker, waiting).intersection(gpu_ids):
            return True
    return False


def queued_for(
    run: Run, workers: QuerySet[Worker] | None = None, slurm_pools: Iterable[SlurmPool] | None = None
) -> str | None:
    """What a queued run is waiting for, once its inputs exist. A run that has begun may wait for its server too."""
    if run.status != Run.Status.QUEUED:
        return server_turns.awaited(run)
    if run.waiting_for():
        return None
    workers = Worker.online() if workers is None else workers
    active = [each for each in workers if not each.draining]
    if slurm_pools := list(pools.current() if slurm_pools is None else slurm_pools):
        if turn := server_turns.awaited(run) or tunnels.awaited(run):
            return turn
        if job := pools.awaited(run, slurm_pools, active, lacking):
            return job
    if not active:
        return "a worker that is not being drained" if workers else "a worker to come online"
    if missing := min((lacking(each, run) for each in active), key=len):
        return f"a worker with {' and '.join(missing)}{placement.if_too_small(active, run)}"
    if turn := server_turns.awaited(run) or tunnels.awaited(run):
        return turn
    if run.hosts > 1:
        return f"{run.hosts} workers to be free at once"
    with_slot = [each for each in active if has_slot(each, run)]
    if with_slot and all(placement.choose(each, run) is None for each in with_slot):
        return placement.awaited(with_slot, run)
    return "a free slot" if run.spec.preemptible else "a free slot for training"


def due() -> QuerySet[Run]:
    return dispatch.claimable().filter(dispatch_after__lte=timezone.now())


def has_place(run: Run, attending: Counter[int]) -> bool:
    """Whether one more process could work on it. `attending` counts each run's processes."""
    return attending[run.pk] < _places(run) and may_connect(run, attending)


def may_connect(run: Run, attending: Counter[int]) -> bool:
    return _server_has_place(run, attending) and tunnels.have_room(run, attending)


def _places(run: Run) -> int:
    """How many processes can be kept busy."""
    return 1 if run.serial else run.items.filter(status__in=[WorkItem.Status.PENDING, WorkItem.Status.CLAIMED]).count()


def _server_has_place(run: Run, attending: Counter[int]) -> bool:
    """Also counts the processes that are still starting, and so have not yet taken their turn."""
    if run.connections is None:
        return True
    sharing = _sharing_its_server(run).filter(pk__in=attending) if run.server_address else [run]
    limits = {each.pk: each.connections or 1 for each in (run, *sharing)}
    return sum(attending[pk] for pk in limits) < min(limits.values())


def _holds_up_a_more_urgent_run(run: Run) -> bool:
    if run.connections is None or not run.server_address:
        return False
    urgent = _sharing_its_server(run).filter(priority__gt=run.priority, dispatch_after__lte=timezone.now())
    return any(
        server_turns.awaited(waiting)
        and any(not each.draining and _may_start(each, waiting) for each in Worker.online())
        for waiting in urgent & dispatch.ready()
    )


def _sharing_its_server(run: Run) -> QuerySet[Run]:
    return Run.objects.filter(server_address=run.server_address, connections__isnull=False)


def _goes_first(waiting: Run, run: Run) -> bool:
    return (waiting.priority, not waiting.spec.trains) > (run.priority, not run.spec.trains)


def _to_be_freed(worker: Worker, waiting: Run, reserved: Collection[str] = ()) -> set[str]:
    """The GPUs that it gets once the runs that it preempts have left them."""
    return _ids(placement.choose(worker, waiting, reserved, lambda run: _will_end(run) and _goes_first(waiting, run)))


def _will_end(run: Run) -> bool:
    """A training may keep its GPU for days, and no other GPU is kept idle for that long."""
    return run.spec.preemptible


def _ids(gpus: list[Gpu] | None) -> set[str]:
    return set(map(cuda_id, gpus or ()))


def _has_room(worker: Worker, run: Run) -> bool:
    return has_slot(worker, run) and placement.choose(worker, run) is not None


def has_slot(worker: Worker, run: Run) -> bool:
    return not worker.draining and len(worker.run_ids) < worker.slots and _may_start(worker, run)


def _may_start(worker: Worker, run: Run) -> bool:
    """Trainings leave a slot to the rest."""
    if lacking(worker, run) or not run.spec.suits(worker, run) or pools.is_left_to_others(worker, run):
        return False
    if run.spec.preemptible or run.items.filter(stage__gt=0).exists():
        return True
    held = Run.objects.filter(kind__in=kinds_that(lambda kind: not kind.preemptible)).in_bulk(worker.run_ids)
    trainings = [held[pk] for pk in worker.run_ids if pk in held]
    return run.hosts > 1 or len(trainings) < max(1, worker.slots - 1)


def _may_join_gang(worker: Worker, run: Run, others: Sequence[Worker]) -> bool:
    """Ranks spread over the workers before one takes two. One gang assembles at a time, so that two cannot deadlock."""
    if run.hosts == 1:
        return True
    if not worker.free_seats:
        return False
    if run.pk in worker.run_ids and any(_seats_now(each, run) and run.pk not in each.run_ids for each in others):
        return False
    gangs = list(in_queue_order(dispatch.claimable().filter(hosts__gt=1)))
    assembling = [each for each in gangs if each.status == Run.Status.RUNNING or each.pk in worker.run_ids]
    able = [each for each in gangs if each.hosts <= sum(_seats_now(one, each) for one in (worker, *others))]
    return run in (assembling or able)[:1]


def _seats(worker: Worker, run: Run) -> int:
    return 0 if worker.draining or lacking(worker, run) else worker.free_seats


def _seats_now(worker: Worker, run: Run) -> int:
    return 0 if placement.choose(worker, run) is None else _seats(worker, run)
