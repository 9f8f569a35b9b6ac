"""How much GPU memory a run needs: what was stated, or else measured on its like, or else estimated."""

import hashlib
import json
import math
from typing import Any

from django.db.models import Max, Q

from jobs.kind import GpuModel, GpuUse
from jobs.models import DeviceUse, Run
from jobs.models.devices import Basis

_NO_EFFECT_ON_MEMORY = {"name", "seed", "steps", "learning_rate", "save_every", "validate_on", "validation_episodes"}


def fields_for(run: Run, planned: GpuModel | GpuUse | None) -> dict[str, Any]:
    """The columns of a new run."""
    use = "model" if isinstance(planned, GpuModel) else planned or run.spec.gpu_use
    if use != "whole" and (run.spec.trains or run.gpu_memory):
        use = "model"
    if use in ("none", "light"):
        return {"gpu_use": use}
    settings = {name: value for name, value in run.params.items() if name not in _NO_EFFECT_ON_MEMORY}
    model = planned if isinstance(planned, GpuModel) else GpuModel(json.dumps(settings, sort_keys=True))
    key = hashlib.sha256(f"{run.kind} {run.gpus} {model.key}".encode()).hexdigest()[:32]
    if run.gpu_memory:
        megabytes, basis = math.ceil(run.gpu_memory * 1024), Basis.STATED
    elif use == "model" and (known := _latest_measurement(key)):
        megabytes, basis = known, Basis.MEASURED
    else:
        megabytes, basis = model.megabytes, Basis.ESTIMATED if model.megabytes else Basis.UNKNOWN
    return {
        "gpu_use": use,
        "gpu_key": key,
        "gpu_megabytes": megabytes,
        "gpu_basis": basis,
        "shares_model": model.shared,
    }


def measured(run: Run, megabytes: int) -> None:
    """Tells the run, and the active ones like it. One that takes a whole GPU may just have taken all that it found."""
    alike = Q(pk=run.pk) | Q(gpu_key=run.gpu_key) if run.gpu_key else Q(pk=run.pk)
    lower = Q(gpu_basis=Basis.MEASURED, gpu_megabytes__lt=megabytes)
    outdated = Run.objects.filter(alike, lower | Q(gpu_basis__in=[Basis.UNKNOWN, Basis.ESTIMATED]), gpu_use="model")
    for pk in outdated.filter(status__in=Run.ACTIVE).values_list("pk", flat=True):  # singly, so as not to deadlock
        outdated.filter(pk=pk).update(gpu_basis=Basis.MEASURED, gpu_megabytes=megabytes)


def _latest_measurement(key: str) -> int | None:
    """The latest, and not the largest, so that a reading which another program spoilt does not last."""
    uses = DeviceUse.objects.filter(run__gpu_key=key).exclude(model_megabytes=None)
    by_run = uses.values("run").annotate(most=Max("model_megabytes")).order_by("-run")
    return by_run.values_list("most", flat=True).first()
