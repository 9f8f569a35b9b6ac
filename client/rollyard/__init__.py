"""Rollyard's client, and all else that runs in other people's Python. It imports no Django, JAX, torch or MuJoCo.

It reads the dashboard's address from ROLLYARD_URL, and an API token from ROLLYARD_TOKEN.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollyard.errors import RollyardError, RunFailed
from rollyard.version import __version__

if TYPE_CHECKING:
    from rollyard.env.serving import serve_env
    from rollyard.evaluation import Evaluation, evaluate
    from rollyard.notebook.datasets import dataset
    from rollyard.notebook.episode_table import episodes
    from rollyard.policy.serving import serve
    from rollyard.recording import Recording
    from rollyard.runs import Run, launch
    from rollyard.stress_testing import StressTest, stress
    from rollyard.training.run import TrainingRun, init

__all__ = [
    "Evaluation",
    "Recording",
    "RollyardError",
    "Run",
    "RunFailed",
    "StressTest",
    "TrainingRun",
    "__version__",
    "dataset",
    "episodes",
    "evaluate",
    "init",
    "launch",
    "serve",
    "serve_env",
    "stress",
]

# Each is imported at its first use: that keeps `import rollyard` quick, and a simulator's virtualenv lacks most.
_MODULES = {
    "Evaluation": "evaluation",
    "Recording": "recording",
    "Run": "runs",
    "StressTest": "stress_testing",
    "TrainingRun": "training.run",
    "dataset": "notebook.datasets",
    "episodes": "notebook.episode_table",
    "evaluate": "evaluation",
    "init": "training.run",
    "launch": "runs",
    "serve": "policy.serving",
    "serve_env": "env.serving",
    "stress": "stress_testing",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rollyard' has no attribute '{name}'")
        return getattr(import_module(f"rollyard.{_MODULES[name]}"), name)
