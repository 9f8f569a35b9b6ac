"""What timestamps say: the rate, pauses, and which of a camera's frames belongs to which step."""

import re
from collections.abc import Iterable

import numpy as np

PAUSE = "The timestamps have a pause, and the steps are imported as if they were evenly spaced"

_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "stamp", "stamps", "t", "ts"}
_PLAIN_WORDS = {"s", "sec", "ms", "us", "ns", "obs", "observation", "observations", "data"}  # they name no device
_UNITS = (1, 1e3, 1e6, 1e9)  # per second
_PAUSE_STEPS, _PAUSE_SECONDS = 3.5, 0.2  # a gap longer than both is more than a recorder's jitter
_LAG_STEPS = 0.9


def owner(name: str) -> set[str] | None:
    """The words that say whose times a key holds, as `wrist` in wrist/timestamps. None if it holds no times."""
    words = _words(name)
    return words - _TIME_WORDS - _PLAIN_WORDS if words & _TIME_WORDS else None


def of_camera(camera: str, names: Iterable[str]) -> list[str]:
    """Those that are named as this camera's times, the most particular first."""
    found = {name: words for name in names if (words := owner(name)) and words <= _words(camera)}
    return sorted(found, key=lambda name: -len(found[name]))


def seconds(timestamps: np.ndarray | None) -> np.ndarray | None:
    """They may count seconds, milliseconds, microseconds or nanoseconds: only one unit gives a robot's rate."""
    if timestamps is None or timestamps.size != len(timestamps) or not np.isfinite(timestamps).all():
        return None
    times = timestamps.ravel().astype(np.float64)
    gap = _period(times)
    unit = next((unit for unit in _UNITS if 0.002 <= gap / unit < 2), None)
    return None if unit is None or gap == 1 else times / unit  # a gap of 1 counts steps


def rate(times: np.ndarray) -> float:
    found = 1 / _period(times)
    return float(round(found)) if abs(found - round(found)) < 0.02 * found else float(f"{found:.3g}")


def has_pause(times: np.ndarray) -> bool:
    return bool(np.diff(times).max() > max(_PAUSE_STEPS * _period(times), _PAUSE_SECONDS))


def pair(steps: np.ndarray, frames: np.ndarray) -> dict[int, int]:
    """Frame → step, by their times: a step takes the nearest frame within half a step, and no frame serves twice.

    The step after the last is the final observation. Empty if the two clocks cannot be compared.
    """
    if (np.diff(steps) < 0).any() or (np.diff(frames) < 0).any():
        return {}
    period = _period(steps)
    if len(frames) == len(steps) and (abs(frames - steps) < _LAG_STEPS * period).all():
        return {step: step for step in range(len(steps))}  # recorded row by row, with the camera's latency
    steps = np.append(steps, steps[-1] + period)
    # A frame halfway between two steps goes to the later one, which could have seen it.
    nearest = np.searchsorted((steps[:-1] + steps[1:]) / 2 - period / 1000, frames)
    distances = abs(frames - steps[nearest])
    best: dict[int, int] = {}
    for frame in np.argsort(distances, kind="stable").tolist():
        if distances[frame] <= 0.501 * period:
            best.setdefault(int(nearest[frame]), frame)
    return {frame: step for step, frame in sorted(best.items())}


def _period(times: np.ndarray) -> float:
    """A clock that is read faster than it ticks repeats itself, and one that mostly falls is none."""
    gaps = np.diff(times)
    return float(np.median(gaps[gaps != 0])) if gaps.any() else 0.0


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
