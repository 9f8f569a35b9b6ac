"""The environment variables that a child process gets, unless it is one of ours that needs the database.

Simulators, models, recipes and pip's builds are other people's code, which may log or upload its environment.
"""

import importlib.util
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

MORE_VARIABLE = "ROLLYARD_PASS_ENV"  # the administrator's additions, separated by commas

_FOR_ALL = {
    "system": "PATH HOME USER LOGNAME SHELL HOSTNAME TERM TZ TMPDIR TMP TEMP LANG LANGUAGE LC_* XDG_* NO_COLOR",
    "libraries": "LD_LIBRARY_PATH LD_PRELOAD DYLD_* CONDA_PREFIX GLIBC_TUNABLES MALLOC_* LOCPATH NIX_LD*",
    "compilers": "CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH LIBRARY_PATH PKG_CONFIG_PATH CMAKE_* MAX_JOBS",
    "python": "PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX PYTHONHASHSEED PYTHONUTF8 PYTHONIOENCODING "
    "PYTHONWARNINGS PYTHONFAULTHANDLER PYTHONUSERBASE PYTHONNOUSERSITE PYENV_*",
    "proxies": "HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy",
    "certificates": "SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO GIT_SSL_CAPATH",
    "threads": "OMP_* KMP_* MKL_* OPENBLAS_* NUMEXPR_* VECLIB_* PJRT_* TOKENIZERS_PARALLELISM",
    "GPUs": "CUDA_* CUDNN_* CUBLAS_* NVIDIA_* NCCL_* GLOO_* UCX_* FI_* ROCM_* ROCR_* HIP_* HSA_* TPU_* LIBTPU_* "
    "ROLLYARD_GPUS",
    "frameworks": "XLA_* JAX_* TF_* TORCH_* PYTORCH_* TORCHINDUCTOR_* TRITON_* NUMBA_* WARP_* TQDM_*",
    "rendering": "DISPLAY WAYLAND_DISPLAY XAUTHORITY MUJOCO_* PYOPENGL_* EGL_* __EGL_* __GL_* __GLX_* __NV_* LIBGL_* "
    "MESA_* GALLIUM_* LP_* VK_* SDL_* MPLBACKEND IMAGEIO_*",
    "caches and assets": "HF_* HUGGINGFACE_HUB_CACHE TRANSFORMERS_* TFDS_DATA_DIR OPENPI_DATA_HOME MPLCONFIGDIR "
    "MLSPACES_* OMNIGIBSON_* OMNI_KIT_ACCEPT_EULA ROLLYARD_LIBERO_ASSETS",
    # Without these, a tool that was told to stay offline would go online.
    "opt-outs": "WANDB_MODE WANDB_DISABLED DO_NOT_TRACK",
}
_USUAL = " ".join(_FOR_ALL.values()).split()
_SECRET = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL", re.IGNORECASE)

OUR_PYTHON = ("PYTHONPATH", "PYTHONSAFEPATH", "PYTHONHOME", "ROLLYARD_HOME")  # for our interpreter, with its plug-ins
HUB_ACCESS = ("HF_TOKEN", "HF_TOKEN_PATH")  # for programs that download gated models
PIP = ("PIP_*", "PIP_KEYRING_PROVIDER", "NETRC")


def listed(*more: str) -> dict[str, str]:
    """This process's variables that are on the list, among the administrator's additions, or in `more`."""
    patterns = [*_USUAL, *os.environ.get(MORE_VARIABLE, "").replace(",", " ").split(), *more]
    return {name: value for name, value in os.environ.items() if _matches(name, patterns)}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """A secret must be named in full, so that `HF_*` does not bring HF_TOKEN along."""
    if _SECRET.search(name):
        return name in patterns
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def parent_of(package: str) -> str:
    """The folder from which we import this package."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"The package '{package}' cannot be found, or has no __init__.py.")
    return str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
