"""The flow-matching policy as the registry sees it. Imports no JAX."""

from typing import Literal

from policies.registry import BackendEntry, ModelConfig, Preset


class FlowConfig(ModelConfig):
    architecture: Literal["mlp", "attention"]
    patch_size: int  # pixels per side of what the stem sees as one cell
    width: int  # of the prefix, and so of prefix_z
    depth: int
    expert_width: int
    heads: int = 4  # attention only
    state_encoding: Literal["continuous", "bins"] = "continuous"
    denoising_steps: int = 4
    # The prefix costs most, so training denoises several draws of noise for each one it encodes.
    draws_per_prefix: int = 4
    ema_decay: float = 0.99


ENTRY = BackendEntry(
    loader="policies.flow.model:FlowModel",
    trainer="policies.flow.learner:train",
    distributed=True,
    guidable=True,
    package="jax",
    tuner="policies.flow.rl_trainer:FlowRLTrainer",
    tuning_rate=5e-4,  # its whitened optimiser bears far longer steps than Adam
    presets={
        "tiny": Preset(
            "Convolutional stem and MLP expert on 64-pixel frames. Minutes on two CPU cores.",
            FlowConfig(architecture="mlp", image_size=64, patch_size=4, width=256, depth=2, expert_width=256),
            steps=3000,
            batch_size=48,
            learning_rate=2e-3,
        ),
        "small": Preset(
            "Transformer prefix and attending expert on 64-pixel frames. Slow but possible on a CPU.",
            FlowConfig(architecture="attention", image_size=64, patch_size=8, width=96, depth=2, expert_width=64),
            steps=10_000,
            batch_size=32,
            learning_rate=1e-3,
        ),
        "base": Preset(
            "A 12-layer transformer on 224-pixel frames, with state as 256-bin tokens. Needs a GPU.",
            FlowConfig(
                architecture="attention",
                image_size=224,
                patch_size=16,
                width=768,
                depth=12,
                expert_width=384,
                heads=12,
                state_encoding="bins",
                denoising_steps=10,
                ema_decay=0.999,
            ),
            steps=50_000,
            batch_size=64,
            learning_rate=2e-4,
        ),
    },
)
