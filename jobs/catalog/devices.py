"""The devices that worked on a run, as its page and the API show them."""

from dataclasses import dataclass

from jobs.models import Run
from jobs.results.grouping import grouped


@dataclass(frozen=True)
class Devices:
    """Those with one name and one renderer."""

    name: str
    gpus: int  # 0 for a processor
    workers: list[str]
    renderer: str
    peak_megabytes: int | None
    utilisation: float | None  # the mean, from 0 to 1


def devices_of(run: Run) -> list[Devices]:
    """GPUs come first."""
    found = []
    for (name, renderer), uses in grouped(run.devices.all(), lambda use: (use.name, use.renderer)).items():
        peak = max((use.peak_megabytes for use in uses if use.peak_megabytes is not None), default=None)
        readings = sum(use.readings for use in uses)
        busy = sum(use.utilisation_sum for use in uses) / readings / 100 if readings else None
        workers = sorted({use.worker for use in uses})
        found.append(Devices(name, sum(bool(use.gpu) for use in uses), workers, renderer, peak, busy))
    return sorted(found, key=lambda each: (-each.gpus, each.name))
