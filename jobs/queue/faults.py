"""A worker's fault is never a policy's error. The work goes back to the queue, and the run avoids that place."""

import re
from collections.abc import Sequence

from django.db.models import F
from django.utils import timezone

from jobs.models import LogLine, Run, Worker, WorkItem
from jobs.models.devices import Basis
from jobs.processes.hardware import cuda_id
from jobs.queue import claims, lifecycle, placement, pools, scheduling
from jobs.queue.claims import Claim
from rollyard.devices import NO_GPU_SEEN, gpus_given

_OUT_OF_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED|CUDA(?: error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
)
_BROKEN = re.compile(
    r"uncorrectable ECC|CUDA error: unknown error|CUDA-capable device.* busy or unavailable|no CUDA-capable device"
    rf"|CUDA_ERROR_(?:ECC_UNCORRECTABLE|NO_DEVICE|DEVICE_UNAVAILABLE|UNKNOWN)|{re.escape(NO_GPU_SEEN)}"
)
_KEPT = 200  # faults per run


def is_of_our_gpu(run: Run, message: str) -> bool:
    """Whether an error blames the GPU of this process's slot. Servers and external tools give us only its text."""
    if not gpus_given() or not run.gpu_need.loads_model or run.server_address:
        return False
    return bool(_OUT_OF_MEMORY.search(message) or _BROKEN.search(message))


def has_stopped(run: Run, holder: str) -> bool:
    return any(each["holder"] == holder for each in run.faults)


def hand_back(claim: Claim, worker_name: str, gpu_ids: Sequence[str], cause: str, *, had_them_alone: bool) -> None:
    """Counts no attempt. Fails the run if nobody else is working on it, or could. Raises ClaimLost."""
    now, cause = timezone.now(), cause.strip()
    of_gpus = gpu_ids and NO_GPU_SEEN not in cause
    place = f"GPU {', '.join(gpu_ids)} of {worker_name}" if of_gpus else worker_name
    with claim.writing() as run:
        worker = Worker.objects.filter(name=worker_name).first()
        if worker is None or run.hosts > 1:  # an inline run has no other place, and ranks cannot move one by one
            lifecycle.fail(run.pk, cause)
            return
        out_of_memory = bool(gpu_ids and _OUT_OF_MEMORY.search(cause))
        avoid = _ask_for_more(run, worker, gpu_ids, had_them_alone) if out_of_memory else list(gpu_ids) or [""]
        if NO_GPU_SEEN in cause:  # that is the virtualenv or the driver, which all its GPUs share
            avoid = [cuda_id(gpu) for gpu in worker.gpus]
        fault = {"worker": worker_name, "holder": claim.item.holder, "at": now.timestamp(), "avoid": avoid}
        run.update(faults=[*run.faults, fault][-_KEPT:])
        Worker.objects.filter(pk=worker.pk).update(fault=f"Run {run.pk} on {place}: {cause}"[:2000], fault_at=now)
        run.refresh_from_db()
        held, said = claims.held_by(claim.item.holder), f"A fault on {place}: {cause}"
        is_attended = run.items.filter(status=WorkItem.Status.CLAIMED).exclude(holder=claim.item.holder).exists()
        online = [each for each in Worker.online() if not each.draining or each == worker]
        to_come = pools.with_larger_gpus(worker) if out_of_memory else pools.in_place_of(worker, run)
        willing = (each for each in (*online, *to_come) if not pools.is_left_to_others(each, run))
        if is_attended or not all(scheduling.lacking(each, run) for each in willing):
            claims.release(held, said, count_attempt=False)
            return
        held.update(attempts=F("attempts") - 1)
        LogLine.objects.create(run=run, text=said)
        others = "GPU or worker" if of_gpus else "worker"
        lifecycle.fail(run.pk, f"{cause}\nThat was on {place}, and no other {others} is left to try.")


def _ask_for_more(run: Run, worker: Worker, gpu_ids: Sequence[str], had_them_alone: bool) -> list[str]:
    """First for a GPU of its own, then for one that other programs leave free, and then for a larger one.

    Returns the GPUs to avoid, which are those that were too small and do not tell their size.
    """
    megabytes = 0 if run.gpu_basis == Basis.ESTIMATED else run.gpu_megabytes
    slots, avoid = placement.slots_by_gpu(worker), []
    for gpu in (each for each in worker.gpus if cuda_id(each) in gpu_ids):
        if had_them_alone and set(slots[cuda_id(gpu)]) <= {run}:
            nearly_all = int(placement.NEARLY_ALL * gpu["megabytes"])
            was_crowded = gpu["megabytes"] - gpu.get("used_by_others", 0) < nearly_all
            larger = max(gpu["megabytes"], pools.nominal_megabytes(worker)) + 1
            megabytes = max(megabytes, nearly_all if was_crowded else larger)
            if not gpu["megabytes"]:
                avoid.append(cuda_id(gpu))
    run.update(gpu_basis=Basis.OVERFLOWED, gpu_megabytes=megabytes)
    return avoid
