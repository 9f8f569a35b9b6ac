"""Serves an OpenPI checkpoint from OpenPI's own virtualenv, with our noise key and with prefix_z."""

import argparse
import importlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from openpi.models import model as models
from openpi.models.pi0 import Pi0, make_attn_mask

from rollyard import devices
from rollyard.policy import openpi, websocket_server
from rollyard.policy.external import ExternalInfo
from rollyard.policy.observation import Observation
from rollyard.shims import serving
from rollyard.shims.openpi_runs import OPENPI_CONFIGS, named_config, servable

_IMAGE_SIZE = 224  # every model's


class Shim:
    """Keeps nothing between requests, so all connections share one."""

    def __init__(self, policy: Any, model_config: Any) -> None:
        self._policy = policy
        self._noise_shape = (model_config.action_horizon, model_config.action_dim)
        model = policy._model
        self._takes_noise = "noise" in inspect.signature(model.sample_actions).parameters
        self._pool = _prefix_pooler(model) if isinstance(model, Pi0) else None
        self._no_latents = "" if self._pool else f"Only π0 and π0.5 in JAX give it, and this is {type(model).__name__}."

    def metadata(self) -> dict[str, Any]:
        capabilities = {"horizon": self._noise_shape[0], "no_latents": self._no_latents}
        return {**self._policy.metadata, openpi.ROLLYARD: capabilities}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        random = np.random.default_rng(websocket_server.noise_key(request))
        noise = random.standard_normal(self._noise_shape, np.float32)
        options = request.pop(openpi.ROLLYARD, None) or {}
        if hasattr(self._policy, "_rng"):  # a model that takes no noise would depend on all the earlier requests
            self._policy._rng = jax.random.key(int(random.integers(2**31)))
        reply = self._policy.infer(request, **({"noise": noise} if self._takes_noise else {}))
        # Added last: the output transforms would drop it, or scale it like an action.
        if self._pool and options.get(openpi.LATENTS):
            inputs = self._policy._input_transform(jax.tree.map(lambda value: value, request))
            batch = jax.tree.map(lambda value: jnp.asarray(value)[None], inputs)
            reply[openpi.PREFIX_Z] = np.asarray(self._pool(models.Observation.from_dict(batch))[0])
        return reply


def _blank_requests(info: ExternalInfo, *, in_torch: bool) -> Iterator[dict[str, Any]]:
    """The transforms resize and pad them, so the model is compiled for the shapes of any real request."""
    mapping = info.mapping.fitted(info.specs) if info.specs else info.mapping
    if info.specs:
        size = info.specs.state.size
    elif info.statistics and info.statistics.state and not all(part.size for part in mapping.state):
        size = len(info.statistics.state.low)
    else:
        size = sum(part.size or 0 for part in mapping.state)
    images = dict.fromkeys(mapping.camera_names, np.zeros((_IMAGE_SIZE, _IMAGE_SIZE, 3), np.uint8))
    for _ in range(2 if in_torch else 1):  # torch records its CUDA graphs in the second call
        request = mapping.pack(Observation(0, "warm up", np.zeros(size, np.float32), images))
        yield request | {openpi.ROLLYARD: {openpi.LATENTS: True}}


def _prefix_pooler(model: Any) -> Callable[[Any], jax.Array]:
    """The mean of the prefix's output tokens, without padding or blank cameras. It costs a second prefix pass."""
    graph, weights = nnx.split(model)

    @jax.jit
    def pool(weights: Any, observation: Any) -> jax.Array:
        merged = nnx.merge(graph, weights)
        tokens, present, causal = merged.embed_prefix(models.preprocess_observation(None, observation, train=False))
        (outputs, _), _ = merged.PaliGemma.llm(
            [tokens, None], mask=make_attn_mask(present, causal), positions=present.cumsum(1) - 1
        )
        return outputs.astype(jnp.float32).mean(1, where=present[..., None])

    return lambda observation: pool(weights, observation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("job", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--configs", help="a fork's module with get_config; its checkpoints keep their named config")
    parser.add_argument("--loader", default="openpi.policies.policy_config", help="module with create_trained_policy")
    args = parser.parse_args()
    info = ExternalInfo.model_validate_json(args.job.read_bytes())
    if in_torch := (args.checkpoint / "model.safetensors").exists():  # as OpenPI itself decides
        devices.torch_device(repeatable=True)
    else:
        devices.require_jax_device(repeatable=True)
    if info.trained_here and not args.configs:
        from rollyard.shims.openpi_config import train_config  # a fork may lack what this imports

        config = train_config(info)
    else:
        config = servable(named_config(args.configs or OPENPI_CONFIGS, info.config["config"]))
    shim = Shim(importlib.import_module(args.loader).create_trained_policy(config, args.checkpoint), config.model)
    serving.warm_up(shim, _blank_requests(info, in_torch=in_torch))
    serving.serve(lambda: shim, args.port)


if __name__ == "__main__":
    main()
