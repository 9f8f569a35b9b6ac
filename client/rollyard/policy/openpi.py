"""Names in the OpenPI protocol, and Rollyard's additions to it. See docs/protocols.md."""

from collections.abc import Sequence

STATE, PROMPT, ACTIONS = "observation/state", "prompt", "actions"
SERVER_TIMING, POLICY_TIMING, INFER_MS = "server_timing", "policy_timing", "infer_ms"
PREFIX_Z, LOG_PROB = "prefix_z", "log_prob"

# One field, in the server metadata and in requests. External servers never get it.
ROLLYARD = "rollyard"
NOISE_KEY, LATENTS, STEP, GUIDE = "noise_key", "latents", "step", "guide"
EARLIER = "earlier"  # for a policy with a history: the observations of the steps just before, oldest first
ACTION_NAMES = "action_names"  # at step 0. choice_0, choice_1… mean a discrete space, whose actions are one-hot

# In requests to a Python policy.
IMAGES, RESET = "images", "reset"


def choice_count(action_names: Sequence[str]) -> int | None:
    """None unless the action space is discrete."""
    return len(action_names) if tuple(action_names[:2]) == ("choice_0", "choice_1") else None
