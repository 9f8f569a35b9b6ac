"""A job's script and log, in a folder of the home that only its owner can read.

Slurm gets only a line that starts the script, because it stores what it is given and shows that to its operators.
"""

import os
import re
import shlex
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from django.conf import settings

from jobs.processes.interpreter import python_environment
from jobs.slurm.config import Pool

_TAIL_BYTES, _TAIL_LINES = 4000, 20
# These describe the login node or its shell, or Slurm sets them.
_LEFT_BEHIND = (
    *("SLURM*", "SBATCH_*", "SRUN_*", "SSH_*", "TMUX*", "DISPLAY", "XDG_RUNTIME_DIR", "DBUS_*", "HOSTNAME", "TMPDIR"),
    *("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "JAX_PLATFORMS", "MUJOCO_GL", "MUJOCO_EGL_*", "PYOPENGL_PLATFORM"),
    *("ROLLYARD_ADDRESS", "PROCESS_TREE_*", "_", "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "BASH*", "UID", "EUID", "PPID"),
)


def write_script(job_name: str, pool: Pool) -> str:
    """Returns the text for sbatch."""
    # A worker finds its work in the database, and only ever wakes itself. Kombu warns of an address with no host.
    variables = python_environment() | {"CELERY_BROKER_URL": "memory://localhost"}
    exports = [
        f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not any(fnmatchcase(name, each) for each in _LEFT_BEHIND)
    ]
    if not pool.gpus:  # a node need not hide its GPUs from a job that has asked for none
        exports.append("export CUDA_VISIBLE_DEVICES=")
    worker = shlex.join([sys.executable, "-m", "webapp.cli", "slurm_worker", job_name])
    failed = """trap 'echo "A set-up line failed with status $?." >&2' ERR"""
    lines = [*exports, "set -e", failed, *pool.setup, f"exec {worker}", ""]
    (script := _file(job_name, "sh")).parent.mkdir(mode=0o700, exist_ok=True)
    for each in (script, log_of(job_name)):
        each.touch(mode=0o600)
    script.write_bytes(os.fsencode("\n".join(lines)))
    return f"#!/bin/sh\nexec bash {shlex.quote(str(script))}\n"


def log_of(job_name: str) -> Path:
    return _file(job_name, "log")


def log_tail(job_name: str) -> str:
    try:
        with log_of(job_name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = file.read().decode(errors="replace").replace("\0", "")
    except OSError as error:
        return f"Cannot read its log: {error}"
    empty = f"It wrote nothing to its log. Do the compute nodes have {settings.ROLLYARD_HOME}?"
    return "\n".join(text.splitlines()[-_TAIL_LINES:]) or empty


def delete(job_name: str) -> None:
    for ending in ("sh", "log"):
        _file(job_name, ending).unlink(missing_ok=True)


def delete_script(job_name: str) -> None:
    _file(job_name, "sh").unlink(missing_ok=True)


def _file(job_name: str, ending: str) -> Path:
    return settings.ROLLYARD_HOME / "slurm" / f"{job_name}.{ending}"
