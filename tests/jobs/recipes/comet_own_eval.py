"""In openpi-comet's virtualenv, with none of Rollyard's code: what its scripts/serve_b1k.py answers, given noise."""

import json
import sys
from types import SimpleNamespace

import numpy as np
from behavior_stand_in import observation
from openpi.policies.policy_config import create_trained_policy
from openpi.shared.eval_b1k_wrapper import B1KPolicyWrapper
from openpi.training.config import get_config

checkpoint, noise, steps = sys.argv[1], iter(np.load(sys.argv[2])), int(sys.argv[3])
policy = create_trained_policy(get_config("pi05_b1k-base"), checkpoint)
seeded = SimpleNamespace(infer=lambda request: policy.infer(request, noise=next(noise)))
wrapper = B1KPolicyWrapper(seeded, "turning_on_radio", control_mode="receeding_horizon", max_len=32)
print(json.dumps([wrapper.act(observation(step, batched=False))[0].tolist() for step in range(steps)]))
