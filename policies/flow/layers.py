"""Pieces that both architectures use."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from policies.transforms import PADDING_TOKEN, Transforms

STATE_BINS = 256
TIME_FEATURES = 16


class Prefix(NamedTuple):
    """An observation, encoded once for all denoising steps."""

    z: jax.Array  # (batch, width): the mask-weighted mean of the prefix's output tokens
    memory: Any  # whatever else the expert reads


def masked_mean(tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """(batch, tokens, width) and (batch, tokens) → (batch, width)."""
    weights = mask[..., None].astype(tokens.dtype)
    return (tokens * weights).sum(1) / jnp.maximum(weights.sum(1), 1)


def to_patches(grid: jax.Array, size: int) -> jax.Array:
    """(batch, h, w, c) → (batch, h/size, w/size, size²·c).

    A Linear on this is a strided convolution, and twice as fast on a CPU as XLA's own.
    """
    batch, height, width, channels = grid.shape
    cells = grid.reshape(batch, height // size, size, width // size, size, channels)
    return cells.transpose(0, 1, 3, 2, 4, 5).reshape(batch, height // size, width // size, size * size * channels)


def centre_pixels(pixels: jax.Array) -> jax.Array:
    return pixels.astype(jnp.float32) / 64 - 1.75


def time_features(time: jax.Array) -> jax.Array:
    """(…) → (…, TIME_FEATURES): sinusoids with periods from 0.25 to 4."""
    angles = 2 * np.pi * time[..., None] / np.geomspace(0.25, 4.0, TIME_FEATURES // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def state_bins(state: jax.Array) -> jax.Array:
    """256 equal bins over [−1, 1]; values outside fall into the end bins."""
    return jnp.clip(jnp.floor((state + 1) / 2 * STATE_BINS), 0, STATE_BINS - 1).astype(jnp.int32)


class PromptAndState(nnx.Module):
    """Embeds the prompt's words, and the state as one continuous token or a binned token per dimension."""

    def __init__(self, transforms: Transforms, width: int, binned: bool, rngs: nnx.Rngs) -> None:
        state_size = len(transforms.state.q01)
        self.binned = binned
        self.words = nnx.Embed(transforms.tokenizer.size, width, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        if binned:
            # Each bin starts out close to its neighbours, so that bins which are rare in the data still mean something.
            centres = jnp.linspace(-1, 1, STATE_BINS)[None, :, None]
            self.bins = nnx.Param(centres * jax.random.normal(rngs.params(), (state_size, 1, width)))
        else:
            self.state = nnx.Linear(max(state_size, 1), width, rngs=rngs)  # data without state feed it a zero

    def __call__(self, inputs: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Word tokens (batch, words, width), their mask, and state tokens (batch, 1 or size, width)."""
        state = inputs["state"]
        if self.binned:
            state_tokens = self.bins[...][jnp.arange(state.shape[1]), state_bins(state)]
        else:
            state_tokens = self.state(state if state.shape[1] else jnp.zeros((len(state), 1), state.dtype))[:, None]
        return self.words(inputs["tokens"]), inputs["tokens"] != PADDING_TOKEN, state_tokens


class FeedForward(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        return self.down(nnx.silu(self.up(features)))
