"""Records on a run which devices it has, and how much of them it uses."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from django.db import transaction
from django.db.models import F
from django.db.models.functions import Coalesce, Greatest

from jobs.models import DeviceUse, Run
from jobs.processes.hardware import Gpu, cuda_id
from jobs.processes.renderers import is_software
from jobs.queue import footprints
from jobs.queue.placement import RENDERING_MEGABYTES
from jobs.results import platforms

_CUDA_CONTEXT_MEGABYTES = 100  # less than any process takes that computes on a GPU
_ON_THE_CPU = "Its model holds no memory on the GPU that it was given, so it computes on the CPU."


def begin(run: Run, worker: str, gpus: Sequence[Gpu], renderer: str, problem: str) -> None:
    """`problem` says why a GPU of the host does not compute or render for it."""
    at_work = () if is_software(renderer) and not run.gpu_need.loads_model else gpus
    names = {cuda_id(gpu): gpu["name"] for gpu in at_work} or {"": platforms.processor()}
    with transaction.atomic():
        if not Run.objects.select_for_update().filter(pk=run.pk).values("pk"):
            return
        for gpu, name in names.items():
            fields = {"name": name[:200], "renderer": renderer}
            DeviceUse.objects.update_or_create(run=run, worker=worker, gpu=gpu, defaults=fields)
    effect = "Its frames are rendered in software, and not on the GPU." if gpus else "It runs without a GPU."
    if problem:
        _warn(run, f"{effect} {problem}")


def record(
    worker: str, gpu: Gpu, slots: Sequence[Run], loaded: Collection[Run], earlier: Mapping[Run, int]
) -> dict[Run, int]:
    """Takes one reading of a GPU. `slots` has the run of each slot on it, and `loaded` those that are at work.

    Only the whole GPU can be read everywhere, since a container hides which process holds what. So a run's memory is
    known only while no other run's model is there.

    Returns the most MB that each run's first slot has taken, which is the next reading's `earlier`. By the time that a
    short run is known to have been at work, its model may have gone.
    """
    counts, ours = Counter(slots), max(0, gpu["used"] - gpu.get("used_by_others", 0))
    most = {run: earlier.get(run, RENDERING_MEGABYTES) for run in counts}
    for run, count in counts.items():
        use, need = DeviceUse.objects.filter(run=run, worker=worker, gpu=cuda_id(gpu)), run.gpu_need
        if (utilisation := gpu["utilisation"]) is not None:
            use.update(readings=F("readings") + 1, utilisation_sum=F("utilisation_sum") + utilisation)
        if any(other.gpu_need.loads_model for other in counts if other != run):
            continue
        use.update(peak_megabytes=Greatest(Coalesce("peak_megabytes", 0), ours))
        most[run] = first = max(most[run], ours - (count - 1) * RENDERING_MEGABYTES if need.shared else ours // count)
        if need.loads_model and run in loaded and use.exclude(model_megabytes__gte=first).update(model_megabytes=first):
            footprints.measured(run, first)
            if not run.devices.filter(worker=worker, peak_megabytes__gte=_CUDA_CONTEXT_MEGABYTES).exists():
                _warn(run, _ON_THE_CPU)  # Rollyard's own models refuse to, but a lab's program may not
    return most


@transaction.atomic
def _warn(run: Run, message: str) -> None:
    for stored in Run.objects.select_for_update().filter(pk=run.pk).only("warnings"):
        if message not in stored.warnings:
            stored.update(warnings=[*stored.warnings, message])
