"""A trained flow policy, ready to plan."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from policies.base import Chunk, Model, Observation
from policies.checkpoint import CheckpointInfo
from policies.flow import weights
from policies.flow.entry import FlowConfig
from policies.flow.matching import build_network, sample_chunks
from policies.serving.openpi import PREFIX_Z


class FlowModel(Model):
    def __init__(self, folder: Path, info: CheckpointInfo) -> None:
        config = FlowConfig.model_validate(info.config)
        self.specs, self.horizon, self.execute = info.specs, info.horizon, info.execute
        self._transforms = info.transforms
        graph, shapes = nnx.split(nnx.eval_shape(lambda: build_network(config, info.transforms, seed=0)))
        self._params = jax.device_put(weights.restore_tree(folder / weights.PARAMS, nnx.to_pure_dict(shapes)))
        # One compiled function always computes both, so asking for the latent cannot change an action.
        self._sample = jax.jit(
            lambda params, inputs, noise: sample_chunks(nnx.merge(graph, params), inputs, noise, config.denoising_steps)
        )

    def plan(self, observation: Observation, noise_key: int, *, latents: bool = False) -> Chunk:
        inputs = {name: value[None] for name, value in self._transforms.inputs(observation).items()}
        noise = np.random.default_rng(noise_key).standard_normal((1, self.horizon, self.specs.action.size), np.float32)
        chunks, prefix_z = jax.device_get(self._sample(self._params, inputs, noise))
        return Chunk(self._transforms.action.restore(chunks[0]), {PREFIX_Z: prefix_z[0]} if latents else {})
