"""OpenPI and its forks, from checkouts that a variable names, made small enough for a CPU and kept offline."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from jobs.launch.launching import launch
from jobs.models import Run
from jobs.storage import paths, storage
from tests.support.helpers import command_of, run_processes, wait_until, workers
from tests.support.peers.environments import CACHE, OFFLINE

IMAGE_TOKENS = 16  # of each camera
# Appended to a copy of the checkout. Only the sizes change, so every config runs, and LoRA keeps its ranks.
_SMALL = {
    "siglip.py": """
def decode_variant(variant):
    return {"width": 16, "depth": 1, "mlp_dim": 32, "num_heads": 2, "patch_size": (56, 56)}
""",
    "gemma.py": """
PALIGEMMA_VOCAB_SIZE, _full_size = 256, get_config
def get_config(variant):
    return dataclasses.replace(_full_size(variant), width=64, depth=1, mlp_dim=64, num_heads=2, head_dim=16)
""",
}


@dataclass(frozen=True)
class Checkout:
    python: Path
    directory: Path
    environment: dict[str, str]

    @property
    def recipe(self):
        """Its table in recipes.toml."""
        return {"python": self.python, "directory": self.directory, "environment": self.environment}

    @property
    def variables(self):
        return os.environ | self.environment

    def run(self, script, *arguments):
        """Runs a script where it cannot import Rollyard, and returns what it printed."""
        command = [str(each) for each in (self.python, script, *arguments)]
        done = subprocess.run(command, env=self.variables, cwd=self.directory, capture_output=True, text=True)  # noqa: PLW1510
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout


def small_checkout(variable, folder):
    """Copies the code of the checkout that `variable` names, and puts stand-ins for its downloads in its cache."""
    original, copy = Path(os.environ.get(variable, "unset")), folder / "checkout"
    if not (python := original / ".venv/bin/python").exists():
        pytest.skip(f"set {variable} to a checkout that has its .venv")
    for part in ("scripts", "src", "third_party/openpi/src"):
        if (original / part).is_dir():
            shutil.copytree(original / part, copy / part.removeprefix("third_party/openpi/"), dirs_exist_ok=True)
    for name, text in _SMALL.items():
        with (copy / "src/openpi/models" / name).open("a") as file:
            file.write(text)
    shutil.copy(Path(__file__).with_name("loopback_only.py"), copy / "src/sitecustomize.py")
    (home := CACHE / "openpi-home").mkdir(parents=True, exist_ok=True)  # their trainers keep compiled code below it
    settings = {
        "HOME": str(home),
        "JAX_COMPILATION_CACHE_DIR": str(home / ".cache/jax"),
        "JAX_PLATFORMS": "cpu",
        "HF_HOME": str(folder / "hugging-face"),
        "OPENPI_DATA_HOME": str(folder / "downloads"),
        "PYTHONPATH": str(copy / "src"),
    }
    checkout = Checkout(python, copy, OFFLINE | settings)
    checkout.run(Path(__file__).with_name("openpi_downloads.py"), folder / "downloads")
    return checkout


def killed_after_its_first_save(checkout, **form):
    """Trains `pi` for a count of steps that is no multiple of the interval, and checks that it resumed and ended."""
    script, line = checkout.directory / "scripts/train.py", 'pbar.write(f"Step {step}: {info_str}")'
    # It saves in the background, and so small a model could end before that.
    pause = '; start_step == 0 and step == 5 and __import__("time").sleep(600)'
    script.write_text(script.read_text().replace(line, line + pause))
    run = launch("train", {"name": "pi", "steps": 7, "save_interval": 4, **form}, inline=True)
    work = storage().working_path(paths.work_folder(run.pk))

    def saved():
        return [*work.glob("checkpoints/run/4"), *work.glob("checkpoints/*/run/4")]

    with workers(run):
        wait_until(lambda: saved() or not Run.objects.get(pk=run.pk).active, 600)
        for trainer in [each for each in run_processes() if "rollyard.shims." in " ".join(command_of(each))]:
            trainer.kill()
    assert (run.status, run.error, run.warnings) == ("succeeded", "", []), run.error  # a NaN loss is a warning
    assert dict(run.checkpoints.values_list("name", "step")) == {"pi@4": 4, "pi": 6}
    assert run.log.filter(text="Resuming from step 4").exists(), list(run.log.values_list("text", flat=True))[-20:]
    assert run.log.filter(text__contains="Step 4:").count() == 1
    assert list(run.metrics.filter(name="loss").order_by("step").values_list("step", flat=True)) == list(range(7))
    return run
