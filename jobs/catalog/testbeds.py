"""What a benchmark offers to perturb."""

from collections.abc import Iterator
from contextlib import contextmanager

from jobs.errors import BadParameters
from jobs.models import Benchmark
from jobs.results import fingerprints
from rollyard.env import protocol
from simulators.perturbations.condition import Condition
from simulators.perturbations.factor import BadCondition, Testbed
from simulators.registry import SimulatorEntry, simulators


def testbed_of(benchmark: Benchmark) -> Testbed:
    if (entry := simulators.loaded().get(benchmark.simulator)) is None:
        return Testbed(benchmark.name, benchmark.tasks)
    instructions = {**entry.tasks, **benchmark.prompts}
    offered = entry.factors_for(benchmark.tasks, benchmark.config)
    arm_commands = str(benchmark.config.get("control")) in protocol.COMMAND_FIELDS
    return Testbed(benchmark.name, benchmark.tasks, _cameras(benchmark, entry), instructions, offered, arm_commands)


def checked_condition(text: str, benchmark: Benchmark, *, ranges: bool = False) -> str:
    """Its canonical text, or BadParameters if the benchmark cannot have it."""
    with refusing("perturb"):
        condition = Condition.parse(text)
        return str(condition.fitted(testbed_of(benchmark), ranges=ranges)) if condition else ""


@contextmanager
def refusing(parameter: str) -> Iterator[None]:
    """Turns a BadCondition into BadParameters, as a whole sentence."""
    try:
        yield
    except BadCondition as error:
        raise BadParameters({parameter: str(error) + ("" if str(error).endswith(("?", ".")) else ".")}) from error


def _cameras(benchmark: Benchmark, entry: SimulatorEntry) -> tuple[str, ...] | None:
    """Those that its simulator declares, or else those of its latest run."""
    if entry.cameras_of and (declared := entry.cameras_of(benchmark.config)) is not None:
        return tuple(declared)
    runs = benchmark.runs.filter(fingerprint__has_key="cameras").order_by("-id")
    seen = runs.values_list("fingerprint", flat=True).first()
    return None if seen is None else tuple(fingerprints.camera_names(seen))
