"""Finds out, by drawing, what renders for the slots of each GPU. A GPU that cannot is replaced by software."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from jobs.processes import child_environment, hardware
from jobs.processes.hardware import Gpu
from simulators import gl

NAME_VARIABLE = "ROLLYARD_RENDERER"

_SOFTWARE = re.compile(r"llvmpipe|softpipe|swrast|swiftshader|software", re.IGNORECASE)
_BUILD_DETAILS = re.compile(r" \(.*|/PCIe.*|/SSE2")
_NO_EGL = (
    "EGL cannot find the GPU. Install the graphics part of NVIDIA's driver: libnvidia-gl-VERSION on Ubuntu, "
    "libegl-nvidia0 on Debian, or NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility in a container."
)


@dataclass(frozen=True)
class Renderer:
    backend: str  # for MUJOCO_GL
    name: str  # its GL_RENDERER
    egl_device: int | None = None

    @property
    def environment(self) -> dict[str, str]:
        device = {} if self.egl_device is None else {"MUJOCO_EGL_DEVICE_ID": str(self.egl_device)}
        return {"MUJOCO_GL": self.backend, NAME_VARIABLE: self.name, **device}


class Choice(NamedTuple):
    renderer: Renderer | None
    problem: str = ""  # why it is not the GPU's own, or why there is none


def is_software(name: str) -> bool:
    return bool(_SOFTWARE.search(name))


def short_name(name: str) -> str:
    """Such as 'NVIDIA H100 80GB HBM3' or 'llvmpipe'."""
    return _BUILD_DETAILS.sub("", name)


def probe() -> Renderer:
    """What draws where no device is named. Raises gl.NoRenderer."""
    return Renderer(*gl.find_renderer(_environment()))


def of_this_process() -> Renderer:
    """Its slot's, or else one that it finds, which every simulator that it starts then inherits."""
    if not (os.environ.get("MUJOCO_GL") and os.environ.get(NAME_VARIABLE)):
        os.environ.update(probe().environment)
    return Renderer(os.environ["MUJOCO_GL"], os.environ[NAME_VARIABLE])


def for_gpus(gpus: Sequence[Gpu]) -> list[Choice]:
    with ThreadPoolExecutor(8) as pool:
        own = list(pool.map(_on_gpu, gpus))
    if all(each.renderer for each in own):
        return own
    software = _in_software()
    nothing = "" if software else f" Software rendering fails too: {gl.INSTALL_LINE}"
    return [each if each.renderer else Choice(software, each.problem + nothing) for each in own]


def _on_gpu(gpu: Gpu) -> Choice:
    if (chosen := os.environ.get("MUJOCO_GL")) and chosen != "egl":
        return Choice(None, f"MUJOCO_GL is {chosen}. Unset it to render on the GPU.")
    if gpu["egl"] is None:
        return Choice(None, "A MIG instance has no graphics." if "mig" in gpu else _NO_EGL)
    try:
        return Choice(_drawn("egl", gpu["egl"]))
    except gl.NoRenderer as error:
        return Choice(None, f"EGL fails on it: {str(error).rstrip('.')}.")


def _in_software() -> Renderer | None:
    """EGL's default device may be a GPU that is somebody else's, so each of the others is tried by name."""
    chosen = os.environ.get("MUJOCO_GL") or "egl"
    tries: list[tuple[str, int | None]] = [(chosen, None)]
    if chosen == "egl":
        tries = [("egl", place) for place, index in enumerate(hardware.egl_devices()) if index is None]
        tries.append(("osmesa", None))
    for backend, device in tries:
        with suppress(gl.NoRenderer):  # the next may draw
            return _drawn(backend, device)
    return None


def _drawn(backend: str, egl_device: int | None) -> Renderer:
    name = gl.draw(backend, _environment() | Renderer(backend, "", egl_device).environment)
    return Renderer(backend, name, egl_device)


def _environment() -> dict[str, str]:
    return child_environment.listed(*child_environment.OUR_PYTHON)
