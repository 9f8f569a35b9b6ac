"""Which of a worker's GPUs a slot gets. Runs share a GPU for as long as their memory fits into it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta

from django.template.defaultfilters import pluralize
from django.utils import timezone

from jobs.models import Run, Worker
from jobs.models.devices import Basis
from jobs.models.requirements import RENDERER
from jobs.processes.hardware import Gpu, cuda_id

RENDERING_MEGABYTES = 300  # set aside for each slot's simulator
FAULT_LASTS = timedelta(minutes=30)  # for how long a run avoids a place where it met a worker's fault
NEARLY_ALL = 0.9  # of a GPU's memory: a driver or a desktop always has some
_OF_NOMINAL = 0.93  # a GPU that is sold with 24 GB may have 22.5
_HEADROOM = 1.2  # on top of what was measured or estimated


def uses_gpu(run: Run) -> bool:
    return bool(run.gpus) or run.gpu_use != "none" or RENDERER in run.requires


def lacking(worker: Worker, run: Run) -> list[str]:
    """What the worker's hardware lacks for this run, however idle it is."""
    if run.gpus > len(worker.gpus):
        return [f"{run.gpus} GPU{pluralize(run.gpus)}"]
    on_gpu = bool(worker.gpus) and uses_gpu(run)
    if on_gpu or run.gpu_basis in (Basis.STATED, Basis.OVERFLOWED):
        if sum(is_large_enough(gpu, run) for gpu in worker.gpus) < (run.gpus or 1):
            return [f"{gigabytes(run.gpu_megabytes)} of memory on a GPU" if run.gpu_megabytes else "a GPU"]
        if run.gpus > 1 and sum("mig" not in gpu for gpu in worker.gpus) < run.gpus:
            return [f"{run.gpus} whole GPUs"]  # a process can use only one MIG instance
    is_usable = len(_usable(worker, run)) >= (run.gpus or 1) if on_gpu else "" not in _faulty(worker, run)
    return [] if is_usable else ["no fault"]


def choose(
    worker: Worker, run: Run, reserved: Collection[str] = (), leaving: Callable[[Run], bool] | None = None
) -> list[Gpu] | None:
    """The least used GPUs that have room, avoiding a training's, or None if too few have.

    With `leaving`, it answers for the time when the runs for which that is true have left.
    """
    if not worker.gpus or not uses_gpu(run):
        return []
    usable, slots = _usable(worker, run), slots_by_gpu(worker)
    whole = [gpu for gpu in usable if "mig" not in gpu]
    wanted = run.gpus or (max(1, len(whole)) if run.spec.wants_all_gpus(run) else 1)

    def has_room(gpu: Gpu) -> bool:
        staying = [each for each in slots[cuda_id(gpu)] if not (leaving and leaving(each))]
        return cuda_id(gpu) not in reserved and _fits(gpu, run, staying, by_reading=leaving is None)

    def load(gpu: Gpu) -> tuple[bool, int, int]:
        here = slots[cuda_id(gpu)]
        return any(not each.spec.preemptible for each in here), len(here), gpu.get("used_by_others", 0) // 1024

    free = sorted(filter(has_room, whole if wanted > 1 else usable), key=load)
    return free[:wanted] if len(free) >= wanted else None


def awaited(workers: Sequence[Worker], run: Run) -> str:
    """What a run waits for, if these workers have a slot for it but no GPU."""
    if all(choose(worker, run, leaving=lambda _: True) is None for worker in workers):
        return "programs outside Rollyard to free GPU memory"
    need = run.gpu_need
    present = {each for worker in workers for here in slots_by_gpu(worker).values() for each in here}
    if owners := sorted(each.pk for each in present if each.gpu_need.owns and each != run):
        return f"a GPU that run {owners[0]} does not have to itself"
    if need.owns:
        return "GPUs of its own" if run.gpus > 1 or run.spec.wants_all_gpus(run) else "a GPU of its own"
    if need.is_unknown:
        return "a GPU with no other model on it, since its own memory has yet to be measured"
    if unknown := sorted(each.pk for each in present if each.gpu_need.is_unknown and need.loads_model):
        return f"the GPU memory of run {unknown[0]} to be measured"
    without_training = "" if run.spec.preemptible else " that has no training"
    return f"{gigabytes(_megabytes_of(run, 1))} of free memory on a GPU{without_training}"


def if_too_small(workers: Sequence[Worker], run: Run) -> str:
    """A remark on what the run waits for, if these workers have GPUs and none is large enough."""
    gpus = [gpu for worker in workers for gpu in worker.gpus]
    if not gpus or any(is_large_enough(gpu, run) for gpu in gpus):
        return ""
    largest = gigabytes(max(gpu["megabytes"] for gpu in gpus))
    return f" (the largest online has {largest}; launch it with another gpu_memory to change the need)"


def stated_megabytes(run: Run) -> int:
    """The smallest GPU that has the memory which the run's launch stated, or 0."""
    return int(1024 * (run.gpu_memory or 0) * _OF_NOMINAL)


def slots_by_gpu(worker: Worker) -> dict[str, list[Run]]:
    """The run of each slot that has a GPU, by `cuda_id`."""
    runs = Run.objects.defer("preflight").in_bulk([pk for pk, ids in worker.placements if ids])
    return {
        name: [runs[pk] for pk, ids in worker.placements if name in ids and pk in runs]
        for name in map(cuda_id, worker.gpus)
    }


def gigabytes(megabytes: float) -> str:
    return f"{megabytes / 1024:.1f} GB"


def _usable(worker: Worker, run: Run) -> list[Gpu]:
    faulty, renders = _faulty(worker, run), RENDERER in run.requires
    able = (gpu for gpu in worker.gpus if is_large_enough(gpu, run) and not (renders and gpu.get("renderer") == ""))
    return [gpu for gpu in able if cuda_id(gpu) not in faulty]


def _faulty(worker: Worker, run: Run) -> set[str]:
    """The GPUs that the run avoids, for its faults since the worker started. "" stands for a slot without one.

    Each is tried once more after a while, but not twice, or a run that is slow to fail would go round them for ever.
    """
    times: dict[str, list[float]] = defaultdict(list)
    for fault in run.faults:
        if fault["worker"] == worker.name and fault["at"] >= worker.started_at.timestamp():
            for name in fault["avoid"]:
                times[name].append(fault["at"])
    now, lasts = timezone.now().timestamp(), FAULT_LASTS.total_seconds()
    return {name for name, at in times.items() if now - max(at) < lasts or max(at) - min(at) >= lasts}


def is_large_enough(gpu: Gpu, run: Run) -> bool:
    needed = run.gpu_megabytes * (_OF_NOMINAL if run.gpu_basis == Basis.STATED else 1)
    return run.gpu_basis == Basis.ESTIMATED or not 0 < gpu["megabytes"] < needed


def _fits(gpu: Gpu, run: Run, slots: Sequence[Run], *, by_reading: bool) -> bool:
    need, counts = run.gpu_need, Counter(slots)
    own = counts.pop(run, 0)
    if _excludes(run, counts) or (own and not need.shared and (need.owns or need.is_unknown)):
        return False
    total, others = gpu["megabytes"], gpu.get("used_by_others", 0)
    if not total or (own and (need.owns or need.is_unknown)):
        return True
    if need.owns or need.is_unknown:  # a desktop may use some of it, but another person's training may not
        return total - others >= min(run.gpu_megabytes or total / 2, _most_to_wait_for(gpu, run))
    if not slots:
        return total - others >= min(run.gpu_megabytes or RENDERING_MEGABYTES, _most_to_wait_for(gpu, run))
    promised = others + sum(_megabytes_of(each, count) for each, count in Counter(slots).items())
    taken = max(promised, gpu.get("used", 0)) if by_reading else promised
    return taken + _megabytes_of(run, own + 1) - _megabytes_of(run, own) <= total


def _most_to_wait_for(gpu: Gpu, run: Run) -> float:
    """An estimate must not keep a run off a small GPU."""
    return gpu["megabytes"] * (0.5 if run.gpu_basis == Basis.ESTIMATED else NEARLY_ALL)


def _excludes(run: Run, neighbours: Collection[Run]) -> bool:
    """A model of unknown size is measured on its own, and no two trainings share a GPU."""
    need = run.gpu_need
    for other in neighbours:
        theirs = other.gpu_need
        two_models = need.loads_model and theirs.loads_model
        two_trainings = not run.spec.preemptible and not other.spec.preemptible
        if need.owns or theirs.owns or two_trainings or (two_models and (need.is_unknown or theirs.is_unknown)):
            return True
    return False


def _megabytes_of(run: Run, slots: int) -> float:
    """What this many of its slots take of one GPU."""
    first = max(run.gpu_megabytes * (1 if run.gpu_basis == Basis.STATED else _HEADROOM), RENDERING_MEGABYTES)
    return first + (slots - 1) * RENDERING_MEGABYTES if slots and run.gpu_need.shared else first * slots
