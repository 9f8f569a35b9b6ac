"""What a process can tell of its place in a cluster job, and among the processes of one training."""

import multiprocessing
import os
import sys
from typing import Any

from rollyard.console import say

# torchrun's come first, since it may run under `srun` or `mpirun`. Lightning's own launcher sets no RANK.
_TRAINING_RANKS = ("LOCAL_RANK", "NODE_RANK")
_LAUNCHER_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


def should_write() -> bool:
    """True in the one process of a training that logs for all."""
    if _is_data_loader():
        return False
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    if (rank := _number("RANK")) is not None:
        return rank == 0
    if any(map(_number, _TRAINING_RANKS)):
        return False
    for name in _LAUNCHER_RANKS:
        if (rank := _number(name)) is not None:
            if rank == 1:
                say(f"Only rank 0 logs, and {name} is 1 here. If each task is a training of its own, set RANK=0.")
            return rank == 0
    return True


def slurm_job() -> dict[str, Any] | None:
    """What stays the same when Slurm requeues the job, and how often it has."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    cluster, task = os.environ.get("SLURM_CLUSTER_NAME", ""), _number("SLURM_PROCID") or 0
    return {"id": f"slurm/{cluster}/{job}/{task}", "restart": _number("SLURM_RESTART_COUNT") or 0}


def _number(variable: str) -> int | None:
    """Some launchers write −1 for "not distributed"."""
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _is_data_loader() -> bool:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True  # a spawned process, which is importing a script that calls `init` at its top level
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())
