"""Finds a worker's GPUs without loading JAX or torch. Run as a module, it prints each CUDA index's EGL index."""

import ctypes
import json
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from glob import glob
from typing import TypedDict

from jobs.processes import child_environment
from jobs.processes.process import ProcessFailed, output_of
from simulators import gl

logger = logging.getLogger(__name__)

_EGL_CUDA_DEVICE_NV = 0x323A
_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # as nvidia-smi counts; CUDA's own default puts the fastest first


class Gpu(TypedDict):
    index: int
    name: str
    megabytes: int
    egl: int


def find_gpus() -> list[Gpu]:
    """NVIDIA's GPUs, less any that CUDA_VISIBLE_DEVICES hides."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    rows = [line.split(", ", 3) for line in _output(query).splitlines()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = None if visible is None else [each.strip() for each in visible.split(",") if each.strip()]
    egl = json.loads(_output([sys.executable, "-m", "jobs.processes.hardware"]) or "{}") if rows else {}
    return [
        Gpu(index=int(index), name=name, megabytes=int(size) if size.isdecimal() else 0, egl=egl.get(index, int(index)))
        for index, uuid, size, name in rows
        if wanted is None or index in wanted or uuid.startswith(tuple(wanted))
    ]


def has_accelerator() -> bool:
    """Of any make, by its device files."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == "" or os.environ.get("JAX_PLATFORMS") == "cpu"
    return not hidden and any(glob(pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/accel[0-9]*"))


def find_renderer() -> str:
    """Also sets MUJOCO_GL, which every simulator that we start then inherits. Raises gl.NoRenderer."""
    os.environ["MUJOCO_GL"] = os.environ.get("MUJOCO_GL") or probe_renderer()
    return os.environ["MUJOCO_GL"]


def probe_renderer() -> str:
    return gl.find_backend(child_environment.listed(*child_environment.OUR_PYTHON))


def environment_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    if not gpus:
        return {}
    visible = ",".join(str(gpu["index"]) for gpu in gpus)
    return {**_ORDER, "CUDA_VISIBLE_DEVICES": visible, "MUJOCO_EGL_DEVICE_ID": str(gpus[0]["egl"])}


def _output(command: list[str]) -> str:
    """In a process of its own, since a bad driver can crash or hang."""
    environment = child_environment.listed(*child_environment.OUR_PYTHON) | _ORDER
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        return output_of(command, environment, 30)
    except ProcessFailed as error:
        logger.warning("Cannot ask about the GPUs: %s", error)
        return ""


def _egl_devices() -> dict[int, int]:
    """EGL counts the GPUs in an order of its own, and ignores CUDA_VISIBLE_DEVICES."""
    find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    find.restype = pointer = ctypes.c_void_p
    list_devices = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, pointer, pointer)(find(b"eglQueryDevicesEXT"))
    attribute = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, ctypes.c_int, pointer)(find(b"eglQueryDeviceAttribEXT"))
    devices, count, gpu, found = (pointer * 64)(), ctypes.c_int(), ctypes.c_ssize_t(), {}
    list_devices(len(devices), devices, ctypes.byref(count))
    for place, device in enumerate(devices[: count.value]):
        if attribute(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(gpu)):
            found[gpu.value] = place
    return found


if __name__ == "__main__":
    print(json.dumps(_egl_devices()))
