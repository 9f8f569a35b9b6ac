"""The payload of a stress test's work item: which episode to roll out, and then what was noted of it."""

from pydantic import BaseModel

from rollyard.keys import EpisodeKey


class Seen(BaseModel):
    """What the policy was given in an episode, and what it did. An input is named as by `input_name`."""

    actions: str  # a hash of those that were executed
    given: list[str] = []  # its inputs, which leave out a camera that it never asked for
    changed: list[str] = []  # those that the condition made differ from the truth
    changed_from_start: list[str] = []  # those of them that differed at the first step


class ExpertEnding(BaseModel):
    """The expert's episodes have recordings but no `Episode` rows, so nothing can count them as the policy's."""

    outcome: str
    score: float | None
    total_reward: float | None
    path: str  # of its recording, in storage


class Trial(BaseModel):
    key: EpisodeKey
    perturb: str = ""  # empty for the control
    by_expert: bool = False
    reuse: int | None = None  # the run from which this episode may be copied

    reused: bool = False
    seen: Seen | None = None
    expert: ExpertEnding | None = None


def input_name(kind: str, camera: str = "") -> str:
    return f"{kind} {camera}".strip()
