"""A host's GPUs and renderers, the slots that have them, and what those use."""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from django.db import DatabaseError, connection
from django.db.models import Max
from django.template.defaultfilters import pluralize

from jobs.models import Run
from jobs.models.requirements import RENDERER
from jobs.processes import hardware, renderers
from jobs.processes.hardware import Gpu, cuda_id
from jobs.processes.renderers import Choice
from jobs.queue import lifecycle, placement
from jobs.storage import database
from jobs.worker import device_use
from simulators import gl

logger = logging.getLogger(__name__)

READING_SECONDS = 2.0
SAVE_SECONDS = 20  # `rollyard up` and the Compose file kill a worker 30 s after they have asked it to stop


@dataclass(eq=False)
class Slot:
    """A place on a worker. An inline run's slot names no worker."""

    worker: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    save_seconds: float = SAVE_SECONDS  # that a training has, once the worker is being shut down
    gpu_ids: Sequence[str] = ()
    holder: str = ""  # of its present process


@dataclass(frozen=True, eq=False)
class _Taken:
    run: Run
    slot: Slot
    last_point: int  # the id of the run's latest metric point then


class Host:
    def __init__(self, worker: str = "") -> None:
        self._worker, self._taken = worker, list[_Taken]()
        self._choices: dict[str, Choice] = {}  # by `cuda_id`; "" is for a host without GPUs
        self._most: dict[str, dict[Run, int]] = {}  # by `cuda_id`: see `device_use.record`
        try:
            self.gpus, self.problem = hardware.list_gpus(), ""
        except hardware.GpusUnknown as error:
            logger.warning("%s", error)
            self.gpus, self.problem = [], str(error)

    def find_renderers(self, gpus: Sequence[Gpu]) -> None:
        for gpu, choice in zip(gpus, renderers.for_gpus(gpus), strict=True):
            self._choices[cuda_id(gpu)] = choice
            gpu["renderer"], gpu["rendering_problem"] = choice.renderer.name if choice.renderer else "", choice.problem
        for problem in hardware.rendering_problems(gpus):
            logger.warning("%s", problem)
        if not self.gpus:
            try:
                self._choices[""] = Choice(renderers.of_this_process())
            except gl.NoRenderer as error:
                logger.warning("%s", error)

    @property
    def renderer(self) -> str:
        """The name of one that works, if any does."""
        return next((each.renderer.name for each in self._choices.values() if each.renderer), "")

    @property
    def placements(self) -> list[tuple[int, Sequence[str]]]:
        return [(each.run.pk, each.slot.gpu_ids) for each in self._taken]

    def occupy(self, run: Run, gpus: Sequence[Gpu]) -> Slot:
        """Records the devices on the run. The caller must `release` the slot."""
        ids = [cuda_id(gpu) for gpu in gpus]
        renderer, problem = self._choices.get(ids[0] if ids else "", Choice(None))
        environment = hardware.environment_for(gpus) if self.gpus else {}
        slot = Slot(self._worker, environment | (renderer.environment if renderer else {}), gpu_ids=ids)
        if placement.uses_gpu(run):
            drawing = renderer.name if renderer and RENDERER in run.requires else ""
            problem = (drawing and problem) if gpus else self.problem
            device_use.begin(run, self._name, gpus, drawing, problem)
        last_point = run.metrics.aggregate(last=Max("pk", default=0))["last"] if gpus else 0
        self._taken = [*self._taken, _Taken(run, slot, last_point)]
        return slot

    def release(self, slot: Slot) -> None:
        self._taken = [each for each in self._taken if each.slot is not slot]

    def read_gpus(self) -> None:
        """Reads their memory and utilisation, and records these on the runs that have them."""
        before = self._taken
        at_work = [each for each in before if each.slot.gpu_ids and _has_done_work(each)]
        try:
            readings, self.problem = hardware.readings(), ""
        except hardware.GpusUnknown as error:
            self.problem = str(error)
            return
        taken = list(dict.fromkeys([*before, *self._taken]))  # a slot may have come or gone meanwhile
        for gpu in self.gpus:
            if (reading := readings.get(cuda_id(gpu))) is None:
                continue
            here = [each for each in taken if cuda_id(gpu) in each.slot.gpu_ids]
            gpu["used"], gpu["utilisation"] = reading
            if not here:
                gpu["used_by_others"] = reading.used
            runs, loaded = [each.run for each in here], {each.run for each in here if each in at_work}
            earlier = self._most.get(cuda_id(gpu), {})
            self._most[cuda_id(gpu)] = device_use.record(self._name, gpu, runs, loaded, earlier)

    @property
    def _name(self) -> str:
        return self._worker or socket.gethostname()


def _has_done_work(taken: _Taken) -> bool:
    """Until then, what its model takes is not yet what it will take."""
    run = taken.run
    if run.spec.trains and not run.metrics.filter(pk__gt=taken.last_point).exists():
        return False
    # Where any slot may take the next item, as in GRPO, those metrics may be another slot's.
    return not run.spec.preemptible or run.items.filter(status="done", holder=taken.slot.holder).exists()


@contextmanager
def inline_slot(run_id: int) -> Iterator[Slot]:
    """It has all the GPUs that this process sees, or those that the run asks for. It fails a run that asks too much.

    A host without GPUs works on its processor, whatever the run asks for.
    """
    if (run := Run.objects.filter(pk=run_id).first()) is None:
        yield Slot()
        return
    host, done = Host(), threading.Event()
    able = [gpu for gpu in host.gpus if not run.gpu_memory or placement.is_large_enough(gpu, run)]
    if host.gpus and len(able) < (run.gpus or 1):
        lifecycle.fail(run.pk, _too_few(host.gpus, run))
        yield Slot()
        return
    gpus = able[: run.gpus or None] if placement.uses_gpu(run) else []
    if any("mig" in gpu for gpu in gpus):
        gpus = gpus[:1]  # a process can use only one instance
    if RENDERER in run.requires:
        host.find_renderers(gpus[:1])
    if gpus:
        host.read_gpus()
    slot = host.occupy(run, gpus)
    reader = threading.Thread(target=_keep_reading, args=(host, done), daemon=True)
    if gpus:
        reader.start()
    try:
        yield slot
    finally:
        done.set()


def _too_few(gpus: Sequence[Gpu], run: Run) -> str:
    asked = " and ".join(f"{name}={value:g}" for name, value in run.stated_placement.items())
    sizes = ", ".join(placement.gigabytes(gpu["megabytes"]) for gpu in gpus)
    return f"It was launched with {asked}, but this process sees {len(gpus)} GPU{pluralize(len(gpus))} ({sizes})."


def _keep_reading(host: Host, done: threading.Event) -> None:
    while not done.wait(READING_SECONDS):
        try:
            host.read_gpus()
        except DatabaseError as error:
            database.reconnect(error)
    connection.close()
