"""What a key's name says about its values, at any depth and in any format."""

import re
import unicodedata
from collections.abc import Sequence
from enum import Enum

_OBSERVED = re.compile(r"^(obs|observations?)[./](images?[./])?")


class Role(Enum):
    """Each value completes a sentence on why such a key is not in a guessed state."""

    OUTCOME = "it is a reward, an outcome or an episode's boundary"
    BOOKKEEPING = "it is a time, an index, an annotation or other bookkeeping"
    LATER = "it belongs to a later step"
    EMBEDDING = "it is an embedding or tokens"
    CALIBRATION = "it is a camera's parameter"
    SCAN = "it is depth, a mask or a point cloud"
    SETUP = "it describes how the episode was set up"
    ACTION = "it looks like an action"
    PREVIOUS_ACTION = "it is a previous action or a command, which a policy would learn to copy"
    SIMULATOR = "it is the simulator's own state"
    GOAL = "it describes the goal, and with cameras the state is the robot's own"
    OBJECT = "it describes objects, and with cameras the state is the robot's own"
    ROBOT = "other keys hold the robot's state"
    UNKNOWN = "its name does not say that it describes the robot"


# The first that matches whole words of the name decides.
_WORDS = {
    Role.OUTCOME: "success(es|ful)?|succeeded|fail(ed|ure)?|rewards?|returns?|discounts?|dones?|terminals?|timeouts?"
    "|terminated?|terminations?|truncated|truncations?|is (first|last)"
    "|score|solved|completed?|completion|progress|subtask|(goal|target) reached|at goal|placed",
    Role.LATER: "^next|next (obs|observations?|states?)",
    Role.EMBEDDING: "embeddings?|embeds?|emb|tokens?|latents?|features?|language|instruction",
    Role.CALIBRATION: "intrinsics?|extrinsics?|cam2world|cam2base|calibration|sensor params?|(cam|camera)s?"
    "( [a-z0-9]+)? (params?|pos|pose|position|quat|matrix|info|type)",
    Role.BOOKKEEPING: "times?|timestamps?|timesteps?|(^|(frame|episode|task|step|house) )index$|idx|ids?|steps?|stage"
    "|len|(sequence|episode) length|is pad|valid|validity|annotation|^metadata|datagen|seed|latency|stamps?"
    "|^t$|ts$|actions? (mask|mode|type)|intervention|autonomous",
    Role.SCAN: "depths?|segmentation|seg|masks?|point ?clouds?|pcd|points|voxels?|flow|audio",
    Role.SETUP: "initial|init|start|demo end|bounds?|src|(orientation|positions) box",
    Role.PREVIOUS_ACTION: "(prev|previous|last|past)( [a-z]+)* (actions?|act|commands?|torques?)",
    Role.ACTION: "actions?|act|commands?|commanded|cmd|ctrl|controller|desired(?! goal)|leader|master"
    "|target (qpos|qvel|joints?|gripper|eef?|tcp|cartesian)|(joints?|gripper|effector|eef?|tcp)( pos)? targets?",
    Role.SIMULATOR: "^(env|sim|ground truth) states|^sim state|^states (articulation|rigid object|deformable object)",
    Role.GOAL: "goals?|targets?|to go",
    Role.OBJECT: "objects?|objs?|(env|environment|scene) (state|obs)|cubes?(?: ?[a-z])?|blocks?|box|balls?|pegs?|nuts?"
    "|bowl|mug|cup|door|drawer|handle|actors?|keypoints?|contacts|grasped|(eef?|tcp|gripper|hand|robot) to"
    "|(?<!base )(?<!world )to (eef?|tcp|gripper|hand|robot)",
    Role.ROBOT: "robots?|agent|proprio[a-z]*|joints?|qpos|qvel|q|dq|eef?|tcp|effector|endeffector|endpose|tool"
    "|grippers?|fingers?|hands?|arms?|wrist|head|torso|waist|^base|cartesian|follower|puppet|^states?"
    "|efforts?|torques?|forces?|wrench"
    "|^(pose?|position|xyz|orientation|rot|quat|yaw|velocity)( (l|r|left|right))?$",
}
_PATTERNS = {role: re.compile(rf"\b(?:{pattern})\b") for role, pattern in _WORDS.items()}


def is_observed(key: str) -> bool:
    return bool(_OBSERVED.match(key))


def short(key: str) -> str:
    """Without the group of observations that holds it."""
    return _OBSERVED.sub("", key)


def says(text: str, pattern: str) -> bool:
    """Whether a name has these whole words, however it joins them."""
    return bool(re.search(rf"\b(?:{pattern})\b", _words(text)))


def role(key: str) -> Role:
    words = _words(short(key))
    found = next((role for role, pattern in _PATTERNS.items() if pattern.search(words)), Role.UNKNOWN)
    return Role.PREVIOUS_ACTION if found is Role.ACTION and is_observed(key) else found


def camera_names(keys: Sequence[str]) -> dict[str, str]:
    """Key → a name that can be a file's: obs/agentview_image becomes agentview."""
    names: dict[str, str] = {}
    for key in keys:
        plain = unicodedata.normalize("NFKD", _camera_part(key))
        stem = re.sub(r"[^\w.-]+", "_", plain.encode("ascii", "ignore").decode()).strip("_.-")[:80] or "camera"
        taken = {name.lower() for name in names.values()}  # some file systems ignore case
        candidates = (stem, *(f"{stem}_{number}" for number in range(2, len(keys) + 2)))
        names[key] = next(name for name in candidates if name.lower() not in taken)
    return names


def _camera_part(key: str) -> str:
    if grouped := re.search(r"(?:^|/)(?:sensor_data|sensors|images?|cameras)/([^/]+)(?:/(?:rgb|bgr|color))?$", key):
        key = grouped[1]
    return re.sub(r"_(image|rgb)$|(?<=camera)/rgb$", "", short(key))


def _words(name: str) -> str:
    """robot0_eefPos → robot 0 eef pos"""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return " ".join(re.findall(r"cam2[a-z]+|[^\W\d_]+|\d+", spaced))
