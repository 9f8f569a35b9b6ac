"""Reads the normalisation statistics in an external tool's checkpoint, for the preflight."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from rollyard.policy.external import Spread, Statistics


class StatisticsError(ValueError):
    pass


def read(style: str, folder: Path) -> Statistics:
    pattern, reader = {
        "openpi": ("assets/**/norm_stats.json", _openpi),
        "lerobot": ("**/policy_preprocessor_step_*_normalizer_processor.safetensors", _lerobot),
    }[style]
    files = sorted(folder.glob(pattern))
    if len(files) != 1:
        raise StatisticsError(f"it has {len(files) or 'no'} files like {pattern}")
    try:
        return reader(files[0])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise StatisticsError(f"{files[0].name} cannot be read: {error!r}") from error


def _openpi(file: Path) -> Statistics:
    found = json.loads(file.read_bytes())["norm_stats"]
    state = found.get("state_eef_pose") or found["state"]  # the first is kinder-openpi's name
    return Statistics(state=_unpadded(_spread(state)), action=_unpadded(_spread(found["actions"])))


def _lerobot(file: Path) -> Statistics:
    arrays = load_file(file)

    def of(feature: str) -> Spread | None:
        found = {key.rpartition(".")[2]: values for key, values in arrays.items() if key.rpartition(".")[0] == feature}
        return _spread(found) if found else None

    return Statistics(state=of("observation.state"), action=of("action"))


def _spread(found: Mapping[str, Any]) -> Spread:
    for names in (("min", "max"), ("q01", "q99")):
        if all(found.get(name) is not None for name in names):
            low, high = (np.asarray(found[name], float) for name in names)
            break
    else:
        mean, std = np.asarray(found["mean"], float), np.asarray(found["std"], float)
        low, high = mean - 3 * std, mean + 3 * std
    if low.ndim != 1 or low.shape != high.shape:
        raise ValueError(f"bounds of shapes {low.shape} and {high.shape}")
    return Spread(low=low.tolist(), high=high.tolist())


def _unpadded(spread: Spread) -> Spread:
    """Older OpenPI checkpoints pad their statistics with zeros."""
    size = len(np.trim_zeros(np.abs(spread.low) + np.abs(spread.high), "b"))
    return Spread(low=spread.low[:size], high=spread.high[:size])
