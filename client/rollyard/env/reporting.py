"""Reads the stages, events and positions that a user's environment reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.env import events
from rollyard.env.spaces import as_array
from rollyard.errors import RollyardError

Source = str | Callable[..., Any]  # a key of the info or the observation, or a function
Sources = Sequence[str] | Mapping[str, Source]  # a list of keys, or a source by name
Reader = Callable[[Any], Any]  # of a Moment


def by_name(option: str, given: Sources | None) -> dict[str, Source]:
    """What `serve_env` was given as `stages`, `events` or `positions`."""
    names = [given] if isinstance(given, str) else [] if given is None else given
    most = events.MOST_POSITIONS if option == "positions" else events.MOST_EVENT_NAMES - events.MOST_STAGES
    try:
        kept = events.checked_stages(names) if option == "stages" else events.checked_names(names, option, most)
    except ValueError as error:
        raise RollyardError(f"{option}: {error}") from None
    sources = {name: given[name] if isinstance(given, Mapping) else name for name in kept}
    if unfit := [name for name, source in sources.items() if not (isinstance(source, str) or callable(source))]:
        raise RollyardError(f"{option}: give a key or a function for '{unfit[0]}', not {sources[unfit[0]]!r:.80}.")
    return sources


@dataclass(frozen=True)
class Report:
    stages: Sequence[str] = ()
    conditions: Mapping[str, Reader] = field(default_factory=dict)  # of the stages and the other events
    points: Mapping[str, Reader] = field(default_factory=dict)

    def holding(self, moment: Any) -> list[str]:
        """The conditions that are true now."""
        values = {name: as_array(read(moment)) for name, read in self.conditions.items()}
        for name, value in values.items():
            if value.size != 1 or value.dtype.kind not in "fiub" or value.item() not in (0, 1):
                raise RollyardError(f"The stage or event '{name}' must be true or false, not {value.tolist()!r:.80}.")
        return [name for name, value in values.items() if value.item()]

    def positions(self, moment: Any) -> dict[str, list[float]]:
        """A point in a plane gets a height of 0."""
        points = {name: as_array(read(moment)).ravel() for name, read in self.points.items()}
        for name, point in points.items():
            if point.size not in (2, 3) or point.dtype.kind not in "fiu" or not np.isfinite(point).all():
                raise RollyardError(
                    f"The position '{name}' must be two or three finite numbers, from the reset on. At step "
                    f"{moment.steps} it is {point.tolist()!r:.80}. If the info lacks it there, give a function of env."
                )
        return {name: [*point.tolist(), 0.0][:3] for name, point in points.items()}
