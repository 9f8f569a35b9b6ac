"""Guesses the cameras, state, action and prompt from a source's keys, and says where another reading is plausible."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from episodes.formats.key_names import Role, is_observed, role, says, short
from episodes.formats.sources import Source

LARGEST_STATE_PART = 64  # larger vectors are embeddings or point clouds

_WHOLE_STATES = ("state", "robot_state", "proprio", "robot_obs", "obs", "observation", "observations")
_ARM_PARTS = ("eef_pos", "eef_quat", "eef_rot_axis_angle", "gripper_qpos", "gripper_width")
_ARMS = [f"robot{arm}_{part}" for arm in (0, 1) for part in _ARM_PARTS]
# The first of these whose first key is there is the state. LIBERO's is the one that OpenPI trains on.
_STATES = (
    ["state"],
    ["robot_state"],
    ["ee_pos", "ee_ori", "gripper_states"],
    _ARMS,
    ["proprio"],
    ["qpos"],
    ["robot_obs"],
    ["base_pose_tool_reached", "gripper_closed"],
    ["clip_function_input/base_pose_tool_reached", "gripper_closed"],
    ["present/xyz", "present/axis_angle", "present/sensed_close"],
    ["obs"],
    ["observation"],
    ["observations"],
)
_BODY_PARTS = ("grippers?|fingers?|hands?", "base(?! (pose tool|to))", "head", "torso|waist", "left", "right")
_OBJECT_STATES = ("env_state", "object", "environment_state")  # of any size

_ACTION_PART = re.compile(r"^(actions?|action_dict|joint_action)[./]")
# Likewise, in the orders that Octo and OpenVLA give to Open X-Embodiment's maps.
_ACTIONS = (
    ["world_vector", "rotation_delta", "gripper_closedness_action"],
    ["rel_actions_world"],
    ["future/xyz_residual[0]", "future/axis_angle_residual[0]", "future/target_close[0]"],
    ["future/xyz_residual", "future/axis_angle_residual", "future/target_close"],
    ["tcp_base", "gripper"],
    ["vector"],  # RoboTwin's, which repeats its other parts
)
_SECOND_ACTION = re.compile(r"(executed|label)_actions?")  # of an export of noisy data

_PROMPTS = ("language_instruction", "natural_language_instruction", "language", "prompt", "instruction", "task")
_PROMPT_WORDS = "language|lang|instructions?|prompts?|task description|caption"
_NO_VIEW = {
    "depths?(?! cam(era)? (rgb|colou?r))|disparity": "its name says that it is depth",
    "segmentations?|segs?|semantics?|masks?|flow|normals|normal$": "its name says that it is computed from frames",
    "goal": "its name says that it shows the goal",
    "^next": Role.LATER.value,
}


@dataclass(frozen=True)
class Guess:
    keys: Sequence[str] = ()
    doubt: str = ""  # whole sentences, if another reading is plausible


def cameras(source: Source) -> Guess:
    present = [name for name, key in source.keys.items() if key.kind == "camera"]
    if source.exported and set(source.exported.cameras) == set(present):
        return Guess(list(source.exported.cameras))
    reasons = {name: reason for name in present if (reason := why_no_camera(source, name))}
    reasons |= {name: reason for name, reason in source.unreadable.items() if is_picture_shaped(source, name)}
    doubt = " ".join(f"{name} is not imported as a camera, because {reason}." for name, reason in reasons.items())
    return Guess([name for name in present if name not in reasons], doubt)


def why_no_camera(source: Source, name: str) -> str:
    if not source.keys[name].common:
        return "most episodes lack it"
    return next((reason for words, reason in _NO_VIEW.items() if says(name, words)), "")


def is_picture_shaped(source: Source, name: str) -> bool:
    if name in source.keys:
        return source.keys[name].kind == "camera"
    return says(source.unreadable[name], "pictures?|depth|segmentation|normals|videos?|frames?")


def state(source: Source, *, with_cameras: bool) -> Guess:
    vectors = _of_kind(source, "vector")
    if source.exported and source.exported.state_key in (None, *vectors):
        return Guess([source.exported.state_key] if source.exported.state_key else [])
    observed = [name for name in vectors if is_observed(name)]
    # Unless the group of observations says something of the robot, the state lies among the other keys.
    grouped = any(role(name) in (Role.ROBOT, Role.UNKNOWN) for name in observed)
    pool = [name for name in vectors if name in _WHOLE_STATES or (not grouped and name != source.sim_state_key)]
    by_short = {short(name): name for name in (*pool, *observed)}
    roles = {
        name: role(name)
        for name in vectors
        if name in by_short.values() and source.keys[name].size <= LARGEST_STATE_PART
    }

    def having(*wanted: Role) -> list[str]:
        return [name for name, found in roles.items() if found in wanted]

    own, doubt = _first_present(_STATES, by_short), ""
    if not own and with_cameras:
        own, unknown = _joints_first(having(Role.ROBOT)), having(Role.UNKNOWN)
        if unknown and not own and grouped:
            own, doubt = unknown, f"The state is {_listed(unknown)}, which may describe objects and not the robot."
        elif unknown:
            doubt = f"The state is {_listed(own) or 'empty'}, without {_listed(unknown)}, which may describe the robot."
    elif not own:
        own = _joints_first(having(Role.ROBOT, Role.UNKNOWN))
    if own and (rivals := _not_covered(source, own)):
        doubt = f"{doubt or f'The state is {_listed(own)}.'} It lacks {_listed(rivals)}, which may describe the robot."
    if not with_cameras:
        own += [by_short[name] for name in _OBJECT_STATES if name in by_short] + having(Role.OBJECT, Role.GOAL)
    if not own and not (with_cameras and any(map(is_observed, source.keys))):
        own = [name for name in vectors if name == source.sim_state_key]
        own = own or [name for name in vectors if role(name) is Role.SIMULATOR and not with_cameras]
        if own:
            doubt = f"The state is {_listed(own)}, which may be a simulator's state that a policy cannot observe."
    if not own and not doubt:
        rivals = _not_covered(source, own)
        why = f"without {_listed(rivals)}, which may describe" if rivals else "since no key seems to describe"
        doubt = f"The state is empty, {why} the robot."
    return Guess(list(dict.fromkeys(own)), doubt)


def action(source: Source) -> Guess:
    vectors = _of_kind(source, "vector")
    if source.exported and source.exported.action_key in vectors:
        return Guess([source.exported.action_key])
    candidates = [name for name in vectors if is_action(name)]
    parts = {_ACTION_PART.sub("", name): name for name in candidates if _ACTION_PART.match(name)}
    chosen = [name for name in vectors if name in ("action", "actions")][:1] or _first_present(_ACTIONS, parts)
    if chosen and chosen[0].endswith("world_vector") and not any(says(name, "gripper") for name in chosen):
        chosen += [name for name in parts.values() if says(name, "gripper")][:1]  # each lab names it differently
    sentences = []
    if not chosen:
        chosen = _arm_first(_one_control_mode(list(parts.values()) or candidates))
        if len(chosen) > 1:
            sentences.append(f"The action joins {_listed(chosen)}. The source does not say that this is their order.")
    if not chosen and "robot0_eef_rot_axis_angle" in vectors:
        chosen = [name for name in _ARMS if name in vectors]
        sentences.append(f"The source has no action, so as in UMI it is the gripper's own pose: {_listed(chosen)}.")
    for name in chosen:
        if sum(side > 1 for side in source.keys[name].shape) > 1:
            sentences.append(
                f"Each row of {name} has the shape {source.keys[name].shape}, and is flattened into one action. "
                "That is wrong if it is a chunk of actions or a whole episode."
            )
    unused = [name for name in candidates if name not in chosen and not _SECOND_ACTION.fullmatch(name)]
    if unused:
        verb = "is" if len(unused) == 1 else "are"
        taken = "" if sentences or chosen in (["action"], ["actions"]) else f", which is taken from {_listed(chosen)}"
        sentences.append(f"{_listed(unused)} {verb} unused, and may belong in the action{taken}.")
    return Guess(chosen, " ".join(sentences))


def is_action(name: str) -> bool:
    if _ACTION_PART.match(name):
        return role(name) not in (Role.OUTCOME, Role.BOOKKEEPING) and not says(name, "robot state")
    return role(name) is Role.ACTION


def prompt(source: Source) -> Guess:
    if source.prompt_key is not None:
        return Guess([source.prompt_key])
    texts = _of_kind(source, "text")
    usual = [name for wanted in _PROMPTS for name in texts if name.rpartition("/")[2] == wanted]
    candidates = list(dict.fromkeys([*usual, *(name for name in texts if says(name, _PROMPT_WORDS))]))
    candidates.sort(key=lambda name: name.endswith("/task"))  # in an episode's metadata, that is the task's name
    others = [name for name in candidates[1:] if not name.endswith("/task")]
    if others and not source.exported:
        return Guess(candidates[:1], f"The prompt is from {candidates[0]}, and {_listed(others)} may hold one too.")
    return Guess(candidates[:1])


def _of_kind(source: Source, kind: str) -> list[str]:
    return [name for name, key in source.keys.items() if key.kind == kind and key.common]


def _first_present(orders: Iterable[list[str]], by_short: dict[str, str]) -> list[str]:
    order = next((order for order in orders if order[0] in by_short), [])
    return [by_short[name] for name in order if name in by_short]


def _not_covered(source: Source, own: list[str]) -> list[str]:
    """The robot's other keys that may say something which the state does not."""
    others = [name for name in _of_kind(source, "vector") if name not in (*own, source.sim_state_key)]
    small = [name for name in others if source.keys[name].size <= LARGEST_STATE_PART and not is_action(name)]
    # A single key does not say what it holds. Several say which parts they cover, in one form or another.
    covered = [_body_part(name) for name in own if len(own) > 1]
    robots = [name for name in small if role(name) is Role.ROBOT and _may_be_a_state(name)]
    return [name for name in robots if _body_part(name) not in covered]


def _body_part(name: str) -> list[bool]:
    """Equal for two keys of one part, such as an arm's joints and its pose."""
    return [says(name, words) for words in _BODY_PARTS]


def _may_be_a_state(name: str) -> bool:
    """Velocities and forces are extras beside a state."""
    return not says(name, "q?vel|velocity|velocities|dq|efforts?|torques?|forces?|wrench")


def _joints_first(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: not name.endswith("/qpos"))


def _one_control_mode(names: list[str]) -> list[str]:
    """Some recorders store one command in several forms, such as joint_position beside joint_velocity."""
    forms = (("velocity", "position"), ("vel", "pos"), ("cartesian", "joint"), ("abs", "rel"), ("target_", ""))

    def has_twin(name: str) -> bool:
        return any(dropped in name and name.replace(dropped, kept) in names for dropped, kept in forms)

    return [name for name in names if not has_twin(name)]


def _arm_first(names: list[str]) -> list[str]:
    """Translation, rotation and gripper, arm by arm. An order that is not alphabetical is the author's, and stays."""
    if names != sorted(names) or not all("/" in name or "." not in name for name in names):
        return names
    rotation = "rot|rotation|ori|orientation|quat|quaternion|euler|rpy|angle|angular"

    def place(name: str) -> tuple[object, ...]:
        arm = says(name, "^(actions? )?base"), says(name, "right|r"), re.findall(r"(?:robot|arm|pose)_?([0-9]+)", name)
        return *arm, says(name, "grippers?|grasp|grip"), says(name, rotation)

    return sorted(names, key=place)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
