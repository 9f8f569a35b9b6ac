"""The MuJoCo factors in each simulator that offers them, through the env protocol."""

import json
import sys
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from simulators.client import EnvClient, SimulatorError
from simulators.perturbations.registry import factors
from simulators.registry import simulators
from tests.simulators.serving import SOURCES, installed, run_script, served

LOOKS = {"camera": 10, "light": 0.5, "table_colour": 1, "distractors": 8}
LEVELS = LOOKS | {"arm_start": 3, "mass": 3, "friction": 0.3}


class Episode(NamedTuple):
    start_hash: str
    states: np.ndarray  # (steps + 1, size)
    sim_states: np.ndarray
    first: dict  # frames by camera
    last: dict

    def same_as(self, other):
        frames = [(self.first[name], other.first[name]) for name in self.first]
        frames += [(self.last[name], other.last[name]) for name in self.last]
        return all(np.array_equal(*pair) for pair in [*zip(self[:3], other[:3], strict=True), *frames])

    @property
    def picture(self):
        return next(iter(self.first.values())).astype(float)


def play(env, task, levels=None, seed=3, steps=3):
    start = env.reset({"task": task, "seed": 1} | ({"perturb": levels, "perturb_seed": seed} if levels else {}))
    cameras = start.specs.camera_names
    frames = [env.observe(cameras)]
    if steps:
        frames += env.step(np.zeros((steps, start.specs.action.size), np.float32), cameras)
    states, sim_states = (np.array([getattr(frame, part) for frame in frames]) for part in ("state", "sim_state"))
    return Episode(start.start_hash, states, sim_states, frames[0].images, frames[-1].images)


class World(NamedTuple):
    env: EnvClient
    play: partial
    control: Episode
    levels: dict  # of the factors that it offers
    other_task: str
    other_control: Episode


def case(simulator, task, other_task, *marks):
    group = pytest.mark.xdist_group(f"factors {task}")
    return pytest.param((simulator, task, other_task), id=task, marks=[*marks, group])


@pytest.fixture(
    scope="module",
    params=[
        case("metaworld", "pick-place", "push"),
        case("arena", "conveyor", "waypoints"),
        case("arena", "waypoints", "conveyor"),
        case("robosuite", "Lift", "PickPlaceCan", pytest.mark.slow),
        case("libero", "10-5", "10-2", pytest.mark.slow),
    ],
)
def world(request):
    simulator, task, other_task = request.param
    entry = simulators.get(simulator)
    levels = {name: LEVELS[name] for name in sorted(entry.factors_for([task], entry.config().model_dump()))}
    with served(simulator, resolution=64) as url, closing(EnvClient(url, timeout=300)) as env:
        other_control = play(env, other_task)
        yield World(env, partial(play, env, task), play(env, task), levels, other_task, other_control)


def changed(picture, other):
    return (picture != other).any(axis=-1)


def test_neutral_levels_give_the_control(world):
    assert world.play({name: factors.get(name).neutral for name in world.levels}).same_as(world.control)


def test_each_factor_changes_its_own_part_and_leaves_nothing_behind(world):
    control = world.control
    for name, level in world.levels.items():
        episode = world.play({name: level})
        assert episode.start_hash == control.start_hash
        assert np.array_equal(episode.sim_states[0], control.sim_states[0]) == (name != "arm_start"), name
        assert np.array_equal(episode.picture, control.picture) == (name in ("mass", "friction")), name
        if name in LOOKS:
            assert np.array_equal(episode.sim_states, control.sim_states), name
        if name == "camera":
            assert np.array_equal(episode.first["wrist"], control.first["wrist"])
        assert world.play().same_as(control), name


def test_a_token_repeats_and_another_task_is_untouched(world):
    episode = world.play(world.levels)
    assert not world.play(world.levels, seed=8).same_as(episode)
    assert world.play(dict(reversed(world.levels.items()))).same_as(episode)
    assert play(world.env, world.other_task).same_as(world.other_control)


def test_a_refusal_names_its_cause_and_leaves_nothing_behind(world):
    refused = [({"gravity": 2}, "no factor 'gravity'; it has .*light"), ({"light": "dim"}, "must be a number from 0")]
    refused += [({name: LEVELS[name]}, f"no factor '{name}'") for name in LEVELS if name not in world.levels]
    last = ({"arm_start": 500}, "cannot start 500 cm away") if "arm_start" in world.levels else None
    for levels, cause in [*refused, last or ({"distractors": 5000}, "room for only")]:
        with pytest.raises(SimulatorError, match=cause):
            world.play(world.levels | levels)
    assert world.play().same_as(world.control)
    world.play(world.levels)
    with pytest.raises(SimulatorError, match="an action must be"):
        world.env.step(np.zeros((1, 99), np.float32))
    assert world.play().same_as(world.control)


def test_half_the_light_gives_pixels_half_as_bright(world):
    half, quarter = (world.play({"light": level}, steps=0).first for level in (0.5, 0.25))
    for camera, pixels in world.control.first.items():
        assert 0.48 < half[camera].mean() / pixels.mean() < 0.68  # above a half where full light saturates
        assert quarter[camera].mean() / half[camera].mean() == pytest.approx(0.5, abs=0.02)


def test_the_table_turns_to_one_colour_by_degrees(world):
    plain = world.control.picture
    half, full = (world.play({"table_colour": level}, steps=0).picture for level in (0.5, 1))
    table = changed(full, plain)
    assert 0.08 < table.mean() < 0.95
    assert np.abs(half - (plain + full) / 2)[table].mean() < 0.1 * np.abs(full - plain)[table].mean()
    hues = full[table] / full[table].sum(axis=1, keepdims=True)
    assert np.median(np.abs(hues - np.median(hues, axis=0))) < 0.01  # no grain is left


def test_more_distractors_keep_the_first_ones_also_beside_other_factors(world):
    some = 4 if "camera" in world.levels else 15  # in first person, most lie out of view
    few, many = (world.play({"distractors": count}, steps=0).picture for count in (some, 2 * some))
    dim, dim_few = (world.play({"light": 0.7, "distractors": count}, steps=0).picture for count in (0, some))
    plain = world.control.picture
    assert 0 < changed(few, plain).sum() < changed(many, plain).sum()
    assert changed(many, plain)[changed(few, plain)].all()
    assert (changed(dim_few, dim) != changed(few, plain)).sum() <= 0.1 * changed(few, plain).sum()


def test_the_hand_starts_as_far_away_as_asked_and_stays_there(world):
    if "arm_start" not in world.levels:
        pytest.skip("it has no arm")
    usual = world.play(steps=10).states
    near, far = (world.play({"arm_start": level}, steps=10).states - usual for level in (3, 6))
    assert np.linalg.norm(near[0, :3]) == pytest.approx(0.03, abs=2e-4)
    assert_allclose(far[0, :3], 2 * near[0, :3], atol=3e-4)
    assert_allclose(near[0, 3:], 0, atol=2e-3)  # its orientation and its fingers
    assert_allclose(near[-1, :3], near[0, :3], atol=3e-3)


@pytest.mark.parametrize(
    ("simulator", "task", "described", "friction"),
    [
        pytest.param("metaworld", "pick-place", ["corner", "corner4", [0, 0.6], "objjoint"], 1, marks=pytest.mark.ci),
        ("arena", "conveyor", ["front", "front", [0, 0], "block"], 0.8),
        pytest.param("robosuite", "Lift", ["exterior", "agentview", [0, 0], "cube_joint0"], 1, marks=pytest.mark.slow),
        pytest.param(
            "libero", "object-0", ["exterior", "agentview", [0, 0], "butter_1_joint0"], 1, marks=pytest.mark.slow
        ),
    ],
)
def test_camera_mass_and_friction_measure_what_was_asked(simulator, task, described, friction):
    entry = simulators.get(simulator)
    python = installed(simulator).folder / "bin/python" if entry.pins else sys.executable
    arguments = json.dumps([entry.adapter, entry.config(resolution=96).model_dump(mode="json"), task, *described])
    found = json.loads(run_script(python, "factor_check.py", arguments, PYTHONPATH=SOURCES).splitlines()[-1])
    print(found)
    (least_error, degrees), (next_error, _) = found["camera"]
    assert abs(degrees) == 5
    assert least_error < next_error / 20
    assert found["mass"] == pytest.approx(3, rel=0.01)
    assert_allclose(found["friction"], [0.1 * friction, 0.3 * friction], rtol=0.15)
    assert found["objects"][0] == found["objects"][1]
