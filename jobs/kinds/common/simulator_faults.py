"""Tells an episode that its simulator cannot do from a worker whose simulator can do none."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from jobs.errors import WorkerFault
from jobs.models import Benchmark, Run
from jobs.processes.servers import ServerFailed, ServerLost
from jobs.queue.claims import Claim
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.simulator import SimulatorHandle
from rollyard.keys import EpisodeKey
from rollyard.recording import EpisodeInfo
from simulators.client import FAILED, SimulatorError, SimulatorLost

_OTHER_TASKS = 4  # that are tried while no episode has ended well
_RENDERING = re.compile(r"EGL|GLError|OpenGL|OSMesa|gladLoadGL|[Ff]ramebuffer")


@contextmanager
def ruled_out(simulator: SimulatorHandle, claim: Claim, settings: EpisodeSettings) -> Iterator[None]:
    """Lets an error of a simulator or a server through only if the simulator can do other episodes."""
    try:
        yield
    except ServerLost:
        raise
    except (SimulatorError, SimulatorLost, ServerFailed) as error:
        if simulator.runs_here:
            if isinstance(error, SimulatorLost):
                simulator.close()
            _was_sound(simulator, claim, settings)
        raise


def deserves_another_start(
    simulator: SimulatorHandle, claim: Claim, settings: EpisodeSettings, info: EpisodeInfo
) -> bool:
    """Whether the episode ended in an error that its actions did not cause. Raises WorkerFault."""
    if not (simulator.runs_here and info.error.startswith(FAILED)):
        return False
    return not _was_sound(simulator, claim, settings) or info.specs is None or bool(_RENDERING.search(info.error))


def refuse_a_second(simulator: SimulatorHandle, claim: Claim, settings: EpisodeSettings, info: EpisodeInfo) -> None:
    """Raises WorkerFault if the second start of an episode met one too."""
    if info.error.startswith(FAILED):
        if _RENDERING.search(info.error):
            raise WorkerFault(info.error)
        _was_sound(simulator, claim, settings)


def _was_sound(simulator: SimulatorHandle, claim: Claim, failed: EpisodeSettings) -> bool:
    """Call it after a failure. It starts and renders other episodes, in a new simulator if the present one cannot.

    True if the present one can, and False if only a new one can. Raises WorkerFault if none can.
    """
    cause = ""
    for number, key in enumerate(_controls(claim.item.run, failed.key)):
        try:
            start = simulator.client.reset(replace(failed, key=key, perturb="").token())
            simulator.client.observe(start.specs.camera_names)
        except ServerLost:
            raise
        except (SimulatorError, SimulatorLost, ServerFailed) as error:
            cause = cause or str(error)
            simulator.close()
        else:
            return number == 0
    raise WorkerFault(f"The simulator can start no episode. {cause}")


def _controls(run: Run, failed: EpisodeKey) -> Iterator[EpisodeKey]:
    """At least two. The best control is an episode that has been done, on any worker."""
    if done := run.episodes.exclude(outcome="error").exclude(item=None).values_list("item__payload", flat=True).first():
        yield from [EpisodeKey.model_validate(done.get("key", done))] * 2  # GRPO's payload holds more than the key
        return
    others = [task for task in Benchmark.objects.get(runs=run).tasks if task != failed.task]
    for task in others[:: -(-len(others) // _OTHER_TASKS) or 1]:
        yield failed.model_copy(update={"task": task})
    for index in (failed.index + 1, failed.index):
        yield failed.model_copy(update={"index": index})
