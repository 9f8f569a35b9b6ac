"""Causes from made-up events and paths. tests/simulators/test_stages.py has real ones."""

import numpy as np
import pytest

from episodes.causes import cause_text, stage_text
from episodes.diagnosis import diagnosis
from rollyard.recording import EpisodeInfo

CARRY = ["approached", "touched", "grasped", "lifted"]
MOVE = ["approached", "touched", "moved"]
HERE, GOAL, UP = (0, 0, 0), (0.4, 0, 0), (0.05, 0, 0.1)


def path(*points):
    """It passes the points by step 60 of 100, and stays at the last."""
    times = np.linspace(0, 60, len(points))
    return np.stack([np.interp(range(101), times, axis) for axis in np.transpose(points)], axis=1)


def diagnosed(stages, story, *, goal_met=(), outcome="failure", at_reset=False, **positions):
    """The story's events are ten steps apart."""
    events = [(10 * place, name) for place, name in enumerate(story, start=1)]
    info = EpisodeInfo(task="t", steps=100, outcome=outcome, stages=[*stages, "succeeded"], events=events)
    found = diagnosis(info.model_copy(update={"solved_at_reset": at_reset}), positions, goal_met)
    return found["stage"], cause_text(found.get("cause", ""), found.get("cause_step"))


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        (["stalled"], ("started", "stalled")),
        (["approached", "stalled"], ("approached", "did not pick it up")),
        ([*CARRY[:3], "stalled"], ("grasped", "did not pick it up")),
        ([*CARRY[:3], "released"], ("grasped", "did not pick it up")),
        ([*CARRY, "stalled"], ("lifted", "missed the goal")),
        ([*CARRY, "dropped", "touched", "stalled"], ("lifted", "dropped at step 50")),
        ([*CARRY, "dropped", "grasped", "lifted"], ("lifted", "missed the goal")),
        (["wrong object", "approached"], ("approached", "wrong object at step 10")),
        (["wrong object", *CARRY], ("lifted", "missed the goal")),
        ([*CARRY[:2], "fell"], ("touched", "knocked off at step 30")),
    ],
)
def test_only_a_mishap_that_was_not_made_good_is_a_cause(story, expected):
    assert diagnosed(CARRY, story) == expected


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ((0.03, 0, 0), "did not move it"),
        ((0.2, 0, 0), "stopped short"),
        ((-0.1, 0, 0), "wrong way"),
        ((0.3, 0.2, 0), "missed the goal"),
    ],
)
def test_a_push_is_judged_by_where_the_object_went(end, cause):
    went = path(HERE, HERE, end)
    assert diagnosed(MOVE, MOVE, object=went, goal=path(GOAL))[1] == cause


@pytest.mark.parametrize(("end", "cause"), [((0.1, 0, 0), "dropped"), ((0.3, 0, 0), "misplaced")])
def test_a_release_is_judged_by_how_far_the_object_had_come(end, cause):
    went = path(HERE, HERE, HERE, HERE, UP, end, end)
    assert diagnosed(CARRY, [*CARRY, "released"], object=went, goal=path(GOAL))[1] == f"{cause} at step 50"


def test_a_steady_approach_is_too_slow_and_a_second_try_is_not():
    steady = np.linspace((0.5, 0, 0), (0.1, 0, 0), 101)
    again = np.r_[steady[::2], np.linspace((0.4, 0, 0), (0.05, 0, 0), 50)]
    causes = [diagnosed(CARRY, [], hand=hand, object=path(HERE))[1] for hand in (steady, again)]
    assert causes == ["too slow", "never came near"]


def test_a_mishap_in_a_finished_part_is_no_cause():
    stages = [*CARRY, "placed", "approached 2", "touched 2", "grasped 2", "lifted 2"]
    assert diagnosed(stages, [*CARRY, "dropped", "placed", "approached 2"]) == ("approached 2", "did not pick it up")


def test_outcomes_that_events_do_not_explain():
    assert diagnosed(CARRY, [], outcome="success") == ("succeeded", "")
    assert diagnosed(CARRY, CARRY[:2], outcome="error") == ("touched", "")
    assert diagnosed(CARRY, [], at_reset=True) == ("started", "solved at reset")
    assert diagnosed(CARRY, CARRY, goal_met=[False, True, True, False]) == ("lifted", "undone at step 4")


def test_a_missed_last_stage_of_an_environments_own_is_named():
    own = ["aligned", "placed"]
    assert diagnosed(own, ["aligned"])[1] == "never placed"
    assert diagnosed(own, own)[1] == "did not finish"


def test_wording_copes_with_an_environments_own_names():
    assert [stage_text(name) for name in ("grasped 2", "room_1", "gate 2")] == ["Grasped (part 2)", "Room 1", "Gate 2"]
    assert [cause_text(name, group=True) for name in ("dropped", "never aligned")] == [
        "Dropped the object",
        "Never aligned",
    ]


def test_a_button_that_springs_back_has_not_gone_the_wrong_way():
    button = path(HERE)
    button[20:40, 2] = -0.04  # from the very step of the touch
    assert diagnosed(MOVE, MOVE, object=button, goal=path((0, 0, -0.09)))[1] == "did not move it"
