"""The names of events and positions that Rollyard understands. docs/stages.md defines them."""

from collections.abc import Iterable

STARTED, SUCCEEDED = "started", "succeeded"  # before and after a task's own stages

SEEN, APPROACHED, TOUCHED, GRASPED, LIFTED, MOVED = "seen", "approached", "touched", "grasped", "lifted", "moved"
USED_TOOL = "used tool"
PLACED, FINISHED = "placed", "finished"  # either ends one part of a task that has several
OF_A_PART = frozenset({SEEN, APPROACHED, TOUCHED, GRASPED, LIFTED, MOVED, PLACED, FINISHED})  # these are numbered
DROPPED, RELEASED, FELL, WRONG_OBJECT, STALLED = "dropped", "released", "fell", "wrong object", "stalled"

HAND, OBJECT, GOAL = "hand", "object", "goal"

LONGEST_NAME = 40
MOST_STAGES, MOST_EVENT_NAMES, MOST_POSITIONS = 20, 50, 16
MOST_REPEATS = 100  # of one event in a recording. Beyond that, each replaces the one before it


def numbered(event: str, part: int) -> str:
    """The name of an event in a task's first, second or later part, such as "grasped 2"."""
    return event if part == 1 else f"{event} {part}"


def unnumbered(name: str) -> tuple[str, int]:
    event, _, part = name.rpartition(" ")
    return (event, int(part)) if event and part.isdecimal() else (name, 1)


def checked_names(names: Iterable[object], what: str, most: int) -> list[str]:
    """`what` is the plural that an error calls them by."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise ValueError(f"The {what} must be a list of names, not {names!r:.80}.")
    checked: list[str] = []
    for name in names:
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
            raise ValueError(f"The names of {what} are 1 to {LONGEST_NAME} printable characters, not {name!r:.80}.")
        if len(checked) == most:
            raise ValueError(f"There can be at most {most} {what}.")
        checked.append(name)
    return checked


def checked_stages(names: Iterable[object]) -> list[str]:
    """A task's own stages. It may end them with "succeeded", which is left out."""
    stages = checked_names(names, "stages", MOST_STAGES)
    if len(set(stages)) < len(stages):
        raise ValueError(f"Each stage can be listed only once, unlike in {', '.join(stages)}.")
    own = stages[:-1] if stages[-1:] == [SUCCEEDED] else stages
    if STARTED in own or SUCCEEDED in own:
        raise ValueError(f"'{STARTED}' comes before all stages and '{SUCCEEDED}' after them, so leave them out.")
    return own
