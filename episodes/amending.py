"""Copies a recording with another rate or other prompts. No frame is decoded."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import av

from episodes.formats.importing import task_name
from episodes.kept_frames import retime
from episodes.quality_flags import content_hash
from episodes.recorder import write_info
from rollyard.recording import INFO_FILE, EpisodeInfo, Recording, RecordingError

_EARLIER = "corrected_from"  # in `source`: the datasets that earlier copies of the recording were made for


def amended_info(info: EpisodeInfo, control_dt: float, prompts: Mapping[str, str], made_for: str) -> EpisodeInfo | None:
    """None if nothing changes. `made_for` names the dataset that this recording was written for."""
    assert info.specs is not None

    def new(text: str) -> str:
        return prompts.get(text.replace("\0", ""), text)

    specs = info.specs.model_copy(update={"control_dt": control_dt})
    prompt, later = new(info.prompt), {step: new(text) for step, text in info.prompts.items()}
    if (specs, prompt, later) == (info.specs, info.prompt, info.prompts):
        return None
    earlier = info.source.get(_EARLIER)
    datasets = [*(earlier if isinstance(earlier, list) else ()), made_for]
    # An import names a task after its prompt, or else after the dataset. A simulator's task is part of the key.
    named_after = [name] if (name := task_name(info.prompt)) else datasets
    follows = prompt != info.prompt and info.key is None and info.task in named_after
    changes = {"specs": specs, "prompt": prompt, "prompts": later, "source": info.source | {_EARLIER: datasets}}
    return info.model_copy(update=changes | {"task": task_name(prompt) if follows else info.task})


def write_amended(original: Recording, info: EpisodeInfo, target: Path) -> EpisodeInfo:
    """Returns `info` with its new content hash."""
    assert info.specs is not None
    old_dt, new_dt = original.specs.control_dt, info.specs.control_dt
    digest = content_hash(info.prompt, original.states, original.actions)
    for file in filter(Path.is_file, original.folder.rglob("*")):
        if (name := file.relative_to(original.folder)) == Path(INFO_FILE):
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".mp4" and old_dt != new_dt:
            try:
                retime(file, target / name, old_dt, new_dt)
            except (ValueError, av.FFmpegError) as error:
                raise RecordingError(f"Cannot change the rate of {file}: {error}") from error
        else:
            _share(file, target / name)
    return write_info(target, info.model_copy(update={"content_hash": digest}))


def _share(file: Path, target: Path) -> None:
    """Stored files never change, so a hard link is as good as a copy."""
    try:
        os.link(file, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(file, target)
