"""Simulators for LeRobot's virtualenv, each in a folder of its own, since they need different releases of MuJoCo."""

import shutil
import subprocess
from importlib.metadata import distributions, version

from filelock import FileLock
from packaging.utils import canonicalize_name

from simulators.registry import simulators
from tests.support.peers.environments import CACHE, python_of

_PEER = "lerobot-0.7"


def _pins(simulator):
    libero = [line for line in simulators.get("libero").pins.read_text().splitlines() if not line.startswith("#")]
    if simulator == "libero":
        return [*libero, "imageio", "tyro", "typeguard", "docstring-parser"]  # the last four are for OpenPI's script
    shared = [pin for pin in libero if pin.startswith(("absl", "etils", "glfw", "PyOpenGL", "scipy", "zipp"))]
    return ["metaworld==3.0.0", f"mujoco=={version('mujoco')}", "imageio", *shared]  # LeRobot pins only the first


def layer_of(simulator):
    """The folder to put on PYTHONPATH. It holds only the packages that the virtualenv lacks."""
    python, folder = python_of(_PEER), CACHE / f"{_PEER}-{simulator}"
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    present = {canonicalize_name(each.name) for each in distributions(path=[str(packages)])}
    pins = [pin for pin in _pins(simulator) if canonicalize_name(pin.partition("==")[0]) not in present]
    stamp = folder / "installed.txt"
    with FileLock(f"{folder}.lock"):
        if not stamp.exists() or stamp.read_text().split() != pins:
            if folder.exists():
                shutil.rmtree(folder)
            options = ["--quiet", "--no-deps", "--no-compile", "--target", folder]
            subprocess.run([python, "-I", "-m", "pip", "install", *options, *pins], check=True)
            stamp.write_text("\n".join(pins))
    return folder
