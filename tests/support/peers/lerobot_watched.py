"""Makes a small ACT checkpoint, runs lerobot-eval, or runs Rollyard's shim: `make`, `evaluate` or `serve`.

The network is replaced by one that saves each batch that reaches it, and always answers with the same chunk.
"""

import itertools
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

ACTConfig.empty_cameras = 0  # the mark of SmolVLA and π0, whose features need not have the size of the frames


def make(folder, settings):
    cameras, renamed, state, size, execute = json.loads(settings)
    inputs = {key: PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for key in cameras}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (state,))
    config = ACTConfig(
        input_features=inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (size,))},
        chunk_size=50,
        n_action_steps=execute,
        device="cpu",
        pretrained_backbone_weights=None,
        dim_model=16,
        n_heads=2,
        dim_feedforward=16,
        n_encoder_layers=1,
        use_vae=False,
    )
    shapes = dict.fromkeys(cameras, (3, 1, 1)) | {"observation.state": (state,), "action": (size,)}
    statistics = {key: {"mean": torch.zeros(shape), "std": torch.full(shape, 0.5)} for key, shape in shapes.items()}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    next(step for step in before.steps if hasattr(step, "rename_map")).rename_map = renamed
    for part in (ACTPolicy(config), before, after):
        part.save_pretrained(folder)


def watch(folder, chunk):
    numbers = itertools.count()

    def predict(policy, batch, **options):
        seen = {key: value.numpy() for key, value in batch.items() if key.startswith("observation.")}
        np.savez(Path(folder, f"seen-{next(numbers):05}"), task=np.array(batch["task"]), **seen)
        return torch.from_numpy(np.load(chunk))[None] * 2  # which the statistics halve again

    Path(folder).mkdir(exist_ok=True)
    ACTPolicy.predict_action_chunk = predict


def evaluate(folder, chunk, simulator, execute, *arguments):
    import watching

    watch(folder, chunk)
    episodes = getattr(watching, simulator)(int(execute))
    from lerobot.scripts import lerobot_eval

    sys.argv[1:] = arguments
    with mock.patch.object(lerobot_eval, "write_video", lambda *_: None):
        lerobot_eval.main()
    episodes.save(Path(folder, "states.npz"))


def serve(folder, chunk, shim, *arguments):
    watch(folder, chunk)
    sys.argv[1:] = arguments
    runpy.run_module(shim, run_name="__main__")


{"make": make, "evaluate": evaluate, "serve": serve}[sys.argv[1]](*sys.argv[2:])
