"""Chooses where a model computes. On a slot that has GPUs, it refuses to fall back to the CPU.

JAX and torch are imported only by the function that asks for them, so any virtualenv can import this module.
"""

import os
import sys
from typing import TYPE_CHECKING, Any

from rollyard.errors import DeviceUnavailable

if TYPE_CHECKING:
    import torch

GPUS_VARIABLE = "ROLLYARD_GPUS"  # how many GPUs the worker has given to this process

_CUDA_BUILDS = (
    "In Rollyard's own virtualenv, `pip install -r requirements-cuda.txt` installs it, and `rollyard doctor` checks it."
)
_OR_THE_CPU = 'To compute on the CPU on purpose, start the worker with CUDA_VISIBLE_DEVICES="".'


def gpus_given() -> int:
    return int(os.environ.get(GPUS_VARIABLE) or 0)


def torch_device() -> "torch.device":
    """The GPU if torch sees one, and otherwise the CPU. Raises DeviceUnavailable."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    if not gpus_given():
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise _unavailable(f"torch {torch.__version__}", f"It needs its CUDA build. {_CUDA_BUILDS}")
    advice = f"It is built for CUDA {torch.version.cuda}. Check that `nvidia-smi` shows this version or a later one."
    raise _unavailable(f"torch {torch.__version__}", advice)


def require_jax_device() -> Any:
    """The first of JAX's devices on this host. Raises DeviceUnavailable.

    It starts JAX's back end, so a training on several hosts calls it after `jax.distributed.initialize`.
    JAX_PLATFORMS=cuda is no substitute: JAX skips that platform in silence where it finds no device file.
    """
    import jax

    try:
        device = jax.local_devices()[0]
    except (RuntimeError, AssertionError) as error:  # it asserts if it has skipped every platform that it was told
        if not gpus_given():
            raise
        cause = str(error).rstrip(".") or f"It found none of JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS')}"
        raise _unavailable(f"JAX {jax.__version__}", f"{cause}. It needs its CUDA build. {_CUDA_BUILDS}") from error
    if device.platform != "cpu" or not gpus_given():
        return device
    if platforms := os.environ.get("JAX_PLATFORMS"):
        raise _unavailable(f"JAX {jax.__version__}", f"JAX_PLATFORMS is '{platforms}'. Unset it for the worker.")
    raise _unavailable(f"JAX {jax.__version__}", f"It needs its CUDA build, and a driver that fits. {_CUDA_BUILDS}")


def _unavailable(framework: str, advice: str) -> DeviceUnavailable:
    return DeviceUnavailable(
        f"This run was given a GPU, but {framework} in {sys.prefix} sees none. {advice} {_OR_THE_CPU}"
    )
