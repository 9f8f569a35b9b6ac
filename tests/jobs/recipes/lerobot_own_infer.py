"""CHECKPOINT CASE: LeRobot's own chunk for the observation in an .npz file, written over that file."""

import sys

import numpy as np
import torch
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

folder, file = sys.argv[1:]
case, policy = dict(np.load(file)), ACTPolicy.from_pretrained(folder).eval()
before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
batch = {key: torch.tensor(value) for key, value in case.items()}
batch = {key: each.permute(2, 0, 1) / 255 if each.ndim == 3 else each for key, each in batch.items()}
with torch.no_grad():
    np.savez(file, chunk=after(policy.predict_action_chunk(before(batch)))[0].numpy())
