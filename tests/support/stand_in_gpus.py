"""An nvidia-smi that lists the GPUs that a test names, and the real worker's slots on top of it."""

import os

from jobs.processes import hardware
from jobs.queue import dispatch
from jobs.worker.worker import _ThisWorker

_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
case "$1" in -L) cat listed ;; *memory.used*) cat used ;; *) cat gpus ;; esac
"""
H100 = 81559  # MB


class StandInGpus:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        folder.mkdir()
        (tool := folder / "nvidia-smi").write_text(_SCRIPT)
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(dispatch, "send", lambda *_: None)

    def install(self, *sizes, listed="", name="NVIDIA H100 80GB HBM3"):
        rows = (f"{index}, GPU-{index}{index}aa, {size}, {name}\n" for index, size in enumerate(sizes))
        (self.folder / "gpus").write_text("".join(rows))
        (self.folder / "listed").write_text(listed)
        self.use(*[0] * len(sizes))

    def use(self, *megabytes, utilisation=0):
        (self.folder / "used").write_text("".join(f"{n}, {used}, {utilisation}\n" for n, used in enumerate(megabytes)))

    def egl_has(self, *cuda_indices):
        """Only the first can really draw, since it is the one device that Mesa has."""
        self._monkeypatch.setattr(hardware, "egl_devices", lambda: list(cuda_indices))

    def worker(self, name="gpu-1", slots=4, probing=False):
        worker = _ThisWorker()
        with self._monkeypatch.context() as patch:
            if not probing:  # which takes a second
                patch.setattr("jobs.worker.slots.Host.find_renderers", lambda *_: None)
                patch.setattr(hardware, "egl_devices", list)
            worker.begin(name, slots)
        return worker


def fill(worker):
    """Takes runs until no slot can, and does none of their work. Returns each new slot's run and GPUs."""
    taken = []
    while found := worker._take():
        taken.append((found[0], *found[1].gpu_ids))
    return taken


def vacate(worker, run):
    for each in worker.host._taken:
        if each.run == run:
            worker.host.release(each.slot)
    worker._report()


def read(worker):
    worker.host.read_gpus()
    worker._report()
