"""The head's network: a light MLP, or a transformer with a token for each input and each action of the chunk."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from policies.act.network import CameraStem
from policies.correction.info import CorrectionInfo


class HeadNetwork(nn.Module):
    """Takes normalised `state`, `chunk`, `mask`, `latent`, `offset` and `images`. Untrained, it corrects nothing."""

    latent_mean: Tensor
    latent_deviation: Tensor

    def __init__(self, info: CorrectionInfo) -> None:
        super().__init__()
        config, self._horizon = info.config, info.base.horizon
        width, action, latent = config.width, info.specs.action.size, info.base.latent_width
        self._latent_dropout = config.latent_dropout
        self.register_buffer("latent_mean", torch.zeros(latent))
        self.register_buffer("latent_deviation", torch.ones(latent))
        self.stems = nn.ModuleList(CameraStem(config.channels, width) for _ in info.cameras)
        self.now = nn.Linear(info.specs.state.size + action + 3, width)  # the state, the base's action, the offset
        self.latent = nn.Linear(latent, width) if latent else None
        self._attends = config.architecture == "transformer"
        if self._attends:
            self.chunk = nn.Linear(action + 1, width)
            self.places = nn.Parameter(0.02 * torch.randn(1 + bool(latent) + len(info.cameras) + self._horizon, width))
            self.layers = nn.ModuleList(
                nn.TransformerEncoderLayer(width, config.heads, 2 * width, 0.0, batch_first=True, norm_first=True)
                for _ in range(config.depth)
            )
        else:
            self.chunk = nn.Linear(self._horizon * action, width)
            self.layers = nn.ModuleList(
                nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width)) for _ in range(config.depth)
            )
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, action)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        chunk, offset = inputs["chunk"] * inputs["mask"][..., None], inputs["offset"]
        base_action = chunk.take_along_dim(offset[:, None, None], 1)[:, 0]
        share = offset[:, None] / self._horizon
        phase = [torch.sin(2 * math.pi * share), torch.cos(2 * math.pi * share), share]
        tokens = [self.now(torch.cat([inputs["state"], base_action, *phase], 1))]
        if self.latent is not None:
            latent = (inputs["latent"] - self.latent_mean) / self.latent_deviation
            tokens.append(self.latent(nn.functional.dropout(latent, self._latent_dropout, self.training)))
        tokens += [stem(inputs["images"][:, place]) for place, stem in enumerate(self.stems)]
        mixed = self._attend(tokens, chunk, offset, inputs["mask"]) if self._attends else self._add_up(tokens, chunk)
        return self.out(self.norm(mixed))

    def _attend(self, tokens: list[Tensor], chunk: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        ahead = (torch.arange(self._horizon, device=chunk.device) - offset[:, None]) / self._horizon
        rows = self.chunk(torch.cat([chunk, ahead[..., None]], 2))
        sequence = torch.cat([torch.stack(tokens, 1), rows], 1) + self.places
        for layer in self.layers:
            sequence = layer(sequence, src_key_padding_mask=nn.functional.pad(~mask, (len(tokens), 0)))
        return sequence[:, 0]

    def _add_up(self, tokens: list[Tensor], chunk: Tensor) -> Tensor:
        features = sum(tokens, self.chunk(chunk.flatten(1)))
        for layer in self.layers:
            features = features + layer(features)
        return features
