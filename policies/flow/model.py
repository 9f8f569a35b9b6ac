"""A trained flow policy, ready to plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from policies.base import Chunks, Model, Observations
from policies.checkpoint import CheckpointInfo
from policies.flow import weights
from policies.flow.entry import FlowConfig
from policies.flow.matching import build_network, guide_weights, sample_chunks
from rollyard.policy.observation import Guide


class FlowModel(Model):
    takes_guide = True

    def __init__(self, folder: Path, info: CheckpointInfo) -> None:
        config = FlowConfig.model_validate(info.config)
        self.specs, self.horizon, self.execute = info.specs, info.horizon, info.execute
        self._transforms = info.transforms
        graph, shapes = nnx.split(nnx.eval_shape(lambda: build_network(config, info.transforms, seed=0)))
        self._params = jax.device_put(weights.restore_tree(folder / weights.PARAMS, nnx.to_pure_dict(shapes)))
        # One compiled function always computes both, so asking for the latent cannot change an action.
        self._sample = jax.jit(
            lambda params, inputs, noise, guide: sample_chunks(
                nnx.merge(graph, params), inputs, noise, config.denoising_steps, guide
            )
        )

    def infer(self, observations: Observations, noise_keys: Sequence[int], *, latents: bool) -> Chunks:
        return self._chunks(observations, noise_keys, None)

    def _infer_guided(self, observations: Observations, noise_keys: Sequence[int], guide: Guide) -> Chunks:
        target = np.zeros((self.horizon, self.specs.action.size), np.float32)
        target[: len(guide.remainder)] = self._transforms.action.normalise(guide.remainder)
        weights = guide_weights(self.horizon, len(guide.remainder), guide.delay)
        return self._chunks(
            observations, noise_keys, {"target": target, "weights": weights, "strength": np.float32(guide.strength)}
        )

    def _chunks(self, observations: Observations, noise_keys: Sequence[int], guide: dict[str, Any] | None) -> Chunks:
        shape = (self.horizon, self.specs.action.size)
        noise = np.stack([np.random.default_rng(key).standard_normal(shape, np.float32) for key in noise_keys])
        chunks, prefix_z = jax.device_get(
            self._sample(self._params, self._transforms.batch(observations), noise, guide)
        )
        return Chunks(self._transforms.action.restore(chunks), prefix_z)
