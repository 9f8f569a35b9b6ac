"""A trained flow policy, ready for inference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from policies.base import Chunks, Model, Observations
from policies.checkpoint import CheckpointInfo
from policies.flow.entry import FlowConfig
from policies.flow.matching import guide_weights, sample_chunks
from policies.flow.weights import load_network
from rollyard.devices import require_jax_device
from rollyard.policy.observation import Guide


class FlowModel(Model):
    takes_guide = True

    def __init__(self, folder: Path, info: CheckpointInfo) -> None:
        require_jax_device()
        config = FlowConfig.model_validate(info.config)
        self.specs, self.horizon, self.execute = info.specs, info.horizon, info.execute
        self._transforms = info.transforms
        graph, params = load_network(folder, config, info.transforms)
        self._params = jax.device_put(params)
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
        arrays = {"target": target, "weights": weights, "strength": np.float32(guide.strength)}
        return self._chunks(observations, noise_keys, arrays)

    def _chunks(self, observations: Observations, noise_keys: Sequence[int], guide: dict[str, Any] | None) -> Chunks:
        shape = (self.horizon, self.specs.action.size)
        noise = np.stack([np.random.default_rng(key).standard_normal(shape, np.float32) for key in noise_keys])
        inputs = self._transforms.batch(observations)
        chunks, prefix_z = jax.device_get(self._sample(self._params, inputs, noise, guide))
        return Chunks(self._transforms.action.restore(chunks), prefix_z)
