"""In OpenPI's virtualenv, with none of Rollyard's code: what OpenPI itself makes of a checkpoint and a request."""

import sys
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from openpi import transforms
from openpi.models import model as models
from openpi.models import pi0
from openpi.policies import libero_policy, policy_config
from openpi.serving.websocket_policy_server import WebsocketPolicyServer
from openpi.training import config as configs

checkpoint, case, port = sys.argv[1], dict(np.load(sys.argv[2])), int(sys.argv[3])
debug = configs.get_config("debug_pi05")
steps = transforms.Group([libero_policy.LiberoInputs(debug.model.model_type)], [libero_policy.LiberoOutputs()])
data = configs.SimpleDataConfig(repo_id="rollyard/dataset", data_transforms=lambda _: steps)
config = replace(debug, model=replace(debug.model, action_horizon=len(case["noise"])), data=data)
policy = policy_config.create_trained_policy(config, checkpoint)
request = {f"observation/{name}": case[name] for name in ("image", "wrist_image", "state")}
request["prompt"] = str(case["prompt"])
actions = policy.infer(dict(request), noise=case["noise"])["actions"]

inputs = policy._input_transform(dict(request))
batch = {
    k: {s: jnp.array(x)[None] for s, x in v.items()} if isinstance(v, dict) else jnp.array(v)[None]
    for k, v in inputs.items()
}
tokens, mask, causal = policy._model.embed_prefix(models.Observation.from_dict(batch))
(outputs, _), _ = policy._model.PaliGemma.llm(
    [tokens, None], mask=pi0.make_attn_mask(mask, causal), positions=jnp.cumsum(mask, axis=1) - 1
)
np.savez(sys.argv[2], actions=actions, outputs=np.asarray(outputs[0], np.float32), mask=np.asarray(mask[0]))

policy._output_transform = transforms.compose(
    [policy._output_transform, lambda out: {"actions": out["actions"][:, :4]}]
)
print("serving", flush=True)
WebsocketPolicyServer(policy, "127.0.0.1", port).serve_forever()
