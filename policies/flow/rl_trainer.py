"""The flow policy under GRPO. Each denoising step becomes a Gaussian, and the chain is stored.

Scoring a stored chain again needs no sampling, so under unchanged weights it gives the same log-probability.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy.stats import norm

from policies.checkpoint import CheckpointInfo
from policies.flow import weights
from policies.flow.entry import FlowConfig
from policies.flow.layers import Prefix
from policies.flow.matching import Network
from policies.flow.whitening import whitened
from policies.reinforcement.contract import Rows, StochasticChunks, Tuning
from rollyard.devices import require_jax_device

_STATE = "tuning_state"  # raw weights and optimiser, to resume
_WARM_UP_STEPS = 10  # before momentum has built up, steps are at their longest


class FlowRLTrainer(StochasticChunks):
    """A draw is the chain (steps + 1, horizon, size), from the noise to the chunk."""

    def __init__(self, folder: Path, info: CheckpointInfo, tuning: Tuning) -> None:
        require_jax_device()
        config = FlowConfig.model_validate(info.config)
        self._shape = (config.denoising_steps + 1, info.horizon, info.specs.action.size)
        graph, params = weights.load_network(folder, config, info.transforms)
        params = jax.device_put(params)
        rate = optax.linear_schedule(tuning.learning_rate / _WARM_UP_STEPS, tuning.learning_rate, _WARM_UP_STEPS)
        optimiser = whitened(rate)
        self._state = {"params": params, "average": params, "moments": optimiser.init(params), "steps": jnp.zeros(())}
        network = partial(nnx.merge, graph)

        def score(params: Any, inputs: Any, chains: jax.Array) -> jax.Array:
            return _chain_log_probs(network(params), inputs, chains, tuning.noise)

        def ascend(state: dict[str, Any], inputs: Any, chains: jax.Array, pull: jax.Array) -> dict[str, Any]:
            gradients = jax.grad(lambda at: -jnp.sum(pull * score(at, inputs, chains)))(state["params"])
            changes, moments = optimiser.update(gradients, state["moments"])
            params = optax.apply_updates(state["params"], changes)
            # Updates are mostly noise, which averaging cancels. Step n weighs about n², so the start fades.
            average = optax.incremental_update(params, state["average"], 3 / (state["steps"] + 3))
            return {"params": params, "average": average, "moments": moments, "steps": state["steps"] + 1}

        self._sample = _compiled(lambda params, inputs, noise: _sample(network(params), inputs, noise, tuning.noise))
        self._score, self._ascend = _compiled(score), _compiled(ascend)

    def explore(self, inputs: Rows, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        noise = random.standard_normal((len(inputs["state"]), *self._shape), np.float32)
        chains, log_probs = jax.device_get(self._sample(self._state["params"], inputs, noise))
        return chains[:, -1], chains, log_probs

    def log_probs(self, inputs: Rows, draws: np.ndarray) -> np.ndarray:
        return np.asarray(self._score(self._state["params"], inputs, draws))

    def ascend(self, inputs: Rows, draws: np.ndarray, weights: np.ndarray) -> None:
        self._state = self._ascend(self._state, inputs, draws, weights)

    def save(self, folder: Path) -> None:
        weights.save_state(folder, _STATE, jax.device_get(self._state))

    def resume(self, folder: Path) -> None:
        self._state = jax.device_put(weights.restore_state(folder, _STATE, self._state))


def _compiled(function: Callable[..., Any]) -> Any:
    """A GPU multiplies in TF32 by default, which rounds one sample and a minibatch too differently for the ratio."""

    def in_full_precision(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return jax.jit(in_full_precision)


def _step(
    network: Network, prefix: Prefix, noisy: jax.Array, done: jax.Array, steps: int, last_std: float
) -> tuple[jax.Array, jax.Array]:
    """noisy (batch, n, horizon, size), each after `done` (n,) steps → mean and std of the steps that follow.

    A step swaps part of the noise that it estimates for fresh noise, so each time keeps the noise level that the
    network was trained on. With none fresh it is the Euler step. The last has no noise left, and only adds.
    """
    time = 1 - done / steps
    clean = network.denoise(prefix, noisy, jnp.broadcast_to(time, noisy.shape[:2]))
    time, later = time[:, None, None], time[:, None, None] - 1 / steps
    fresh = jnp.where(done[:, None, None] == steps - 1, last_std, later * min(1, steps * last_std))
    kept = jnp.sqrt(jnp.maximum(later**2 - fresh**2, 0))
    return (1 - later) * clean + kept * (noisy - (1 - time) * clean) / time, fresh


def _sample(network: Network, inputs: Any, noise: jax.Array, last_std: float) -> tuple[jax.Array, jax.Array]:
    prefix, steps, chain, log_probs = network.encode(inputs), noise.shape[1] - 1, [noise[:, :1]], []
    for done in range(steps):
        mean, std = _step(network, prefix, chain[-1], jnp.array([done]), steps, last_std)
        chain.append(mean + std * noise[:, done + 1, None])
        log_probs.append(norm.logpdf(chain[-1], mean, std))
    return jnp.concatenate(chain, 1), jnp.concatenate(log_probs, 1).sum((1, 3))


def _chain_log_probs(network: Network, inputs: Any, chains: jax.Array, last_std: float) -> jax.Array:
    steps = chains.shape[1] - 1
    means, stds = _step(network, network.encode(inputs), chains[:, :-1], jnp.arange(steps), steps, last_std)
    return norm.logpdf(chains[:, 1:], means, stds).sum((1, 3))
