"""The CPU-sized network: a convolutional stem per camera, and MLPs for the prefix and the expert."""

import jax
import jax.numpy as jnp
from flax import nnx

from policies.flow.entry import FlowConfig
from policies.flow.layers import FeedForward, Prefix, PromptAndState, centre_pixels, masked_mean, to_patches
from policies.transforms import Transforms

_TOKEN_WIDTH = 128
_PATCH_FEATURES = 48
_CHANNELS = 32


class Stem(nnx.Module):
    """One token per frame, from strided convolutions. The last map is flattened, not pooled, to keep positions."""

    def __init__(self, config: FlowConfig, rngs: nnx.Rngs) -> None:
        self.patch_size = config.patch_size
        last_cells = (config.image_size // config.patch_size // 4) ** 2
        self.patches = nnx.Linear(3 * config.patch_size**2, _PATCH_FEATURES, rngs=rngs)
        self.narrow = nnx.Linear(_PATCH_FEATURES, _CHANNELS, rngs=rngs)
        self.halve = nnx.List([nnx.Linear(4 * _CHANNELS, _CHANNELS, rngs=rngs) for _ in range(2)])
        self.token = nnx.Linear(last_cells * _CHANNELS, _TOKEN_WIDTH, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        grid = nnx.relu(self.patches(centre_pixels(to_patches(pixels, self.patch_size))))
        grid = nnx.relu(self.narrow(grid))
        for layer in self.halve:
            grid = nnx.relu(layer(to_patches(grid, 2)))
        return self.token(grid.reshape(len(grid), -1))


class Residual(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.layers = FeedForward(width, width, rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        return features + self.layers(self.norm(features))


class MlpNetwork(nnx.Module):
    """The prefix is fused into a single output token, which is therefore also `prefix_z`."""

    def __init__(self, config: FlowConfig, transforms: Transforms, rngs: nnx.Rngs) -> None:
        if config.width != config.expert_width:
            raise ValueError("The MLP architecture needs width and expert_width to be equal")
        chunk_values = config.horizon * len(transforms.action.q01)
        self.stems = nnx.List([Stem(config, rngs) for _ in transforms.cameras])
        self.embed = PromptAndState(transforms, _TOKEN_WIDTH, config.state_encoding == "bins", rngs)
        self.fuse = nnx.Linear((len(transforms.cameras) + 2) * _TOKEN_WIDTH, config.width, rngs=rngs)
        self.mix = Residual(config.width, rngs)
        self.noisy_in = nnx.Linear(chunk_values + 1, config.width, rngs=rngs)
        self.blocks = nnx.List([Residual(config.width, rngs) for _ in range(config.depth)])
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.out = nnx.Linear(config.width, chunk_values, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def encode(self, inputs: dict[str, jax.Array]) -> Prefix:
        words, word_mask, state = self.embed(inputs)
        frames = [stem(inputs["images"][:, camera]) for camera, stem in enumerate(self.stems)]
        tokens = jnp.concatenate([*frames, masked_mean(words, word_mask), state.mean(1)], -1)
        return Prefix(self.mix(self.fuse(tokens)), None)

    def denoise(self, prefix: Prefix, noisy: jax.Array, time: jax.Array) -> jax.Array:
        """noisy (batch, draws, horizon, size) and time (batch, draws) → the estimated clean chunks."""
        time = time[..., None]
        signal = noisy.reshape(*noisy.shape[:2], -1) * (1 - time)  # pure noise, at time 1, tells nothing
        features = prefix.z[:, None] + 0.5 * self.noisy_in(jnp.concatenate([signal, time], -1))
        for block in self.blocks:
            features = block(features)
        return self.out(self.norm(features)).reshape(noisy.shape)
