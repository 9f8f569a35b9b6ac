"""What must be equal for two evaluations to be compared."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rollyard.specs import Specs

Fingerprint = Mapping[str, Any]

# What a field means where it is absent. A field added later goes here, so that it splits no stored results.
DEFAULTS: dict[str, Any] = {"delay": 0, "success_rule": "ever"}


def build(conditions: Mapping[str, Any], specs: Specs, tasks: Sequence[str], delay: int) -> dict[str, Any]:
    return {
        **conditions,
        "tasks": sorted(tasks),
        "cameras": [f"{camera.name} {camera.width}×{camera.height}" for camera in specs.cameras],
        "control_dt": specs.control_dt,
        "delay": delay,
    }


def camera_names(fingerprint: Fingerprint) -> list[str]:
    return [camera.rpartition(" ")[0] for camera in fingerprint.get("cameras", [])]


def digest(fingerprint: Fingerprint) -> str:
    non_default = {name: value for name, value in fingerprint.items() if (name, value) not in DEFAULTS.items()}
    return hashlib.sha256(json.dumps(non_default, sort_keys=True).encode()).hexdigest()[:12]


def differences(one: Fingerprint, other: Fingerprint) -> list[str]:
    """Phrases such as 'step limit 250, not 500', said of `one`."""
    one, other = {**DEFAULTS, **one}, {**DEFAULTS, **other}
    unlike = [name for name in sorted({**one, **other}) if one.get(name) != other.get(name)]
    return [difference(name, one.get(name), other.get(name)) for name in unlike]


def difference(name: str, value: Any, usual: Any) -> str:
    if name == "horizon" and step_limits(value) != step_limits(usual):
        return f"step limit {step_limits(value)}, not {step_limits(usual)}"
    return f"{'step limit' if name == 'horizon' else in_words(name)} {in_words(value)}, not {in_words(usual)}"


def step_limits(horizon: Any) -> str:
    """A fingerprint's step limit, or their range if it lists each task with its own, as 'spatial-0 220'."""
    if not isinstance(horizon, list):
        return in_words(horizon)
    limits = sorted({each.rpartition(" ")[2] for each in horizon}, key=lambda limit: limit.zfill(9))
    return f"{limits[0]} to {limits[-1]}"


def in_words(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "unset" if value is None else str(value).replace("_", " ")
