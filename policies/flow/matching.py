"""Flow matching over action chunks. Time 1 is noise and time 0 is the clean chunk.

The network estimates the clean chunk a from x = t·ε + (1 − t)·a; the velocity is then (x − a) / t.
A narrow network learns that faster than the velocity itself, which must carry the noise through.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from policies.flow.attention import AttentionNetwork
from policies.flow.entry import FlowConfig
from policies.flow.mlp import MlpNetwork
from policies.transforms import Transforms

Network = MlpNetwork | AttentionNetwork


def build_network(config: FlowConfig, transforms: Transforms, seed: int) -> Network:
    architecture = MlpNetwork if config.architecture == "mlp" else AttentionNetwork
    return architecture(config, transforms, nnx.Rngs(seed))


def with_noise(batch: dict[str, jax.Array], key: jax.Array, draws: int) -> dict[str, jax.Array]:
    """Adds `time` (batch, draws) and `noise` (batch, draws, horizon, size)."""
    samples, *chunk = batch["actions"].shape
    time_key, noise_key = jax.random.split(key)
    # Beta(1.5, 1), by inversion: more weight on the noisy end, where the observation matters most.
    time = 0.001 + 0.999 * jax.random.uniform(time_key, (samples, draws)) ** (1 / 1.5)
    return {**batch, "time": time, "noise": jax.random.normal(noise_key, (samples, draws, *chunk))}


def flow_loss(network: Network, batch: dict[str, jax.Array]) -> jax.Array:
    """The mean squared error on a batch from `with_noise`."""
    clean, time = batch["actions"][:, None], batch["time"]
    noisy = clean + time[..., None, None] * (batch["noise"] - clean)
    return jnp.mean((network.denoise(network.encode(batch), noisy, time) - clean) ** 2)


def guide_weights(horizon: int, remaining: int, delay: int) -> np.ndarray:
    """How much each action must agree with the previous chunk: wholly during the delay, then less, down to its end."""
    closeness = np.clip((remaining - np.arange(horizon)) / (remaining - delay + 1), 0, 1)
    return (closeness * np.expm1(closeness) / np.expm1(1)).astype(np.float32)


def sample_chunks(
    network: Network,
    inputs: dict[str, jax.Array],
    noise: jax.Array,
    steps: int,
    guide: dict[str, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Euler steps from noise (batch, horizon, size). Returns the normalised chunks and prefix_z.

    A `guide` has a normalised `target` (horizon, size), its `weights` (horizon,) and the greatest `strength`.
    """
    prefix = network.encode(inputs)

    def euler_step(done: jax.Array, chunks: jax.Array) -> jax.Array:
        time = 1 - done / steps

        def denoise(noisy: jax.Array) -> jax.Array:
            return network.denoise(prefix, noisy, jnp.full(noisy.shape[:2], time))

        if guide is None:
            return chunks - (chunks - denoise(chunks)) / time / steps
        clean, pull_back = jax.vjp(denoise, chunks)
        (pull,) = pull_back(guide["weights"][:, None] * (guide["target"] - clean))
        gain = jnp.minimum(guide["strength"], (time**2 + (1 - time) ** 2) / (time * (1 - time)))
        return chunks + ((clean - chunks) / time + gain * pull) / steps

    return jax.lax.fori_loop(0, steps, euler_step, noise[:, None])[:, 0], prefix.z
