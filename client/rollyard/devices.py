"""Chooses where a model computes. On a slot that has GPUs, it refuses to fall back to the CPU.

JAX and torch are imported only by the function that asks for them, so any virtualenv can import this module.
"""

import os
import shutil
import sys
from typing import TYPE_CHECKING, Any

from rollyard.errors import DeviceUnavailable

if TYPE_CHECKING:
    import torch

GPUS_VARIABLE = "ROLLYARD_GPUS"  # how many GPUs the worker has given to this process
NO_GPU_SEEN = "This run was given a GPU, but"  # by which the worker knows the error in a server's last words

_XLA_DETERMINISM = "--xla_gpu_deterministic_ops"
_CUDA_BUILDS = (
    "In Rollyard's own virtualenv, `pip install -r requirements-cuda.txt` installs the one for NVIDIA's driver 580 "
    "or later, and `rollyard doctor` checks it."
)
_OR_THE_CPU = 'To compute on the CPU on purpose, start the worker with CUDA_VISIBLE_DEVICES="".'


def gpus_given() -> int:
    return int(os.environ.get(GPUS_VARIABLE) or 0)


def set_repeatable_environment() -> None:
    """Asks XLA and cuBLAS for the same bits in every process. They read this once, before they first compute.

    XLA would otherwise time several kernels and keep the quickest, and add numbers in whatever order threads finish.
    """
    if _XLA_DETERMINISM not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_XLA_DETERMINISM}=true".strip()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def torch_device(*, repeatable: bool = False, full_precision: bool = False) -> "torch.device":
    """The GPU if torch sees one, and otherwise the CPU. Raises DeviceUnavailable.

    Both options hold for the whole process. `full_precision` turns off TF32, which cuDNN uses by default.
    """
    import torch

    if full_precision:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
    if torch.cuda.is_available():
        if repeatable:
            set_repeatable_environment()
            torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True, warn_only=True)  # a few operations have no such algorithm
        return torch.device("cuda")
    if not gpus_given():
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise _unavailable(f"torch {torch.__version__}", f"It needs its CUDA build. {_CUDA_BUILDS}")
    advice = f"It is built for CUDA {torch.version.cuda}. Check that `nvidia-smi` shows this version or a later one."
    raise _unavailable(f"torch {torch.__version__}", advice)


def require_jax_device(*, repeatable: bool = False) -> Any:
    """The first of JAX's devices on this host. Raises DeviceUnavailable.

    It starts JAX's back end, so a training on several hosts calls it after `jax.distributed.initialize`.
    JAX_PLATFORMS=cuda is no substitute: JAX skips that platform in silence where it finds no device file.
    """
    if repeatable:
        set_repeatable_environment()
    if not gpus_given() and not shutil.which("nvidia-smi"):  # or JAX's CUDA build logs a traceback, and then goes on
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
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
    raise _unavailable(f"JAX {jax.__version__}", f"It needs its CUDA build. {_CUDA_BUILDS}")


def _unavailable(framework: str, advice: str) -> DeviceUnavailable:
    return DeviceUnavailable(f"{NO_GPU_SEEN} {framework} in {sys.prefix} sees none. {advice} {_OR_THE_CPU}")
