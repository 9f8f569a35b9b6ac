"""What the shims of OpenPI and of its forks share: finding a config, and fitting it to a run."""

import argparse
import importlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollyard import devices
from rollyard.policy.external import ExternalInfo

OPENPI_CONFIGS = "openpi.training.config"
_SAME_NAME = ("batch_size", "fsdp_devices", "seed", "save_interval", "num_workers")


def named_config(module: str, name: str) -> Any:
    # OpenPI's own default, without which kinder-openpi loads no tokenizer.
    os.environ.setdefault("OPENPI_DATA_HOME", os.path.expanduser("~/.cache/openpi"))
    config = importlib.import_module(module).get_config(name)
    if config.name != name:  # openpi-comet falls back to another
        raise SystemExit(f"{module} has no config named '{name}'.")
    return config


def begin_training(description: str | None, *, in_stages: bool) -> tuple[ExternalInfo, argparse.Namespace]:
    """Readies the device, and returns the job and the arguments: `work`, and `stage` if statistics come first."""
    parser = argparse.ArgumentParser(description=description)
    if in_stages:
        parser.add_argument("stage", choices=["statistics", "train"])
    parser.add_argument("job", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    _prepare_device()
    return ExternalInfo.model_validate_json(args.job.read_bytes()), args


def _prepare_device() -> None:
    if devices.gpus_given():
        devices.require_jax_device()
    else:
        # On a CPU, JAX 0.5.3 corrupts the base weights if it takes their initialisation from the trainer's cache.
        importlib.import_module("jax").config.update("jax_enable_compilation_cache", False)


def servable(config: Any) -> Any:
    """openpi-comet trains on a list of datasets and saves the first one's statistics, but cannot load such a config."""
    return replace(config, data=config.data[0]) if isinstance(config.data, list) else config


def with_parameters(config: Any, parameters: Mapping[str, Any]) -> Any:
    steps = parameters.get("steps") or config.num_train_steps
    changes = {name: parameters[name] for name in _SAME_NAME if parameters.get(name) is not None}
    return replace(config, num_train_steps=steps, log_interval=min(config.log_interval, steps // 100 or 1), **changes)


def in_work_folder(config: Any, work: Path) -> Any:
    """The config then writes only there, and goes on from what an earlier attempt left."""
    last = config.num_train_steps - 1
    return replace(
        config,
        exp_name="run",
        assets_base_dir=str(work / "assets"),
        checkpoint_base_dir=str(work / "checkpoints"),
        overwrite=False,
        resume=True,  # with nothing to resume from, OpenPI starts afresh
        # Rollyard copies the weights of each save, so a trainer may delete it at the next. But the final save
        # may come only a step later, so the one before it stays.
        keep_period=last - last % config.save_interval or None,
        wandb_enabled=False,
    )
