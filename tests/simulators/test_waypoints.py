"""The waypoints task, checked against its own pixels."""

from contextlib import closing

import numpy as np
import pytest

from jobs.catalog import benchmarks
from jobs.errors import BadParameters
from simulators.arena.adapter import Arena

COLOURS = {"red": (9, 1, 1), "blue": (1, 2, 9), "green": (1, 7, 1), "yellow": (10, 9, 1), "purple": (6, 1, 8)}


@pytest.fixture(scope="module")
def arena():
    with closing(Arena({"cameras": ["front"], "resolution": 96, "quality": "fast"})) as simulator:
        yield simulator


def roll_out(arena, seed, act):
    arena.reset({"task": "waypoints", "seed": seed})
    names = [arena.prompt()]
    for _ in range(120):
        result = arena.step(act())
        names.append(arena.prompt())
        if result.goal_met:
            break
    return result, list(dict.fromkeys(names))


def test_the_expert_visits_the_targets_in_order_and_standing_still_earns_nothing(arena):
    results = [roll_out(arena, seed, arena.expert_action) for seed in range(40)]
    assert np.mean([result.score for result, _ in results]) >= 0.95
    assert all(len(names) == 3 for result, names in results[:5] if result.goal_met)
    assert all(roll_out(arena, seed, lambda: np.zeros(4))[0].score == 0 for seed in range(10))


def test_a_target_that_is_met_at_the_start_is_skipped_and_earns_nothing(arena):
    short = []
    for seed in range(600):
        arena.reset({"task": "waypoints", "seed": seed})
        truth = arena.truth()
        assert truth["distance"] > 1.6 or np.hypot(truth["bearing"], truth["elevation"]) > 23
        if len(arena._task._targets) < 3:
            short.append(seed)
    assert short and roll_out(arena, short[0], lambda: np.zeros(4))[0].score == 0
    result, names = roll_out(arena, short[0], arena.expert_action)
    assert (result.score, len(names)) == (1, 2)


def test_the_truth_says_where_the_named_colour_is_in_the_frame(arena):
    seen = 0
    for seed in range(60):
        arena.reset({"task": "waypoints", "seed": seed})
        arena.step(np.float32([0, 0, 0, -arena.observe([])["state"][0]]))
        pixels, truth = arena.observe(["front"])["front"].astype(float), arena.truth()
        colour = np.array(COLOURS[arena.prompt().split()[0]], float)
        match = pixels @ colour / np.linalg.norm(pixels + 1e-6, axis=2) / np.linalg.norm(colour) > 0.99
        if truth["visible"]:
            seen += 1
            column = 48 * (1 + np.tan(np.radians(truth["bearing"])))
            row = 48 * (1 - np.tan(np.radians(truth["elevation"])) / np.cos(np.radians(truth["bearing"])))
            assert match[max(0, int(row) - 1) : int(row) + 2, max(0, int(column) - 1) : int(column) + 2].any()
        elif abs(truth["bearing"]) > 80:
            assert not match.any()
    assert seen >= 8


def test_yaw_turns_right_and_pitch_turns_up(arena):
    arena.reset({"task": "waypoints", "seed": 3})
    before = arena.truth()
    arena.step(np.float32([0, 0, 10, 4]))
    after = arena.truth()
    assert (before["bearing"] - after["bearing"]) % 360 == pytest.approx(10)
    assert before["elevation"] - after["elevation"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("tasks", "cameras", "cause"),
    [(["waypoints", "conveyor"], ["front"], "of its own"), (["waypoints"], ["wrist"], "only the front camera")],
)
def test_a_benchmark_that_could_not_be_evaluated_is_refused(records, tasks, cameras, cause):
    with pytest.raises(BadParameters, match=cause):
        benchmarks.define("arena", {"name": "mine", "tasks": tasks}, {"cameras": cameras})
