"""Runs the statistics script or the trainer of the openpi-comet checkout that is the working directory."""

import importlib
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from rollyard.shims.openpi_runs import (
    OPENPI_CONFIGS,
    begin_training,
    in_work_folder,
    named_config,
    servable,
    with_parameters,
)


def prepare_statistics(config: Any, of_checkout: Path) -> None:
    """Those that the checkout has for this config come first: a fine-tune should keep its base model's."""
    if of_checkout.is_dir():
        shutil.copytree(of_checkout, config.assets_dirs, dirs_exist_ok=True)
    if servable(config).data.create(config.assets_dirs, config.model).norm_stats is None:
        # The script takes only a name, and would write into the checkout, which other runs read.
        with mock.patch(f"{OPENPI_CONFIGS}.get_config", return_value=config):
            runpy.run_path("scripts/compute_norm_stats.py")["main"](config.name)
    else:
        print("The config already has normalisation statistics, so none are computed.")


def main() -> None:
    job, args = begin_training(__doc__, in_stages=True)
    given = job.config
    named = named_config(OPENPI_CONFIGS, given["config"])
    config = in_work_folder(with_parameters(named, given), args.work)
    if weights := given.get("base_weights"):
        loaders = importlib.import_module("openpi.training.weight_loaders")
        config = replace(config, weight_loader=loaders.CheckpointWeightLoader(weights))
    if args.stage == "statistics":
        prepare_statistics(config, named.assets_dirs)
    else:
        runpy.run_path("scripts/train.py")["main"](config)


if __name__ == "__main__":
    main()
