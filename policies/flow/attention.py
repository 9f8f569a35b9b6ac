"""The π0.5-shaped network: a transformer prefix, and a narrower expert that attends to it layer by layer.

Prefix tokens see only each other, so their keys and values are computed once per chunk.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from policies.flow.entry import FlowConfig
from policies.flow.layers import (
    TIME_FEATURES,
    FeedForward,
    Prefix,
    PromptAndState,
    centre_pixels,
    masked_mean,
    time_features,
    to_patches,
)
from policies.transforms import Transforms

KeysAndValues = tuple[jax.Array, jax.Array]  # each (batch, tokens, heads, head width)

_MASKED = -1e9


def _positions(count: int, width: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(0.5 * jax.random.normal(rngs.params(), (count, width)))


def _rms_norm(tokens: jax.Array) -> jax.Array:
    return tokens * jax.lax.rsqrt(jnp.mean(tokens**2, -1, keepdims=True) + 1e-6)


class Projections(nnx.Module):
    """One stream's way into and out of the attention that both streams share."""

    def __init__(self, width: int, config: FlowConfig, rngs: nnx.Rngs) -> None:
        head_width = config.width // config.heads
        self.qkv = nnx.LinearGeneral(width, (3, config.heads, head_width), rngs=rngs)
        self.out = nnx.LinearGeneral((config.heads, head_width), width, axis=(-2, -1), rngs=rngs)

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        queries, keys, values = jnp.unstack(self.qkv(tokens), axis=-3)
        return queries * queries.shape[-1] ** -0.5, keys, values


class PrefixBlock(nnx.Module):
    def __init__(self, config: FlowConfig, rngs: nnx.Rngs) -> None:
        self.attention = Projections(config.width, config, rngs)
        self.feed_forward = FeedForward(config.width, 4 * config.width, rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, KeysAndValues]:
        queries, keys, values = self.attention(_rms_norm(tokens))
        logits = jnp.where(mask[:, None, None], jnp.einsum("bqhd,bkhd->bhqk", queries, keys), _MASKED)
        tokens += self.attention.out(jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), values))
        return tokens + self.feed_forward(_rms_norm(tokens)), (keys, values)


class ExpertBlock(nnx.Module):
    """Flow time sets the scale and shift of its norms. Axis n counts the draws of noise, which stay independent."""

    def __init__(self, config: FlowConfig, rngs: nnx.Rngs) -> None:
        width = config.expert_width
        self.modulation = nnx.Linear(width, 4 * width, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.attention = Projections(width, config, rngs)
        self.feed_forward = FeedForward(width, 4 * width, rngs)

    def __call__(self, tokens: jax.Array, time: jax.Array, prefix: KeysAndValues, mask: jax.Array) -> jax.Array:
        scale_1, shift_1, scale_2, shift_2 = jnp.split(self.modulation(time)[:, :, None], 4, -1)
        queries, keys, values = self.attention(_rms_norm(tokens) * (1 + scale_1) + shift_1)
        to_prefix = jnp.where(mask[:, None, None, None], jnp.einsum("bnqhd,bkhd->bnhqk", queries, prefix[0]), _MASKED)
        to_chunk = jnp.einsum("bnqhd,bnkhd->bnhqk", queries, keys)
        weights = jax.nn.softmax(jnp.concatenate([to_prefix, to_chunk], -1))
        on_prefix, on_chunk = jnp.split(weights, [mask.shape[1]], -1)
        from_prefix = jnp.einsum("bnhqk,bkhd->bnqhd", on_prefix, prefix[1])
        from_chunk = jnp.einsum("bnhqk,bnkhd->bnqhd", on_chunk, values)
        tokens += self.attention.out(from_prefix + from_chunk)
        return tokens + self.feed_forward(_rms_norm(tokens) * (1 + scale_2) + shift_2)


class AttentionNetwork(nnx.Module):
    def __init__(self, config: FlowConfig, transforms: Transforms, rngs: nnx.Rngs) -> None:
        binned, action_size = config.state_encoding == "bins", len(transforms.action.q01)
        image_tokens = len(transforms.cameras) * (config.image_size // config.patch_size) ** 2
        other_tokens = transforms.tokenizer.length + (len(transforms.state.q01) if binned else 1)
        self.patch_size, self.image_tokens = config.patch_size, image_tokens
        self.patches = nnx.Linear(3 * config.patch_size**2, config.width, rngs=rngs)
        self.embed = PromptAndState(transforms, config.width, binned, rngs)
        self.prefix_positions = _positions(image_tokens + other_tokens, config.width, rngs)
        self.prefix_blocks = nnx.List([PrefixBlock(config, rngs) for _ in range(config.depth)])
        # The expert reads each block's input. This gives it the last block's output too, so that block is trained.
        self.summary = nnx.Linear(config.width, config.expert_width, rngs=rngs)
        self.noisy_in = nnx.Linear(action_size, config.expert_width, rngs=rngs)
        self.chunk_positions = _positions(config.horizon, config.expert_width, rngs)
        self.time_in = nnx.Linear(TIME_FEATURES, config.expert_width, rngs=rngs)
        self.expert_blocks = nnx.List([ExpertBlock(config, rngs) for _ in range(config.depth)])
        self.out = nnx.Linear(config.expert_width, action_size, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def encode(self, inputs: dict[str, jax.Array]) -> Prefix:
        images = inputs["images"]
        patches = to_patches(images.reshape(len(images) * images.shape[1], *images.shape[2:]), self.patch_size)
        pictures = self.patches(centre_pixels(patches.reshape(len(images), self.image_tokens, patches.shape[-1])))
        words, word_mask, state = self.embed(inputs)
        tokens = jnp.concatenate([pictures, state, words], 1) + self.prefix_positions[...]
        mask = jnp.pad(word_mask, ((0, 0), (tokens.shape[1] - words.shape[1], 0)), constant_values=True)
        layers = []
        for block in self.prefix_blocks:
            tokens, keys_and_values = block(tokens, mask)
            layers.append(keys_and_values)
        return Prefix(masked_mean(_rms_norm(tokens), mask), (layers, mask))

    def denoise(self, prefix: Prefix, noisy: jax.Array, time: jax.Array) -> jax.Array:
        """noisy (batch, draws, horizon, size) and time (batch, draws) → the estimated clean chunks."""
        layers, mask = prefix.memory
        tokens = self.noisy_in(noisy * (1 - time[..., None, None])) + self.chunk_positions[...]
        tokens += self.summary(prefix.z)[:, None, None]
        time_embedding = nnx.silu(self.time_in(time_features(time)))
        for block, keys_and_values in zip(self.expert_blocks, layers, strict=True):
            tokens = block(tokens, time_embedding, keys_and_values, mask)
        return self.out(_rms_norm(tokens))
