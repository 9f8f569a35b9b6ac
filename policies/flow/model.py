"""A trained flow policy, ready to plan."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from policies.base import Chunks, Model, Observations
from policies.checkpoint import CheckpointInfo
from policies.flow import weights
from policies.flow.entry import FlowConfig
from policies.flow.matching import build_network, sample_chunks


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

    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        shape = (self.horizon, self.specs.action.size)
        noise = np.stack([np.random.default_rng(key).standard_normal(shape, np.float32) for key in noise_keys])
        chunks, prefix_z = jax.device_get(self._sample(self._params, self._transforms.batch(observations), noise))
        return Chunks(self._transforms.action.restore(chunks), prefix_z)
