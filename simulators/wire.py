"""Every name on the env wire, spelled once. docs/protocols.md gives their meaning.

The base is Positronic's env-server protocol; a client that knows only that one can drive our server.
"""

CMD = "cmd"
TASKS, RESET, STEP, CLOSE = "tasks", "reset", "step", "close"
OK, ERROR = "ok", "error"

SPEC, TOKEN, ACTION = "spec", "token", "action"
OBS, META, ROBOT_META = "obs", "meta", "robot_meta"
CONTROL_DT, DONE, SUCCESS = "control_dt", "done", "success"
NAME = "name"  # of a task record
PROMPT = "task"  # in META: the instruction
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
STATE = "state"  # in OBS
SPECS, START_HASH, CONDITIONS = "specs", "start_hash", "conditions"  # in META

# Keys of a reset token that the server itself reads, and the adapter's two common ones.
MAX_STEPS, SUCCESS_RULE = "max_steps", "success_rule"
TASK, SEED = "task", "seed"
EVER, AT_END = "ever", "at_end"
HORIZON = "horizon"  # in CONDITIONS, beside SUCCESS_RULE
