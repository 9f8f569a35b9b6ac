"""What is guessed from the keys of real datasets, and what is doubted."""

from types import SimpleNamespace

import pytest

from episodes.formats import key_choice
from episodes.formats.exported import Exported
from episodes.formats.sources import Key
from rollyard.specs import VectorSpec

# In a layout, KEY:SIZE is a vector, KEY:camera and KEY:text are those, and @ stands for "observation/".
MOVE = "action/rotation_delta:3 action/terminate_episode:1 action/world_vector:3"
MOVED = "action/world_vector action/rotation_delta"
GRIP, GRIPPED = "action/gripper_closedness_action:1", "action/gripper_closedness_action"
STEP = "discount:1 is_first:1 is_last:1 is_terminal:1 language_embedding:512 reward:1"

# Names as in TFDS's catalogue of Open X-Embodiment, one dataset for each way to lay out a state or an action.
# Dataset: (layout, action, state, the parameters in doubt).
OPEN_X = {
    "fractal20220817_data": (
        f"action/base_displacement_vector:2 action/base_displacement_vertical_rotation:1 {GRIP} {MOVE} "
        "@base_pose_tool_reached:7 @gripper_closed:1 @gripper_closedness_commanded:1 @height_to_bottom:1 "
        "@natural_language_embedding:512 @orientation_box:6 @orientation_start:4 @robot_orientation_positions_box:9 "
        "@rotation_delta_to_go:3 @src_rotation:4 @vector_to_go:3 @workspace_bounds:9",
        f"{MOVED} {GRIPPED}",
        "@base_pose_tool_reached @gripper_closed",
        "action",
    ),
    "kuka": (
        f"action/base_displacement_vector:2 {GRIP} {MOVE} @clip_function_input/base_pose_tool_reached:7 "
        "@clip_function_input/workspace_bounds:9 @gripper_closed:1 @height_to_bottom:1 @task_id:1",
        f"{MOVED} {GRIPPED}",
        "@clip_function_input/base_pose_tool_reached @gripper_closed",
        "action",
    ),
    "bridge, toto": (f"action/open_gripper:1 {MOVE} @state:7", f"{MOVED} action/open_gripper", "@state", ""),
    "berkeley_autolab_ur5": (f"{GRIP} {MOVE} @robot_state:15", f"{MOVED} {GRIPPED}", "@robot_state", ""),
    "berkeley_cable_routing": (f"{MOVE} @robot_state:7", MOVED, "@robot_state", ""),
    "roboturk": (f"{GRIP} {MOVE} @natural_language_embedding:512", f"{MOVED} {GRIPPED}", "", "state"),
    "jaco_play": (
        f"{GRIP} action/terminate_episode:3 action/world_vector:3 @end_effector_cartesian_pos:7 "
        "@end_effector_cartesian_velocity:6 @joint_pos:8",
        f"action/world_vector {GRIPPED}",
        "@end_effector_cartesian_pos @end_effector_cartesian_velocity @joint_pos",
        "",
    ),
    "viola": (
        f"{GRIP} {MOVE} @ee_states:16 @gripper_states:1 @joint_states:7",
        f"{MOVED} {GRIPPED}",
        "@ee_states @gripper_states @joint_states",
        "",
    ),
    "taco_play": (
        "action/actions:7 action/rel_actions_gripper:7 action/rel_actions_world:7 action/terminate_episode:1 "
        "@natural_language_instruction:text @robot_obs:15 @structured_language_instruction:text",
        "action/rel_actions_world",
        "@robot_obs",
        "action prompt_key",
    ),
    "bc_z": (
        "action/future/axis_angle_residual[0]:3 action/future/target_close[0]:1 action/future/xyz_residual[0]:3 "
        "action/future/xyz_residual:30 @episode_success:1 @present/autonomous:1 @present/axis_angle:3 "
        "@present/intervention:1 @present/sensed_close:1 @present/xyz:3 @sequence_length:1",
        "action/future/xyz_residual[0] action/future/axis_angle_residual[0] action/future/target_close[0]",
        "@present/xyz @present/axis_angle @present/sensed_close",
        "action",
    ),
    "cmu_franka_exploration": ("action:8 structured_action:8", "action", "", "action state"),
    "eth_agent_affordances": ("action:6 @input_point_cloud:30000 @state:8", "action", "@state", ""),
    "stanford_kuka_multimodal": (
        "action:4 @contact:50 @ee_forces_continuous:300 @ee_orientation:4 @ee_position:3 @joint_pos:7 @state:8",
        "action",
        "@state",
        "state",
    ),
    "utokyo_xarm_pick_and_place": (
        "action:7 @end_effector_pose:6 @joint_state:14 @joint_trajectory:21",
        "action",
        "@end_effector_pose @joint_state @joint_trajectory",
        "",
    ),
    "vima": (
        "action/pose0_position:3 action/pose0_rotation:4 action/pose1_position:3 action/pose1_rotation:4 @ee:1",
        "action/pose0_position action/pose0_rotation action/pose1_position action/pose1_rotation",
        "@ee",
        "action",
    ),
    "droid": (
        "action:7 action_dict/joint_velocity:7 language_instruction:text language_instruction_2:text "
        "@cartesian_position:6 @gripper_position:1 @joint_position:7",
        "action",
        "@cartesian_position @gripper_position @joint_position",
        "action prompt_key",
    ),
    "language_table": (
        "action:2 @effector_target_translation:2 @effector_translation:2",
        "action",
        "@effector_translation",
        "",
    ),
    "asu_table_top": (
        "action:7 action_delta:7 goal_object:text ground_truth_states/EE:6 @state:7 @state_vel:7",
        "action",
        "@state",
        "action",
    ),
    "austin_sirius": (
        "action:7 action_mode:1 intv_label:1 @state:8 @state_ee:16 @state_gripper:1 @state_joint:7",
        "action",
        "@state",
        "state",
    ),
    "berkeley_gnm": ("action:2 action_angle:3 @position:2 @state:3 @yaw:1", "action", "@state", "action state"),
    "berkeley_mvp": ("action:8 @gripper:1 @joint_pos:7 @pose:7", "action", "@gripper @joint_pos @pose", ""),
    "fmb": (
        "action:7 @color_id:1 @eef_force:3 @eef_pose:7 @joint_pos:7 @object_id:1 @shape_id:1 @state_gripper_pose:1",
        "action",
        "@eef_force @eef_pose @joint_pos @state_gripper_pose",
        "",
    ),
    "io_ai_tech": ("action:7 @left_camera_extrinsic:16 @main_camera_intrinsic:9 @state:8", "action", "@state", ""),
    "maniskill": (
        "action:7 @base_pose:7 @main_camera_cam2world_gl:16 @state:18 @target_object_or_part_final_pose:7 @tcp_pose:7",
        "action",
        "@state",
        "state",
    ),
    "mimic_play": (
        "action:7 @state/ee_pose:7 @state/gripper_position:1 @state/joint_positions:7",
        "action",
        "@state/ee_pose @state/gripper_position @state/joint_positions",
        "",
    ),
    "spoc": (
        "action:9 @an_object_is_in_hand:1 @house_index:1 @hypothetical_task_success:1 @last_action_is_random:1 "
        "@last_agent_location:6 @manip_object_bbox:10 @minimum_l2_target_distance:1 "
        "@relative_arm_location_metadata:4 @rooms_seen:1",
        "action",
        "@last_agent_location @relative_arm_location_metadata",
        "state",
    ),
    "utokyo_saytap": ("action:12 @desired_vel:3 @prev_act:12 @proj_grav_vec:3 @state:30", "action", "@state", ""),
    "utokyo_xarm_bimanual": ("action:14 @action_l:7 @action_r:7 @pose_l:6 @pose_r:6", "action", "@pose_l @pose_r", ""),
}

ISAAC = (
    "actions:7 obs/actions:7 obs/cube_positions:9 obs/eef_pos:3 obs/gripper_pos:2 obs/joint_pos:9 obs/object:39 "
    "obs/table_cam:camera obs/task_success:1 states/articulation/robot/joint_position:9"
)
MANISKILL = (
    "actions:8 env_states/actors/cube:13 obs/agent/controller/arm/target_pose:7 obs/agent/qpos:9 obs/agent/qvel:9 "
    "obs/extra/goal_pos:3 obs/extra/obj_pose:7 obs/extra/tcp_pose:7 obs/sensor_data/base_camera/rgb:camera "
    "obs/sensor_param/base_camera/intrinsic_cv:9 success:1 terminated:1"
)
ARM = "obs/robot0_eef_pos obs/robot0_eef_quat obs/robot0_gripper_qpos"
ROBOMIMIC = (
    "actions:7 obs/agentview_image:camera obs/object:10 obs/robot0_eef_pos:3 obs/robot0_eef_quat:4 "
    "obs/robot0_eef_vel_ang:3 obs/robot0_gripper_qpos:2 obs/robot0_gripper_qvel:2 obs/robot0_joint_pos:7 "
    "obs/robot0_joint_pos_cos:7 obs/robot0_joint_vel:7 states:32"
)
UMI = "robot0_eef_pos robot0_eef_rot_axis_angle robot0_gripper_width"
OTHERS = {
    "Mobile ALOHA": (
        "action:14 base_action:2 observations/effort:14 observations/images/top:camera observations/qpos:14",
        "action",
        "observations/qpos",
        "action",
    ),
    "ALOHA": ("action:14 @effort:14 @images/top:camera @qpos:14 @qvel:14", "action", "@qpos", ""),
    "a gripper beside the joints": ("action:7 @gripper:1 @images/top:camera @qpos:7", "action", "@qpos", "state"),
    "a gripper outside the observations": ("action:7 gripper:1 @joints:7 @top:camera", "action", "@joints", "state"),
    "LIBERO": (
        "actions:7 obs/agentview_rgb:camera obs/ee_ori:3 obs/ee_pos:3 obs/ee_states:6 obs/gripper_states:2 "
        "obs/joint_states:7 robot_states:9 states:92",
        "actions",
        "obs/ee_pos obs/ee_ori obs/gripper_states",
        "",
    ),
    "robomimic": (ROBOMIMIC, "actions", ARM, ""),
    "an arm on a base": (f"{ROBOMIMIC} obs/robot0_base_pos:3", "actions", ARM, "state"),
    "Isaac Lab": (ISAAC, "actions", "obs/eef_pos obs/gripper_pos obs/joint_pos", ""),
    "ManiSkill": (MANISKILL, "actions", "obs/agent/qpos obs/agent/qvel obs/extra/tcp_pose", ""),
    "ManiSkill's flat state": ("actions:8 env_states/actors/cube:13 obs:42 success:1", "actions", "obs", ""),
    "only a simulator's state": ("actions:7 dones:1 states:45", "actions", "states", "state"),
    "pictures beside a simulator's state": ("actions:7 obs/image:camera states:45", "actions", "", "state"),
    "goal-conditioned": (
        "actions:4 observations/achieved_goal:3 observations/desired_goal:3 observations/goal_reached:1 "
        "observations/observation:25 prev_gripper_action:1",
        "actions",
        "observations/observation observations/achieved_goal observations/desired_goal",
        "",
    ),
    "observations that are only cameras": (
        "endpose/left_endpose:7 joint_action/vector:14 @head_camera/intrinsic_cv:9 @head_camera/rgb:camera",
        "joint_action/vector",
        "endpose/left_endpose",
        "",
    ),
    "objects seen from the robot": (
        "actions:7 obs/base_to_eef_pos:3 obs/front:camera obs/front_semantic:camera obs/kettle_to_robot0_eef_pos:3 "
        "obs/prev_joint_torques_computed:7",
        "actions",
        "obs/base_to_eef_pos",
        "cameras",
    ),
    "Push-T": ("action:2 img:camera keypoint:18 n_contacts:1 state:5", "action", "state", ""),
    "UMI": (
        "camera0_rgb:camera robot0_demo_start_pose:6 robot0_eef_pos:3 robot0_eef_rot_axis_angle:3 "
        "robot0_gripper_width:1",
        UMI,
        UMI,
        "action",
    ),
    "LeRobot in parts": (
        "action.right:7 action.left:7 action.index_finger:1 observation.images.top:camera observation.state.joint:7 "
        "observation.state.gripper:1 observation.timestamp:1 next.done:1",
        "action.right action.left action.index_finger",
        "observation.state.joint observation.state.gripper",
        "action",
    ),
    "two arms in alphabetical order": (
        "action/left_gripper:1 action/left_orientation:3 action/left_position:3 action/right_gripper:1 "
        "action/right_position:3 obs/image:camera obs/joints:14 obs/kettle_pos:3",
        "action/left_position action/left_orientation action/left_gripper action/right_position action/right_gripper",
        "obs/joints",
        "action state",
    ),
    "several control modes": (
        "action/cartesian_position:6 action/gripper_position:1 action/gripper_velocity:1 action/joint_position:7 "
        "action/joint_velocity:7 action/robot_state/joint_positions:7 @robot_state/joint_positions:7",
        "action/joint_position action/gripper_position",
        "@robot_state/joint_positions",
        "action",
    ),
}


def names(text):
    return text.replace("@", "observation/").split()


def source_of(layout, **more):
    keys = {}
    for name, _, kind in (entry.rpartition(":") for entry in names(layout)):
        keys[name] = Key("vector", int(kind)) if kind.isdigit() else Key(kind)
    known = {"rate": 10, "orientation": "as_stored", "channels": "rgb", "reward_key": "reward"}
    unsaid = {"sim_state_key": "states", "prompt_key": None, "exported": None, "unreadable": {}, "doubts": {}}
    return SimpleNamespace(keys=keys, outcome_keys=(), made_keys=(), **known | unsaid | more)


@pytest.mark.parametrize("dataset", OPEN_X | OTHERS)
def test_the_action_and_state_of(dataset):
    layout, action, state, doubted = (OPEN_X | OTHERS)[dataset]
    source = source_of(f"{layout} {STEP} @image:camera" if dataset in OPEN_X else layout)
    choice = key_choice.choose(source, {})
    assert (choice.action, choice.state) == (names(action), names(state))
    assert sorted(key_choice.doubts(source, {})) == doubted.split()


@pytest.mark.parametrize(
    ("layout", "added"),
    [(ISAAC, "obs/object obs/cube_positions"), (MANISKILL, "obs/extra/goal_pos obs/extra/obj_pose")],
)
def test_objects_and_goals_join_the_state_when_the_user_takes_no_camera(layout, added):
    source = source_of(layout)
    assert key_choice.choose(source, {"cameras": []}).state == key_choice.choose(source, {}).state + names(added)


def test_each_unused_key_has_its_own_reason_and_pictures_come_first():
    layout = f"{ISAAC} obs/goal_pos:3 obs/joint_vel:9 obs/scan:900 obs/goal_image:camera reward:1 path:text prompt:text"
    source = source_of(layout, unreadable={"seed": "it is one number", "obs/far": "it is depth"})
    reasons = key_choice.left_out(source, key_choice.choose(source, {"state": ["obs/joint_pos", "obs/joint_vel"]}))
    expected = {
        "obs/far": "depth",
        "obs/goal_image": "shows the goal",
        "seed": "one number",
        "obs/actions": "previous action",
        "obs/cube_positions": "objects",
        "obs/eef_pos": "not chosen",
        "obs/gripper_pos": "not chosen",
        "obs/object": "objects",
        "obs/task_success": "outcome",
        "states/articulation/robot/joint_position": "simulator",
        "obs/goal_pos": "the goal",
        "obs/scan": "900 values",
        "path": "the prompt is from prompt",
    }
    assert list(reasons) == list(expected)
    assert [key for key, words in expected.items() if words not in reasons[key]] == []


def test_doubts_name_the_keys_join_the_readers_and_end_with_a_correction():
    theirs = {"channels": "Perhaps BGR.", "action": "Perhaps shifted."}
    source = source_of(OTHERS["Mobile ALOHA"][0], unreadable={"far": "it is depth"}, doubts=theirs)
    choice, found = key_choice.guess(source), key_choice.doubts(source, {})
    assert "base_action is unused" in found["action"]
    assert found["action"].endswith("Perhaps shifted.")
    assert "far is not imported as a camera, because it is depth" in found["cameras"]
    assert key_choice.doubts(source, {"action": ["action"], "cameras": choice.cameras}) == {"channels": "Perhaps BGR."}
    assert key_choice.doubts(source, {"action": ["action"], "cameras": []}) == {}


def test_cameras_are_named_without_their_groups():
    expected = {
        "obs/sensor_data/base_camera/rgb": "base_camera",
        "observations/images/cam_high": "cam_high",
        "observation/head_camera/rgb": "head_camera",
        "camera0_rgb": "camera0",
        "observation.images.left.rgb": "left.rgb",
        "observation/image_0": "image_0",
    }
    assert key_choice.camera_names(source_of(""), list(expected)) == expected


def test_an_exports_note_decides_while_it_fits():
    action = VectorSpec(names=("x", "y"), low=(-1, -1), high=(1, 1))
    cameras = {"@z_image": "z_image", "@goal_image": "goal"}
    note = Exported(
        cameras={names(key)[0]: name for key, name in cameras.items()},
        state_key=None,
        action_key="action",
        state=VectorSpec(names=()),
        action=action,
        control_dt=1 / 29.97,
    )
    source = source_of("action:2 executed_action:2 @goal_image:camera @z_image:camera", exported=note, rate=33)
    choice = key_choice.choose(source, {})
    assert (choice.rate, key_choice.doubts(source, {})) == (29.97, {})
    assert list(key_choice.camera_names(source, choice.cameras).values()) == ["z_image", "goal"]
    assert key_choice.vector_spec(source, choice.action) == action
    assert key_choice.vector_spec(source, ["executed_action"]).low is None
    source.keys["action"] = Key("vector", 3)
    assert key_choice.vector_spec(source, ["action"]).names == ("action_0", "action_1", "action_2")
