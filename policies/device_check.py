"""`python -m policies.device_check jax|torch` computes on the device that a model would get, and prints its name.

It multiplies and convolves, because cuBLAS and cuDNN are separate libraries, which load only when they are first used.
"""

import sys

import numpy as np

from rollyard.devices import require_jax_device, torch_device
from rollyard.errors import DeviceUnavailable

_Computed = tuple[str, np.ndarray, np.ndarray]  # the device, the product and the convolution
# Small whole numbers, which are exact in every precision that a GPU may choose.
_MATRIX = np.random.default_rng(0).integers(-2, 3, (64, 64)).astype(np.float32)
_KERNEL = _MATRIX[:3, :3].copy()


def _in_jax() -> _Computed:
    import jax

    device = require_jax_device()
    matrix = jax.device_put(_MATRIX, device)
    convolved = jax.lax.conv(matrix[None, None], matrix[None, None, :3, :3], (1, 1), "VALID")[0, 0]
    return device.device_kind, np.asarray(matrix @ matrix), np.asarray(convolved)


def _in_torch() -> _Computed:
    import torch

    device = torch_device()
    matrix, kernel = torch.tensor(_MATRIX, device=device), torch.tensor(_KERNEL, device=device)
    convolved = torch.nn.functional.conv2d(matrix[None, None], kernel[None, None])[0, 0]
    name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    return name, (matrix @ matrix).cpu().numpy(), convolved.cpu().numpy()


FRAMEWORKS = {"jax": _in_jax, "torch": _in_torch}


def main() -> None:
    try:
        device, product, convolved = FRAMEWORKS[sys.argv[1]]()
    except DeviceUnavailable as error:
        sys.exit(str(error))
    windows = np.lib.stride_tricks.sliding_window_view(_MATRIX, _KERNEL.shape)
    expected = _MATRIX @ _MATRIX, (windows * _KERNEL).sum((2, 3))
    if not all(np.allclose(*pair, atol=0.1) for pair in zip((product, convolved), expected, strict=True)):
        sys.exit(f"It computes wrong results on {device}. Check that GPU with `nvidia-smi -q -d ECC`.")
    print(device)


if __name__ == "__main__":
    main()
