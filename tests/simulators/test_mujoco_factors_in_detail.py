"""The MuJoCo factors on a model of one's own, and in Meta-World's special cases."""

from contextlib import closing

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rollyard.env.mujoco_factors.factors import MujocoFactors
from rollyard.env.mujoco_factors.workspace import Workspace
from simulators.metaworld.adapter import MetaWorld
from simulators.metaworld.entry import ENTRY
from simulators.perturbations.registry import factors

CONFIG = {"cameras": ["corner"], "resolution": 64, "quality": "fast"}
# The table is rougher than the box, the puck's friction is that of a pair, and the door's is in its hinge.
XML = """
<mujoco><worldbody>
  <camera pos="1 0 1"/>
  <geom name="table" type="box" size="1 1 .1" pos="0 0 -.1" friction="{rough} {spin} {roll}"/>
  <body name="box" pos="0 0 .02"><freejoint/>
    <geom type="box" size=".04 .03 .02" mass="{mass}" condim="4" friction="{smooth} {spin} {roll}"/></body>
  <body name="puck" pos="0 .5 .01"><freejoint/><geom name="puck" type="box" size=".03 .03 .01" mass="{mass}"/></body>
  <body name="door" pos="0 -.5 .2"><joint frictionloss="{roll}" armature=".001"/>
    <geom type="box" size=".1 .01 .1" pos=".1 0 0" mass="{mass}"/></body>
</worldbody><contact><pair geom1="table" geom2="puck" friction="{smooth} {smooth}"/></contact></mujoco>
"""


def compiled(mass=1.0, friction=1.0):
    frictions = {
        name: friction * size for name, size in {"rough": 0.8, "smooth": 0.3, "spin": 0.02, "roll": 0.01}.items()
    }
    return mujoco.MjModel.from_xml_string(XML.format(mass=0.2 * mass, **frictions))


def shoved(model):
    data = mujoco.MjData(model)
    data.qvel = [0.5, 0, 0, 0, 0, 5, 0.5, 0, 0, 0, 0, 0, 2]
    data.xfrc_applied[1:, 1] = 0.3
    mujoco.mj_step(model, data, 150)
    return data.qpos


@pytest.mark.parametrize("levels", [{"mass": 4}, {"friction": 0.4}, {"mass": 0.3, "friction": 2}])
def test_objects_move_as_in_a_model_that_was_written_with_that_mass_and_friction(levels):
    model, changes = compiled(), MujocoFactors()
    usual = shoved(model)
    changes.apply(Workspace(model, mujoco.MjData(model), [0], (0, 0, 0), (1, 1), objects=[1, 2, 3]), levels, 0)
    assert_allclose(shoved(model), shoved(compiled(**levels)), atol=1e-5)
    assert np.abs(shoved(model) - usual).max() > 0.01
    changes.undo()
    assert_array_equal(shoved(model), usual)


def test_a_seed_turns_the_camera_the_same_way_at_every_level_and_beside_other_factors():
    model = compiled()
    data, scene, camera = mujoco.MjData(model), mujoco.MjvScene(model, 20), mujoco.MjvCamera()
    camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0
    mujoco.mj_forward(model, data)

    def bearing(seed, **levels):
        changes = MujocoFactors()
        changes.apply(Workspace(model, data, [0], (0, 0, 0), (1, 1)), levels, seed)
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene)
        changes.edit_scene(model, 0, scene, mujoco.MjrContext())
        x, y, _ = (scene.camera[0].pos + scene.camera[1].pos) / 2
        return np.degrees(np.arctan2(y, x)).round(3)

    small = [bearing(seed, camera=5) for seed in range(12)]
    assert set(small) == {-5, 5}
    assert [bearing(seed, table_colour=1, camera=20) / 4 for seed in range(12)] == small


def first_frames(config, *conditions):
    with closing(MetaWorld(CONFIG | config)) as simulator:
        for levels in conditions:
            simulator.reset({"task": "push", "seed": 1})
            simulator.perturb(levels, 7)
            yield simulator.observe(["corner"])["corner"].astype(float)


@pytest.mark.ci
def test_the_first_frame_shows_the_same_change_under_lerobots_rules_and_in_a_replay():
    levels = {"camera": 10, "light": 0.6, "table_colour": 1, "distractors": 8, "arm_start": 10}
    plain, perturbed = first_frames({}, {}, levels)
    stale, as_lerobot, stale_again = first_frames({"rules": "lerobot"}, {}, levels, {})
    assert_array_equal(as_lerobot, perturbed)
    assert_array_equal(stale_again, stale)
    (replayed,) = first_frames({"resolution": 128, "quality": "high"}, levels)
    shrunk = replayed.reshape(64, 2, 64, 2, 3).mean(axis=(1, 3))
    assert np.abs(shrunk - perturbed).mean() < np.abs(shrunk - plain).mean() / 5


def test_a_benchmark_without_a_fixed_camera_is_not_offered_the_camera():
    assert ENTRY.factors - ENTRY.factors_for(["push"], {"cameras": ["wrist"]}) == {"camera"}
    assert ENTRY.factors_for(["push"], {"cameras": ["wrist", "top"]}) == ENTRY.factors


@pytest.mark.parametrize(
    "task", [task if task == "hand-insert" else pytest.param(task, marks=pytest.mark.slow) for task in ENTRY.tasks]
)
def test_each_task_takes_the_highest_levels_without_disturbing_its_objects(task):
    count, centimetres = (factors.get(name).bounds[1] for name in ("distractors", "arm_start"))

    def rest(seed, levels):
        start_hash = simulator.reset({"task": task, "seed": seed}).start_hash
        simulator.perturb(levels, seed)
        seen = simulator._full_observation.copy()
        for _ in range(10):
            simulator.step(np.zeros(4))
        return start_hash, seen, simulator._full_observation, simulator._env.data.qpos.copy()

    with closing(MetaWorld(CONFIG)) as simulator:
        for seed in range(3):
            start_hash, seen, later, joints = rest(seed, {})
            _, seen_moved, later_moved, _ = rest(seed, {"arm_start": centimetres, "distractors": count})
            assert np.linalg.norm(seen_moved[:3] - seen[:3]) == pytest.approx(centimetres / 100, abs=1e-5)
            assert np.linalg.norm(later_moved[:3] - later[:3]) == pytest.approx(centimetres / 100, abs=0.01)
            assert_array_equal(seen_moved[4:18], seen[4:18])  # the objects, as the expert sees them
            assert_allclose(later_moved[4:18], later[4:18], atol=1e-3)  # the usual hand nudges drawer-close's drawer
        simulator.observe(["corner"])
        scene = simulator._renderer.scene
        added = scene.geoms[scene.ngeom - count : scene.ngeom]
        surface = {"hand-insert": 0.05, "sweep-into": 0.05, "pick-out-of-hole": 0.054}.get(task, 0)  # round a hole
        for geom in added:
            assert geom.objtype == mujoco.mjtObj.mjOBJ_UNKNOWN
            assert geom.pos[2] - geom.size[2] == pytest.approx(surface, abs=1e-6)
            assert min(np.linalg.norm(geom.pos[:2] - point) for point in (seen[4:6], seen[-3:-1])) > 0.08
        rest(seed, {"mass": 20, "friction": 0.05})
        again = rest(seed, {})
        assert again[0] == start_hash
        assert_array_equal(again[3], joints)
