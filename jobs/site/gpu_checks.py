"""The checks of `rollyard doctor` that really render and compute, on each GPU as a slot would get it."""

import importlib.util
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from jobs.errors import Unhealthy
from jobs.processes import hardware, renderers
from jobs.processes.hardware import Gpu, cuda_id
from jobs.processes.interpreter import listed_python_environment
from jobs.processes.process import ProcessFailed, output_of
from jobs.results.grouping import grouped
from rollyard.devices import NO_GPU_SEEN
from simulators import gl

_FRAMEWORKS = {"jax": "JAX", "torch": "torch"}
_COMPUTE_SECONDS = 300  # a first import from a network file system is slow


def check_rendering() -> str:
    if not (gpus := hardware.find_gpus()):
        try:
            found = renderers.probe()
        except gl.NoRenderer as error:
            raise Unhealthy(str(error)) from error
        return f"MuJoCo draws with {found.backend}, on {found.name}"
    findings, is_healthy = [], True
    for gpu, (renderer, problem) in zip(gpus, renderers.for_gpus(gpus), strict=True):
        drawn = f"MuJoCo draws with {renderer.backend}, on {renderer.name}" if renderer else "MuJoCo cannot render"
        findings.append((gpu, f"{drawn}. {problem}" if problem else drawn))
        is_healthy &= renderer is not None and (not problem or "mig" in gpu)
    return _verdict(findings, is_healthy)


def check_computing() -> str:
    try:
        gpus = hardware.list_gpus()
    except hardware.GpusUnknown as error:
        advice = (
            'Mend the NVIDIA driver; after an update that takes a reboot. Without a GPU, set CUDA_VISIBLE_DEVICES="".'
        )
        raise Unhealthy(f"{error}\n{advice}") from error
    installed = [name for name in _FRAMEWORKS if importlib.util.find_spec(name)]
    if not installed:
        return "neither JAX nor torch is installed, as on a web host; a worker needs requirements.txt"
    places: Sequence[Gpu | None] = gpus or [None]
    tries = list(product(installed, places))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: _compute(*pair), tries))
    findings = [(gpu, said) for (_, gpu), (_, said) in zip(tries, results, strict=True)]
    verdict = _verdict(findings, all(works for works, _ in results))
    return verdict if gpus else f"no NVIDIA GPU, so use the `tiny` preset\n{verdict}"


def _compute(framework: str, gpu: Gpu | None) -> tuple[bool, str]:
    environment = listed_python_environment() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment |= hardware.environment_for([gpu]) if gpu else {}
    try:
        device = output_of([sys.executable, "-m", "policies.device_check", framework], environment, _COMPUTE_SECONDS)
    except ProcessFailed as error:
        if advice := str(error).partition(NO_GPU_SEEN)[2]:
            return False, advice.strip()
        remedy = f"Run: pip install -r {'requirements-cuda.txt' if gpu else 'requirements.txt'}"
        return False, f"{_FRAMEWORKS[framework]} fails: {error}\n{remedy}"
    return True, f"{_FRAMEWORKS[framework]} computes on {device}"


def _verdict(findings: Sequence[tuple[Gpu | None, str]], is_healthy: bool) -> str:
    """One line for the GPUs of which the same is said. Raises Unhealthy."""
    lines = []
    for said, alike in grouped(findings, lambda finding: finding[1]).items():
        ids = ", ".join(cuda_id(gpu) for gpu, _ in alike if gpu)
        lines.append(f"GPU {ids}: {said}" if ids else said)
    if not is_healthy:
        raise Unhealthy("\n".join(lines))
    return "\n".join(lines)
