"""Where this host keeps the simulators' virtualenvs, and which of them a launch may count on."""

import os
from pathlib import Path

from django.conf import settings

from jobs.catalog.virtualenvs import Installation
from jobs.kind import kinds_that
from jobs.models import Requirement, Run, Worker
from simulators.registry import simulators


def of(simulator: str) -> Installation:
    cache = Path(os.environ.get("ROLLYARD_SIMULATORS") or settings.ROLLYARD_HOME / "simulators")
    return Installation(simulator, simulators.get(simulator), cache.expanduser().resolve())


def latest_install(simulator: str) -> Run | None:
    installs = Run.objects.filter(kind__in=kinds_that(lambda kind: kind.installs_simulator))
    return installs.filter(params__simulator=simulator).order_by("pk").last()


def requirement(simulator: str) -> Requirement:
    return Requirement("simulator", simulator)


def is_usable(simulator: str) -> bool:
    """Whether it is installed here or on a worker, or somebody has launched its installation."""
    if of(simulator).ready or any(requirement(simulator) in each.capabilities for each in Worker.objects.all()):
        return True
    run = latest_install(simulator)
    return run is not None and (run.active or run.status == Run.Status.SUCCEEDED)


def usable() -> list[str]:
    return [name for name in simulators.loaded() if is_usable(name)]
