"""The kind of device and renderer of this process. Episodes repeat bit for bit only on the same kind."""

import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jobs.models import Run
from jobs.processes import hardware, renderers
from jobs.results.grouping import grouped
from simulators import gl
from simulators.registry import SimulatorEntry

UNKNOWN = "unknown"
_ROWS_NAMED = 3


class Platform(NamedTuple):
    name: str
    renderer: str = ""


def describe(simulator: SimulatorEntry) -> Platform:
    """Call it before the simulator starts, which then inherits the choice of renderer."""
    if simulator.runs_elsewhere:
        return Platform(UNKNOWN)
    parts, renderer = [processor()], ""
    if hardware.has_accelerator():
        parts += sorted({gpu["name"] for gpu in hardware.find_gpus()}) or ["an accelerator"]
    if simulator.renders:
        with suppress(gl.NoRenderer):  # the simulator says so itself, or brings a renderer of its own
            parts.append(renderer := renderers.of_this_process().name)
    return Platform(", ".join(parts), renderer)


def note(run: Run, here: Platform) -> None:
    """Adds a platform to the run, whose row must be locked. Earlier episodes without one count as unknown."""
    earlier = run.platforms or ([UNKNOWN] if run.episodes.exclude(outcome="error").exists() else [])
    run.update(platforms=sorted({*earlier, here.name}), renderers=sorted({*run.renderers, here.renderer} - {""}))


def renderers_of(runs: Iterable[Run]) -> list[str]:
    """Their frames differ slightly. Builds of one renderer count as one."""
    return sorted({renderers.short_name(name) for run in runs for name in run.renderers})


def mixed_renderers(rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """A sentence, if the rows were not all rendered alike. Each is its name and its `renderers_of`."""
    users = grouped(((renderer, name) for name, own in rows for renderer in own), lambda pair: pair[0])
    if len(users) < 2:
        return ""
    parts = []
    for renderer, pairs in sorted(users.items()):
        names = list(dict.fromkeys(name for _, name in pairs))
        more = f" and {len(names) - _ROWS_NAMED} more" if len(names) > _ROWS_NAMED else ""
        parts.append(f"{renderer} for {', '.join(names[:_ROWS_NAMED])}{more}")
    return f"Different renderers drew these frames, which can move a policy's result: {'; '.join(parts)}."


def processor() -> str:
    described = Path("/proc/cpuinfo")
    for line in described.read_text().splitlines() if described.exists() else ():
        if line.startswith("model name"):
            return " ".join(line.partition(":")[2].split())
    return platform.processor() or platform.machine()
