"""The causes of failures, and how pages word causes and stages. docs/stages.md defines them."""

from rollyard.env import events

SOLVED_AT_RESET, STALLED, TOO_SLOW, UNDONE = "solved at reset", "stalled", "too slow", "undone"
NEVER_SEEN, NEVER_NEAR, NOT_PICKED_UP = "never saw it", "never came near", "did not pick it up"
NOT_MOVED, WRONG_OBJECT, WRONG_WAY = "did not move it", "wrong object", "wrong way"
DROPPED, KNOCKED_OFF, LOST_HOLD, MISPLACED = "dropped", "knocked off", "lost hold", "misplaced"
STOPPED_SHORT, MISSED_GOAL, UNFINISHED = "stopped short", "missed the goal", "did not finish"
NEVER = "never "  # followed by a stage that only its environment knows

_OF_A_GROUP = {
    SOLVED_AT_RESET: "The goal was met before the first action",
    STALLED: "Never got going",
    TOO_SLOW: "Ran out of time on the way",
    UNDONE: "Met the goal, and then undid it",
    NEVER_SEEN: "Never saw the target",
    NEVER_NEAR: "Never came near",
    NOT_PICKED_UP: "Came to the object, but did not pick it up",
    NOT_MOVED: "Came to the object, but did not move it",
    WRONG_OBJECT: "Went for the wrong object",
    WRONG_WAY: "Moved the object the wrong way",
    DROPPED: "Dropped the object",
    KNOCKED_OFF: "Knocked the object off",
    LOST_HOLD: "Lost hold of the object",
    MISPLACED: "Put the object down beside the goal",
    STOPPED_SHORT: "Stopped short of the goal",
    MISSED_GOAL: "Missed the goal",
    UNFINISHED: "Did not finish the task",
}


def cause_text(cause: str, step: int | None = None, *, group: bool = False) -> str:
    """For one episode, "dropped at step 84". As the heading of a `group` of them, "Dropped the object"."""
    if group:
        return _OF_A_GROUP.get(cause) or _capitalised(cause) or "No cause is known"
    return cause if step is None else f"{cause} at step {step}"


def stage_text(stage: str) -> str:
    """A stage or an event as a label: "Grasped", or "Grasped (part 2)"."""
    event, part = events.unnumbered(stage)
    known = part > 1 and event in events.OF_A_PART
    return _capitalised(f"{event} (part {part})" if known else stage.replace("_", " "))


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
