"""Stands in for a fork's config module and scripts, with the habits of kinder-openpi or of openpi-comet."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

KINDER = Path("kinder_openpi").is_dir()
_NAMES = ("state_eef_pose" if KINDER else "state", "actions")
STATISTICS = json.dumps({"norm_stats": {name: {"q01": [0, 0], "q99": [1, 1]} for name in _NAMES}})


@dataclass(frozen=True)
class Data:
    rlds_data_dir: str = "data"
    shuffle_buffer_size: int = 1_000_000

    def create(self, assets, _):
        return SimpleNamespace(norm_stats=next((each.read_text() for each in assets.glob("norm_stats.json")), None))


@dataclass(frozen=True)
class Config:
    name: str
    data: Data = Data()
    model: None = None
    exp_name: str = "theirs"
    assets_base_dir: str = "assets"
    checkpoint_base_dir: str = "."
    num_train_steps: int = 50_001
    save_interval: int = 5000
    log_interval: int = 100
    keep_period: int = 5000
    overwrite: bool = False
    resume: bool = False
    wandb_enabled: bool = True

    @property
    def assets_dirs(self):
        return Path(self.assets_base_dir, self.name)


def get_config(name):
    return Config(name if KINDER else "pi05_b1k-base")


def write_statistics(config):
    config.assets_dirs.mkdir(parents=True, exist_ok=True)
    (config.assets_dirs / "norm_stats.json").write_text(STATISTICS)


def train(config):
    assert not sys.modules["jax"].config.jax_enable_compilation_cache, "on a CPU it would corrupt the weights"
    if KINDER:
        assert int(0.4 * len(os.sched_getaffinity(0))), "no threads for the loader"
        assert Path(os.environ["OPENPI_DATA_HOME"]).is_absolute()
        assert Path(config.data.rlds_data_dir, "planning_dataset/1.0.0/features.json").exists()
    statistics = STATISTICS if KINDER else config.data.create(config.assets_dirs, None).norm_stats
    output = Path(config.checkpoint_base_dir, config.name if KINDER else "", config.exp_name)
    final = config.num_train_steps if KINDER else config.num_train_steps - 1
    for step in range(config.num_train_steps):
        if (step and step % config.save_interval == 0) or step == final:
            (output / f"{step}/assets").mkdir(parents=True)
            (output / f"{step}/assets/norm_stats.json").write_text(statistics)
            (output / f"{step}/params").write_text(f"{step + 1} updates")
            (output / f"{step}/preallocated").write_text(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
