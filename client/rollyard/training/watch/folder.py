"""Finds the checkpoints and the TensorBoard files in a training's folder."""

import hashlib
import os
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|msgpack|eqx|onnx|keras|pth\.tar|weights\.h5)$")
_ANYTHING = re.compile(r"\.(bin|npz|pkl|pickle|zip|h5)$")  # which need a telling name too
_TELLING = re.compile(r"model|policy|agent|actor|ckpt|checkpoint|weights|params|last|best|final", re.IGNORECASE)
_NO_WEIGHTS = re.compile(
    r"optim|scheduler|scaler|(?<![a-z])rng|buffer|normali[sz]e|dataset|training_args", re.IGNORECASE
)
_UNFINISHED = re.compile(r"^\.|(?<![a-z])(tmp|temp|part|partial|incomplete)(?![a-z])", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(
    r"\d+|(.*[-_])?(checkpoint|ckpt|step|iter|iteration|epoch|model)[-_=]?\d+k?|(last|latest|best|final)([-_]\w+)?",
    re.IGNORECASE,
)
_OTHER_TOOLS = {"wandb", "__pycache__", "site-packages"}
_NUMBER = r"(?<!\d)(?<!\d\.)(\d+)(k(?![a-z]))?(?!\d|\.\d)"
_STEP_IN_NAME = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:steps?|iter|iteration|updates?)[-_=]?{_NUMBER}",
        rf"{_NUMBER}[-_]?steps",
        rf"(?:epoch|checkpoint|ckpt|model)[-_=.]?{_NUMBER}",
        rf"(?:^|(?<!seed)(?<!rank)[-_]){_NUMBER}(?=\.|$)",
    )
]


@dataclass
class Contents:
    checkpoints: list[Path] = field(default_factory=list)
    event_files: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Version:
    """A checkpoint's files at one moment."""

    signature: str  # changes whenever one of them does
    written_at: float


def contents_of(root: Path, patterns: Sequence[str]) -> Contents:
    """Links are passed over, since `last` is usually one to a checkpoint that is found anyway."""
    found = Contents()
    for folder, folders, files in os.walk(root):
        found.event_files += [Path(folder, name) for name in files if "tfevents" in name and _is_event_file(name)]
        for name in [*files, *folders]:
            path = Path(folder, name)
            if path.is_symlink() or name in _OTHER_TOOLS or _UNFINISHED.search(name):
                taken = True
            elif taken := _is_checkpoint(path, path.relative_to(root), name in folders, patterns):
                found.checkpoints.append(path)
            if taken and name in folders:
                folders.remove(name)
    return found


def _is_event_file(name: str) -> bool:
    return not name.endswith((".profile-empty", ".tmp"))


def _is_checkpoint(path: Path, relative: Path, is_folder: bool, patterns: Sequence[str]) -> bool:
    if patterns:
        return any(relative.match(pattern) for pattern in patterns)
    if is_folder:  # one that holds logs or numbered checkpoints is a whole training's, such as that of the seed 0
        return bool(_CHECKPOINT_FOLDER.fullmatch(path.name)) and not any(map(_belongs_to_a_training, path.rglob("*")))
    telling = _ANYTHING.search(path.name) and _TELLING.search(path.name)
    return bool(_WEIGHTS.search(path.name) or telling) and not _NO_WEIGHTS.search(path.name)


def _belongs_to_a_training(path: Path) -> bool:
    return "tfevents" in path.name or path.name in (".hydra", "checkpoints")


def step_in(name: str) -> int | None:
    for pattern in _STEP_IN_NAME:
        if found := pattern.findall(name):
            digits, thousands = found[-1]
            return int(digits) * (1000 if thousands else 1)
    return None


def version_of(path: Path) -> Version | None:
    """None if it is gone or empty, or if it is plainly still being written."""
    with suppress(FileNotFoundError):
        files = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
        found = [(each.name, (status := each.stat()).st_size, status.st_mtime_ns) for each in files]
        if any(size for _, size, _ in found) and not any(map(_is_unfinished, files)):
            signature = hashlib.sha256(repr(found).encode()).hexdigest()[:32]
            return Version(signature, max(written for *_, written in found) / 1e9)
    return None


def _is_unfinished(file: Path) -> bool:
    """torch.save writes a zip archive, whose index comes last. A writer that stalls or is killed leaves none."""
    if not _WEIGHTS.search(file.name):
        return file.suffix in (".tmp", ".partial", ".incomplete")
    with file.open("rb") as opened:
        return opened.read(4) == b"PK\3\4" and not zipfile.is_zipfile(opened)


def content_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]:
        with file.open("rb") as opened:
            while block := opened.read(2**20):
                digest.update(block)
    return digest.hexdigest()
