"""Collects the stages, events and positions that a simulator reports, which may be anybody's server."""

import math
from collections import Counter
from typing import Any

import numpy as np

from episodes.diagnosis import diagnosis
from rollyard.env import events
from rollyard.recording import EpisodeInfo
from simulators.client import Frame, SimulatorError

_FURTHEST = 1e9  # m


class Progress:
    def __init__(self, stages: Any, first: Frame) -> None:
        """Of the reset. Raises SimulatorError, as `add` does, for what cannot be recorded."""
        self._events: list[tuple[int, str]] = []
        self._counts: Counter[str] = Counter()
        self._names: list[str] = []
        self._rows: list[list[float]] = []
        self._goal_met: list[bool] = []
        try:
            self._stages = [*events.checked_stages(stages), events.SUCCEEDED] if stages else []
        except ValueError as error:
            raise SimulatorError(str(error)) from error
        self.add(first)

    @property
    def latest(self) -> list[float]:
        """x, y and z of each of the latest observation's positions in turn."""
        return self._rows[-1]

    def add(self, frame: Frame) -> None:
        """Takes in the next observation."""
        step = len(self._rows)
        try:
            row = self._row(frame.positions)
            if frame.events:
                self._add_events(step, frame.events)
        except ValueError as error:
            raise SimulatorError(f"The simulator's report of step {step} cannot be recorded. {error}") from error
        self._rows.append(row)
        self._goal_met.append(frame.goal_met)

    def completed(self, info: EpisodeInfo) -> EpisodeInfo:
        """`info`, which has its outcome, with what was reported and what follows from that."""
        table = np.array(self._rows, np.float32).reshape(len(self._rows), len(self._names), 3)
        positions = dict(zip(self._names, table.swapaxes(0, 1), strict=True))
        start = positions[events.OBJECT][0, :2].tolist() if events.OBJECT in positions else None
        reported: dict[str, Any] = {
            "steps": len(self._rows) - 1,
            "stages": self._stages,
            "events": self._events,
            "position_names": list(positions),
        }
        info = info.model_copy(update=reported | {"object_start": start and [round(each, 4) for each in start]})
        return info.model_copy(update=diagnosis(info, positions, self._goal_met[1:]))

    def _row(self, positions: Any) -> list[float]:
        if not self._rows:
            self._names = events.checked_names(positions, "positions", events.MOST_POSITIONS)
        try:
            row = [each for name in self._names for x, y, z in [positions[name]] for each in (x, y, z)]
            if len(positions) == len(self._names) and math.hypot(*row) < _FURTHEST:
                return row
        except (KeyError, TypeError, ValueError):
            pass  # refused below, like those that are not finite
        wanted = (
            f"three finite numbers for each of {', '.join(self._names)}" if self._names else "none, as at the reset"
        )
        raise ValueError(f"Its positions must be {wanted}, but are {positions!r:.200}.")

    def _add_events(self, step: int, reported: Any) -> None:
        names = events.checked_names(reported, "events", events.MOST_EVENT_NAMES)
        if len(self._counts.keys() | names) > events.MOST_EVENT_NAMES:
            raise ValueError(f"An episode's events can have at most {events.MOST_EVENT_NAMES} different names.")
        for name in names:
            self._counts[name] += 1
            if self._counts[name] > events.MOST_REPEATS:
                self._events.remove(next(event for event in reversed(self._events) if event[1] == name))
            self._events.append((step, name))
