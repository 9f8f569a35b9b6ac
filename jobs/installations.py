"""Where this host keeps the simulators' virtualenvs, and which of them a launch may count on."""

import os
from pathlib import Path

from django.conf import settings

from jobs.models import Run, Worker
from simulators.installation import Installation
from simulators.registry import simulators


def of(simulator: str) -> Installation:
    cache = Path(os.environ.get("ROLLYARD_SIMULATORS") or settings.ROLLYARD_HOME / "simulators")
    return Installation(simulator, simulators.get(simulator), cache.expanduser().resolve())


def latest_install(simulator: str) -> Run | None:
    return Run.objects.filter(kind="install", params__simulator=simulator).order_by("pk").last()


def as_offer(simulator: str) -> str:
    """How a worker lists it among its offers."""
    return f"the simulator {simulator}"


def is_usable(simulator: str) -> bool:
    """Here, on a worker, or asked for by somebody."""
    if of(simulator).ready or any(as_offer(simulator) in each.offers for each in Worker.objects.all()):
        return True
    run = latest_install(simulator)
    return run is not None and (run.active or run.status == Run.Status.SUCCEEDED)


def usable() -> list[str]:
    return [name for name in simulators.load_all()[0] if is_usable(name)]
