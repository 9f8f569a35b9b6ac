"""Finds a worker's GPUs without loading JAX or torch. Run as a module, it prints each EGL device's CUDA index."""

import ctypes
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Sequence
from glob import glob
from typing import NamedTuple, NotRequired, TypedDict

from jobs.processes import child_environment
from jobs.processes.process import ProcessFailed, output_of
from rollyard.devices import GPUS_VARIABLE

logger = logging.getLogger(__name__)

_EGL_CUDA_DEVICE_NV = 0x323A
_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # as nvidia-smi counts; CUDA's own default puts the fastest first
_NONE_VISIBLE = ("-1", "NoDevFiles")  # the second is Slurm's
_LISTED_GPU = re.compile(r"GPU (\d+):")
_LISTED_INSTANCE = re.compile(r"\s+MIG (?P<profile>\S*?(?P<gigabytes>\d+)gb\S*)\s.*\(UUID: (?P<uuid>MIG-[^)]+)\)")
_MEGABYTES_PER_PROFILE_GB = 950  # the profile 1g.10gb has 9,728 MB


class Gpu(TypedDict):
    """A whole GPU, or one MIG instance of it. Sizes are in MB of 2**20 bytes, as nvidia-smi gives them."""

    index: int
    name: str
    megabytes: int  # 0 if it does not say
    egl: int | None  # its place among EGL's devices, if it has one
    mig: NotRequired[str]  # the instance's UUID
    renderer: NotRequired[str]  # what draws for its slots; empty if nothing does
    rendering_problem: NotRequired[str]  # why it does not draw for them itself
    used: NotRequired[int]  # at the latest reading
    used_by_others: NotRequired[int]  # at the latest reading during which no slot had it
    utilisation: NotRequired[int | None]  # per cent


class Reading(NamedTuple):
    used: int  # MB
    utilisation: int | None  # per cent


class GpusUnknown(RuntimeError):
    pass


def cuda_id(gpu: Gpu) -> str:
    """What CUDA_VISIBLE_DEVICES calls it."""
    return gpu.get("mig") or str(gpu["index"])


def rendering_problems(gpus: Sequence[Gpu]) -> list[str]:
    """Each problem in words, with the GPUs that have it and what follows from it."""
    found: dict[str, set[int]] = {}
    for gpu in gpus:
        if problem := gpu.get("rendering_problem"):
            effect = "render in software" if gpu.get("renderer") else "cannot render"
            found.setdefault(f"{effect}. {problem}", set()).add(gpu["index"])
    return [
        f"Runs on {'GPUs' if len(indices) > 1 else 'GPU'} {', '.join(map(str, sorted(indices)))} {words}"
        for words, indices in found.items()
    ]


def visible_ids() -> list[str]:
    """The GPUs that this process has been given by name."""
    named = (each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [each for each in named if each and each not in _NONE_VISIBLE]


def list_gpus() -> list[Gpu]:
    """NVIDIA's GPUs, less any that CUDA_VISIBLE_DEVICES hides. Raises GpusUnknown."""
    wanted = visible_ids()
    if not shutil.which("nvidia-smi") or ("CUDA_VISIBLE_DEVICES" in os.environ and not wanted):
        return []
    rows, instances, egl = _query("index", "uuid", "memory.total", "name"), _mig_instances(), egl_devices()
    found = []
    for index, uuid, size, name in rows:
        is_wanted = not wanted or index in wanted or uuid.startswith(tuple(wanted))
        place = egl.index(int(index)) if int(index) in egl else None
        whole = Gpu(index=int(index), name=name, megabytes=int(size) if size.isdecimal() else 0, egl=place)
        if is_wanted and index not in instances:
            found.append(whole)
        for each in instances.get(index, ()):
            if is_wanted or each["uuid"].startswith(tuple(wanted)):
                megabytes, title = int(each["gigabytes"]) * _MEGABYTES_PER_PROFILE_GB, f"{name} MIG {each['profile']}"
                found.append(whole | {"name": title, "megabytes": megabytes, "egl": None, "mig": each["uuid"]})
    if wanted and not found:
        raise GpusUnknown(f"CUDA_VISIBLE_DEVICES is {','.join(wanted)}, and nvidia-smi lists no such GPU.")
    return found


def find_gpus() -> list[Gpu]:
    try:
        return list_gpus()
    except GpusUnknown as error:
        logger.warning("%s", error)
        return []


def readings() -> dict[str, Reading]:
    """By `cuda_id`. A MIG instance has none. Raises GpusUnknown."""
    return {
        index: Reading(int(used), int(busy) if busy.isdecimal() else None)
        for index, used, busy in _query("index", "memory.used", "utilization.gpu")
        if used.isdecimal()
    }


def has_accelerator() -> bool:
    """Of any make, by its device files."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == "" or os.environ.get("JAX_PLATFORMS") == "cpu"
    return not hidden and any(glob(pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/accel[0-9]*"))


def environment_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Gives a process these GPUs and no others."""
    given = {**_ORDER, "CUDA_VISIBLE_DEVICES": ",".join(map(cuda_id, gpus)), GPUS_VARIABLE: str(len(gpus))}
    if gpus and gpus[0]["egl"] is not None:
        given["MUJOCO_EGL_DEVICE_ID"] = str(gpus[0]["egl"])
    return given


def egl_devices() -> list[int | None]:
    """The CUDA index of each EGL device. It is None for one that is not NVIDIA's, such as Mesa's software device."""
    try:
        return json.loads(_output([sys.executable, "-m", "jobs.processes.hardware"]))
    except ProcessFailed as error:
        logger.warning("Cannot list EGL's devices: %s", error)
        return []


def _query(*columns: str) -> list[list[str]]:
    """Only the last column may contain commas. Lines that are no rows, such as the driver's warnings, are left out."""
    lines = _nvidia_smi(f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits")
    rows = (line.split(", ", len(columns) - 1) for line in lines)
    return [row for row in rows if len(row) == len(columns) and row[0].isdecimal()]


def _mig_instances() -> dict[str, list[re.Match[str]]]:
    """By the index of their GPU."""
    found, index = dict[str, list[re.Match[str]]](), ""
    for line in _nvidia_smi("-L"):
        if gpu := _LISTED_GPU.match(line):
            index = gpu[1]
        elif instance := _LISTED_INSTANCE.match(line):
            found.setdefault(index, []).append(instance)
    return found


def _nvidia_smi(*arguments: str) -> list[str]:
    try:
        return _output(["nvidia-smi", *arguments]).splitlines()
    except ProcessFailed as error:
        raise GpusUnknown(f"nvidia-smi fails: {error}") from error


def _output(command: list[str]) -> str:
    """In a process of its own, since a bad driver can crash or hang."""
    environment = child_environment.listed(*child_environment.OUR_PYTHON) | _ORDER
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return output_of(command, environment, 30)


def _ask_egl() -> list[int | None]:
    """EGL counts the GPUs in an order of its own, and ignores CUDA_VISIBLE_DEVICES."""
    find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    find.restype = pointer = ctypes.c_void_p
    list_devices = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, pointer, pointer)(find(b"eglQueryDevicesEXT"))
    attribute = ctypes.CFUNCTYPE(ctypes.c_uint, pointer, ctypes.c_int, pointer)(find(b"eglQueryDeviceAttribEXT"))
    devices, count, gpu = (pointer * 64)(), ctypes.c_int(), ctypes.c_ssize_t()
    list_devices(len(devices), devices, ctypes.byref(count))
    return [
        gpu.value if attribute(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(gpu)) else None
        for device in devices[: count.value]
    ]


if __name__ == "__main__":
    print(json.dumps(_ask_egl()))
