"""How an adapter describes its task: as parts, each of which brings one body to a goal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollyard.env.events import APPROACHED, FINISHED, GRASPED, LIFTED, MOVED, PLACED, TOUCHED, USED_TOOL, numbered

Point = Callable[[], list[float]]  # x, y and z at present, in metres

# The stages of each kind of task.
REACH = (APPROACHED,)
MOVE = (APPROACHED, TOUCHED, MOVED)  # by pushing, pulling, pressing or turning
CARRY = (APPROACHED, TOUCHED, GRASPED, LIFTED)
WIELD = (*CARRY, USED_TOOL)

GOAL_RADIUS = 0.08  # m, of a bin, a plate or a hoop


@dataclass(frozen=True)
class Part:
    stages: tuple[str, ...]
    body: int  # the one with the joint
    point: Point
    goal: Point  # where `point` has to go
    goal_radius: float = 0.0  # letting go within this horizontal distance is no drop. 0 for a goal in mid-air
    is_done: Callable[[], bool] | None = None  # needed in a task of several parts
    tool_target: int | None = None  # the body that a tool acts on


def stages_of(parts: Sequence[Part]) -> list[str]:
    """Parts are numbered in the order in which the policy does them, so all of them need the same stages."""
    kinds = {part.stages for part in parts}
    each = kinds.pop() if len(kinds) == 1 else MOVE
    return in_parts((*each, PLACED if each == CARRY else FINISHED), len(parts))


def in_parts(stages: Sequence[str], count: int) -> list[str]:
    """The last stage of the last part is the success itself."""
    return [numbered(stage, number) for number in range(1, count + 1) for stage in stages][:-1]
