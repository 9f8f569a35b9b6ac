"""Every key of the env protocol. docs/protocols.md gives their meaning.

The base is Positronic's env-server protocol; a client that knows only that one can drive our server.
"""

KEY_VARIABLE = "ROLLYARD_ENV_KEY"  # the API key that a server demands and a client sends

CMD = "cmd"
TASKS, RESET, STEP, CLOSE = "tasks", "reset", "step", "close"
OK, ERROR = "ok", "error"

SPEC, TOKEN, ACTION = "spec", "token", "action"
OBS, META, ROBOT_META = "obs", "meta", "robot_meta"
CONTROL_DT, DONE, SUCCESS = "control_dt", "done", "success"
NAME, HORIZON_SECONDS = "name", "task_horizon_sec"  # of a task record
PROMPT = "task"  # in META: the instruction; in a frame: the one that holds from here on
SIM_STATE = "sim_state"  # in OBS: privileged

# Rollyard's extensions to requests.
OBSERVE = "observe"  # a command: look again without stepping
RENDER = "render"  # the cameras to render; absent means all
EXPERT = "expert"  # true: add EXPERT_ACTION to each frame
ACTIONS = "actions"  # in place of ACTION: several steps in one round trip

# Rollyard's extensions to replies.
FRAMES = "frames"  # the answer to ACTIONS: one frame per executed action
EXPERT_ACTION = "expert_action"
REWARD, GOAL_MET, SCORE = "reward", "goal_met", "score"
TRUTH = "truth"  # name → number: recorded, and shown to no policy
POSITIONS, EVENTS = "positions", "events"  # name → x, y, z, and what began in a step: recorded like TRUTH
STAGES = "stages"  # in META: the events that lead up to a success
STATE = "state"  # in OBS
SPECS, START_HASH, CONDITIONS = "specs", "start_hash", "conditions"  # in META

# Keys of a reset token that the server itself reads, and the adapter's two common ones.
MAX_STEPS, SUCCESS_RULE = "max_steps", "success_rule"
TASK, SEED = "task", "seed"
EVER, AT_END = "ever", "at_end"
HORIZON = "horizon"  # in CONDITIONS, beside SUCCESS_RULE
PERTURB, PERTURB_SEED = "perturb", "perturb_seed"  # in a token: factor → level, and the seed of their draws
FIXED_START = "fixed_start"  # in a token: which of the benchmark's published initial states to use, if it has any

# An arm's canonical action, in place of a vector.
ROBOT_COMMAND, TARGET_GRIP = "robot_command", "target_grip"
TYPE, MODE = "type", "mode"
CARTESIAN, CARTESIAN_DELTA = "cartesian", "cartesian_delta"
JOINT_POS, JOINT_VEL, HOLD = "joint_pos", "joint_vel", "hold"
COMMAND_FIELDS = {CARTESIAN: "pose", CARTESIAN_DELTA: "delta", JOINT_POS: "q", JOINT_VEL: "dq", HOLD: None}
NATIVE = "native"  # in configs, beside the command types: the benchmark's own action space

# In an arm's OBS, beside JOINT_POS and JOINT_VEL.
EEF_POS, EEF_QUAT, GRIP, ARM_ERROR = "eef_pos", "eef_quat", "grip", "arm_error"
