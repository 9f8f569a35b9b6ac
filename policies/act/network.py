"""An encoder over cameras, state and prompt, and a decoder with one query for each step of the chunk."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from policies.act.entry import ActConfig
from policies.checkpoint import CheckpointError, CheckpointInfo
from policies.transforms import PADDING_TOKEN, Transforms

WEIGHTS = "weights.safetensors"


def tensors(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(values, device=device) for name, values in arrays.items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise CheckpointError(f"The weights do not fit the checkpoint's own config: {error}") from error


class CameraStem(nn.Module):
    """A token per camera: where each feature is strongest. That needs fewer demonstrations than a flattened map."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for place, (before, after) in enumerate(pairwise((3, *channels))):
            layers += [nn.Conv2d(before, after, 3, 2 if place < 2 else 1, 1), nn.GroupNorm(4, after), nn.ReLU()]
        self.convolutions = nn.Sequential(*layers[:-1])
        self.project = nn.Linear(3 * channels[-1], width)

    def forward(self, frames: Tensor) -> Tensor:
        """(batch, side, side, 3) uint8 → (batch, width)."""
        maps = self.convolutions(frames.permute(0, 3, 1, 2) / 127.5 - 1)
        weights = (2 * maps).flatten(2).softmax(2).view_as(maps)
        places = torch.linspace(-1, 1, maps.shape[2], device=maps.device)
        return self.project(torch.cat([weights.sum(2) @ places, weights.sum(3) @ places, maps.mean((2, 3))], 1))


class ChunkTransformer(nn.Module):
    def __init__(self, config: ActConfig, transforms: Transforms) -> None:
        super().__init__()
        width, cameras = config.width, len(transforms.cameras)
        self.stems = nn.ModuleList(CameraStem(config.channels, width) for _ in range(cameras))
        self.state = nn.Linear(len(transforms.state.q01) + 1, width)  # with a constant, for robots without a state
        self.words = nn.Embedding(transforms.tokenizer.size, width)
        nn.init.normal_(self.words.weight, std=0.2)  # as faint as the other tokens
        self.places = nn.Parameter(0.02 * torch.randn(cameras + 1 + transforms.tokenizer.length, width))
        self.queries = nn.Parameter(0.2 * torch.randn(config.horizon, width))
        shape: dict[str, Any] = {"dim_feedforward": 2 * width, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.encoder = nn.ModuleList(
            nn.TransformerEncoderLayer(width, config.heads, **shape) for _ in range(config.encoder_depth)
        )
        self.decoder = nn.ModuleList(
            nn.TransformerDecoderLayer(width, config.heads, **shape) for _ in range(config.decoder_depth)
        )
        self.memory_norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(transforms.action.q01)))

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Normalised chunks (batch, horizon, size), and prefix_z (batch, width)."""
        seen = [stem(inputs["images"][:, camera]) for camera, stem in enumerate(self.stems)]
        seen.append(self.state(nn.functional.pad(inputs["state"], (0, 1), value=1.0)))
        tokens = torch.cat([torch.stack(seen, 1), self.words(inputs["tokens"])], 1) + self.places
        padding = nn.functional.pad(inputs["tokens"] == PADDING_TOKEN, (len(seen), 0))
        for layer in self.encoder:
            tokens = layer(tokens, src_key_padding_mask=padding)
        memory, present = self.memory_norm(tokens), ~padding[..., None]
        prefix_z = (memory * present).sum(1) / present.sum(1)
        steps = self.queries + prefix_z[:, None]
        for layer in self.decoder:
            steps = layer(steps, memory, memory_key_padding_mask=padding)
        return self.head(steps), prefix_z


def load_network(folder: Path, info: CheckpointInfo) -> ChunkTransformer:
    network = ChunkTransformer(ActConfig.model_validate(info.config), info.transforms)
    load_weights(network, read_tensors(folder / WEIGHTS))
    return network
