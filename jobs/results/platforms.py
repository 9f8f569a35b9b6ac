"""The kind of device and renderer of this process. Episodes repeat bit for bit only on the same kind."""

import platform
from contextlib import suppress
from pathlib import Path

from jobs.models import Run
from jobs.processes import hardware
from simulators import gl
from simulators.registry import SimulatorEntry

UNKNOWN = "unknown"


def describe(simulator: SimulatorEntry) -> str:
    """Call it before the simulator starts, which then inherits the choice of renderer."""
    if simulator.runs_elsewhere:
        return UNKNOWN
    parts = [_processor()]
    if hardware.has_accelerator():
        parts += sorted({gpu["name"] for gpu in hardware.find_gpus()}) or ["an accelerator"]
    if simulator.renders:
        with suppress(gl.NoRenderer):  # the simulator says so itself, or brings a renderer of its own
            parts.append(hardware.find_renderer())
    return ", ".join(parts)


def note(run: Run, name: str) -> None:
    """Adds a platform to the run, whose row must be locked. Earlier episodes without one count as unknown."""
    earlier = run.platforms or ([UNKNOWN] if run.episodes.exclude(outcome="error").exists() else [])
    run.update(platforms=sorted({*earlier, name}))


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    for line in described.read_text().splitlines() if described.exists() else ():
        if line.startswith("model name"):
            return " ".join(line.partition(":")[2].split())
    return platform.processor() or platform.machine()
