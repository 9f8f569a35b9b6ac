"""Runs the statistics script or the trainer of the OpenPI checkout that is the working directory."""

import importlib
from typing import Any

import numpy as np
from openpi.shared import normalize

from rollyard.policy.external import MIN_SPAN
from rollyard.shims.openpi_config import REPO_ID, train_config
from rollyard.shims.openpi_runs import begin_training, in_work_folder

_MAX_FRAMES = 100_000  # each is decoded from video
_BATCH = 16


def compute_statistics(config: Any) -> None:
    data = config.data.create(config.assets_dirs, config.model)
    loader, _ = importlib.import_module("scripts.compute_norm_stats").create_torch_dataloader(
        data, config.model.action_horizon, _BATCH, config.model, config.num_workers, _MAX_FRAMES
    )
    running = {"state": normalize.RunningStats(), "actions": normalize.RunningStats()}
    for batch in loader:
        for name, each in running.items():
            each.update(np.asarray(batch[name]))
    normalize.save(
        config.assets_dirs / REPO_ID, {name: _widened(name, each.get_statistics()) for name, each in running.items()}
    )


def _widened(name: str, found: Any) -> Any:
    """OpenPI would stretch a near-constant dimension, and so its noise. Such a dimension is only centred."""
    flat = found.q99 - found.q01 < MIN_SPAN
    if flat.any():
        print(f"These dimensions of '{name}' hardly vary, so they are centred only: {np.flatnonzero(flat).tolist()}")
    return normalize.NormStats(
        mean=found.mean,
        std=np.where(flat, 1, found.std),
        q01=np.where(flat, found.mean - 1, found.q01),
        q99=np.where(flat, found.mean + 1, found.q99),
    )


def main() -> None:
    job, args = begin_training(__doc__, in_stages=True)
    config = in_work_folder(train_config(job), args.work)
    if args.stage == "statistics":
        compute_statistics(config)
    else:
        importlib.import_module("scripts.train").main(config)


if __name__ == "__main__":
    main()
