"""What a residual head is, and what its checkpoint says. Imports no torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from policies.checkpoint import FORMAT_VERSION
from policies.transforms import QuantileScale
from rollyard.specs import Frozen, Specs

_BYTES_HASHED = 2**20  # of each file of a base, which may have gigabytes


class HeadConfig(Frozen):
    architecture: Literal["mlp", "transformer"]
    width: int
    depth: int
    heads: int = 4  # transformer only
    image_size: int = 32
    channels: tuple[int, ...] = (16, 32, 32)  # of each camera's stem
    latent_dropout: float = 0.5  # a latent tells episodes apart, so a head would learn them by heart


@dataclass(frozen=True)
class HeadPreset:
    config: HeadConfig
    steps: int
    batch_size: int
    learning_rate: float


PRESETS = {
    "light": HeadPreset(HeadConfig(architecture="mlp", width=256, depth=2), 4000, 128, 2e-3),
    "transformer": HeadPreset(HeadConfig(architecture="transformer", width=96, depth=2, image_size=64), 4000, 64, 1e-3),
}


class Base(Frozen):
    """The one policy that a head corrects."""

    name: str
    identity: str  # of its files; empty for a server
    horizon: PositiveInt
    latent_width: int  # 0 if the head takes no latent
    probe: tuple[float, ...] = ()  # a server's latent for a blank observation, which is all that tells it from another


class CorrectionInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    backend: Literal["correction"] = "correction"
    config: HeadConfig
    base: Base
    specs: Specs  # with the base's cameras
    cameras: tuple[int, ...]  # the places among those that the head looks at
    state: QuantileScale
    action: QuantileScale
    step: int = 0
    parameters: int = 0
    metrics: dict[str, float] = {}
    lineage: dict[str, Any] = {}


def identity_of(checkpoint: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(each for each in checkpoint.rglob("*") if each.is_file()):
        with file.open("rb") as opened:
            digest.update(f"{file.relative_to(checkpoint)} {file.stat().st_size}".encode() + opened.read(_BYTES_HASHED))
    return digest.hexdigest()[:32]
