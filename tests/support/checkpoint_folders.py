"""External tools' checkpoints as files, with stand-ins for the weights."""

import json

import numpy as np
from safetensors.numpy import save

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 123456789\n".encode()
NORMALISER = "policy_preprocessor_step_3_normalizer_processor.safetensors"
LEROBOT = {
    "config.json": b'{"type": "act"}',
    "model.safetensors": b"weights",
    "policy_preprocessor.json": json.dumps({"steps": [{"config": {}}, {"state_file": NORMALISER}]}).encode(),
    "policy_postprocessor.json": b'{"steps": []}',
    NORMALISER: save({"action.min": np.float32([-1]), "action.max": np.float32([1])}),
}


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def at_steps(files, *steps):
    """As a LeRobot experiment holds them."""
    return {f"checkpoints/{step:06}/pretrained_model/{name}": files[name] for step in steps for name in files}
