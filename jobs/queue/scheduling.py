"""Which run a worker's idle slot takes, when a busy one is preempted, and what a queued run is waiting for."""

from collections import Counter
from collections.abc import Sequence

from django.db.models import Case, QuerySet, When
from django.template.defaultfilters import pluralize
from django.utils import timezone

from jobs.kind import kinds_that
from jobs.models import Run, Worker, WorkItem
from jobs.processes.hardware import Gpu
from jobs.queue import dispatch, server_turns, tunnels


def lacking(worker: Worker, run: Run) -> list[str]:
    gpus = [f"{run.gpus} GPU{pluralize(run.gpus)}"] if run.gpus > len(worker.gpus) else []
    return [
        *gpus,
        *run.spec.lacking(worker, run),
        *(str(each) for each in run.requires if each not in worker.capabilities),
    ]


def in_queue_order(runs: QuerySet[Run]) -> QuerySet[Run]:
    """Higher priority goes first. Within a priority, trainings go last, and older runs first."""
    trains = Case(When(kind__in=kinds_that(lambda kind: kind.trains), then=1), default=0)
    return runs.order_by("-priority", trains, "pk")


def next_for(worker: Worker, excluding: Sequence[int] = ()) -> Run | None:
    if worker.draining or len(worker.run_ids) >= worker.slots:
        return None
    others = list(Worker.online().exclude(pk=worker.pk))
    attending = Counter(pk for each in (worker, *others) for pk in each.run_ids)
    for run in in_queue_order(_due().exclude(pk__in=excluding)):
        has_place = attending[run.pk] < _places(run) and _server_has_place(run, attending)
        has_place = has_place and tunnels.have_room(run, attending)
        if has_place and _may_start(worker, run) and _may_join_gang(worker, run, others):
            return run
    return None


def gpus_for(worker: Worker, run: Run, taken: Sequence[tuple[Run, Sequence[Gpu]]]) -> list[Gpu]:
    """Picks the least used GPUs, avoiding those of a training. `taken` holds each busy slot's run and GPUs."""
    load = Counter(gpu["index"] for _, gpus in taken for gpu in gpus)
    training = {gpu["index"] for other, gpus in taken if not other.spec.preemptible for gpu in gpus}
    in_order = sorted(worker.gpus, key=lambda gpu: (gpu["index"] in training, load[gpu["index"]]))
    return in_order[: _gpus_wanted(worker, run)]


def should_preempt(run_id: int, worker_name: str) -> bool:
    """Asked between two items. True if the worker is draining, or a more urgent run needs this slot or server."""
    worker, run = Worker.objects.filter(name=worker_name).first(), Run.objects.filter(pk=run_id).first()
    if worker is None or run is None or worker.draining:
        return worker is not None
    if _holds_up_a_more_urgent_run(run):
        return True
    if not Run.objects.filter(status=Run.Status.QUEUED).exists():  # far cheaper than asking which of them are due
        return False
    for waiting in in_queue_order(_due().filter(status=Run.Status.QUEUED, hosts=1, priority__gte=run.priority)):
        goes_first = (waiting.priority, not waiting.spec.trains) > (run.priority, not run.spec.trains)
        staying = Counter(pk for each in Worker.online() for pk in each.run_ids) - Counter([run_id])
        if not (goes_first and _may_start(worker, waiting) and tunnels.have_room(waiting, staying)):
            continue
        if not tunnels.have_room(waiting, staying + Counter([run_id])):
            return True
        if not any(waiting.pk in each.run_ids or _has_room(each, waiting) for each in Worker.online()):
            return True
    return False


def queued_for(run: Run, workers: QuerySet[Worker] | None = None) -> str | None:
    """What a queued run is waiting for, once its inputs exist. A run that has begun may wait for its server too."""
    if run.status != Run.Status.QUEUED:
        return server_turns.awaited(run)
    if run.waiting_for():
        return None
    workers = Worker.online() if workers is None else workers
    if not (active := [each for each in workers if not each.draining]):
        return "a worker that is not being drained" if workers else "a worker to come online"
    if missing := min((lacking(each, run) for each in active), key=len):
        return f"a worker with {' and '.join(missing)}"
    if turn := server_turns.awaited(run) or tunnels.awaited(run):
        return turn
    if run.hosts > 1:
        return f"{run.hosts} workers to be free at once"
    return "a free slot" if run.spec.preemptible else "a free slot for training"


def _due() -> QuerySet[Run]:
    return dispatch.claimable().filter(dispatch_after__lte=timezone.now())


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


def _has_room(worker: Worker, run: Run) -> bool:
    return not worker.draining and len(worker.run_ids) < worker.slots and _may_start(worker, run)


def _may_start(worker: Worker, run: Run) -> bool:
    """Trainings leave a slot to the rest, and have their GPUs to themselves."""
    if lacking(worker, run) or not run.spec.suits(worker, run):
        return False
    if run.spec.preemptible or run.items.filter(stage__gt=0).exists():
        return True
    held = Run.objects.filter(kind__in=kinds_that(lambda kind: not kind.preemptible)).in_bulk(worker.run_ids)
    trainings = [held[pk] for pk in worker.run_ids if pk in held]
    if sum(_gpus_wanted(worker, each) for each in (run, *trainings)) > len(worker.gpus):
        return False
    return run.hosts > 1 or len(trainings) < max(1, worker.slots - 1)


def _gpus_wanted(worker: Worker, run: Run) -> int:
    return run.gpus or (len(worker.gpus) if run.spec.wants_all_gpus(run) else min(len(worker.gpus), 1))


def _may_join_gang(worker: Worker, run: Run, others: Sequence[Worker]) -> bool:
    """Ranks spread over the workers before one takes two. One gang assembles at a time, so that two cannot deadlock."""
    if run.hosts == 1:
        return True
    if not worker.free_seats:
        return False
    if run.pk in worker.run_ids and any(_seats(each, run) and run.pk not in each.run_ids for each in others):
        return False
    gangs = list(in_queue_order(dispatch.claimable().filter(hosts__gt=1)))
    assembling = [each for each in gangs if each.status == Run.Status.RUNNING or each.pk in worker.run_ids]
    able = [each for each in gangs if each.hosts <= sum(_seats(one, each) for one in (worker, *others))]
    return run in (assembling or able)[:1]


def _seats(worker: Worker, run: Run) -> int:
    return 0 if worker.draining or lacking(worker, run) else worker.free_seats
