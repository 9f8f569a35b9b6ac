"""The chunked transformer as the registry sees it. Imports no torch."""

from policies.registry import BackendEntry, ModelConfig, Preset


class ActConfig(ModelConfig):
    channels: tuple[int, ...]  # of the stem's convolutions, of which the first two halve the frame
    width: int  # of every token, and so of prefix_z
    heads: int
    encoder_depth: int
    decoder_depth: int


ENTRY = BackendEntry(
    loader="policies.act.model:ActModel",
    trainer="policies.act.learner:train",
    tuner="policies.act.rl_trainer:ActRLTrainer",
    package="torch",
    presets={
        "act": Preset(
            "A chunked transformer in torch, on 64-pixel frames. Deterministic. Minutes on two CPU cores.",
            ActConfig(image_size=64, channels=(16, 32, 32), width=96, heads=4, encoder_depth=2, decoder_depth=2),
            steps=3000,
            batch_size=48,
            learning_rate=1.5e-3,
        ),
    },
)
