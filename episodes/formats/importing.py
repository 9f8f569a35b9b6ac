"""Turns a source's episodes into recordings that share their specs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from episodes import kept_frames
from episodes.formats import key_choice
from episodes.formats.key_choice import Choice
from episodes.formats.sources import Source, SourceEpisode, SourceError, reading
from episodes.recorder import Recorder
from rollyard.pictures import open_picture
from rollyard.recording import EpisodeInfo, KeptFrames, frames_file, upright_rgb
from rollyard.specs import MAX_STEPS, CameraSpec, Specs

Imported = Iterator[tuple[Path, EpisodeInfo]]
Frame = TypeVar("Frame", bytes, np.ndarray)

_TASK_LENGTH = 200


class _LeftOut(Exception):
    """Says why an episode does not fit."""


class Converter:
    def __init__(self, source: Source, choice: Choice, default_task: str, specs: Specs | None = None) -> None:
        """Without `specs`, the first usable episode sets them."""
        self._source, self._choice, self._default_task, self.specs = source, choice, default_task, specs
        self._warnings, self._cameras = source.warnings, key_choice.camera_names(source, choice.cameras)
        self._kept = KeptFrames(orientation=choice.orientation, channels=choice.channels)

    def convert(self, target: Path, start: int = 0, stop: int | None = None) -> Imported:
        with closing(self._source.episodes(start, stop)) as episodes:
            for number, episode in enumerate(episodes, start):
                try:
                    yield target / f"{number:06}", self._record(episode, target / f"{number:06}")
                except _LeftOut as reason:
                    self._warnings.about(episode.label, f"Left out, for {reason}")

    def _record(self, episode: SourceEpisode, folder: Path) -> EpisodeInfo:
        actions, states = self._actions_and_states(episode)
        rewards = _per_step(episode, self._source.reward_key, len(actions))
        sim_states = _per_step(episode, self._source.sim_state_key, len(actions))
        with ExitStack() as opened:
            cameras = [_Camera(episode, key, name, len(states), opened) for key, name in self._cameras.items()]
            specs = self._shared_specs(tuple(camera.spec for camera in cameras))
            recorder = Recorder(folder, specs)
            for step, state in enumerate(states):
                sim_state = None if sim_states is None or step >= len(sim_states) else sim_states[step]
                recorder.add_observation(state, sim_state)
                for camera in cameras:
                    if (pixels := camera.next_pixels(step)) is not None:
                        upright = upright_rgb(pixels, self._choice.orientation, self._choice.channels)
                        recorder.add_frames({camera.spec.name: upright})
                if step < len(actions):
                    recorder.add_action(actions[step], reward=None if rewards is None else float(rewards[step, 0]))
            for camera in cameras:
                with reading(camera.origin):
                    if camera.keep(folder / frames_file(camera.spec.name), specs.control_dt):
                        recorder.add_kept_frames(camera.spec.name, camera.steps, self._kept)
                if len(set(camera.steps) - {len(actions)}) < len(actions):  # the final observation may lack its frame
                    self._warnings.about(episode.label, f"Some steps have no frame of {camera.key}")
        lossy = any(camera.lossy for camera in cameras)
        return recorder.finish(self._describe(episode, len(actions), lossy=lossy))

    def _actions_and_states(self, episode: SourceEpisode) -> tuple[np.ndarray, np.ndarray]:
        """The states may have one row more: the final observation."""
        actions = [self._vector(episode, key) for key in self._choice.action]
        states = [self._vector(episode, key) for key in self._choice.state]
        steps = min(map(len, (*actions, *states)))
        if not steps:
            raise _LeftOut("having no steps")
        require_length(episode.label, steps)
        if any(len(part) > steps for part in actions) or any(len(part) > steps + 1 for part in states):
            self._warnings.about(episode.label, "Cut to the shortest of its keys, which differ in length")
        rows = steps + 1 if states and all(len(part) > steps for part in states) else steps
        empty = np.zeros((rows, 0), np.float32)
        return np.hstack([part[:steps] for part in actions]), np.hstack([empty, *(part[:rows] for part in states)])

    def _vector(self, episode: SourceEpisode, key: str) -> np.ndarray:
        values, size = episode.vector(key), self._source.keys[key].size
        if values is None or values.dtype.kind not in "fiub":
            raise _LeftOut(f"having no {key}")
        if len(values) and values.shape[1] != size:
            raise _LeftOut(f"{key} having {values.shape[1]} values where most have {size}")
        with np.errstate(over="ignore"):  # what overflows is flagged as not finite
            return values.astype(np.float32)

    def _shared_specs(self, cameras: tuple[CameraSpec, ...]) -> Specs:
        control_dt, exported = 1 / self._choice.rate, self._source.exported
        if exported and math.isclose(control_dt, exported.control_dt, rel_tol=1e-9):
            control_dt = exported.control_dt  # to the last bit, or the copy would not merge with its original
        self.specs = self.specs or Specs(
            cameras=cameras,
            state=key_choice.vector_spec(self._source, self._choice.state),
            action=key_choice.vector_spec(self._source, self._choice.action),
            control_dt=control_dt,
        )
        if cameras != self.specs.cameras:
            raise _LeftOut("frames of another size than the first episode's")
        return self.specs

    def _describe(self, episode: SourceEpisode, steps: int, *, lossy: bool) -> EpisodeInfo:
        key, exported = self._choice.prompt_key, self._source.exported
        texts = episode.texts(key) if key in self._source.keys else []
        if len(texts) < steps and len(set(filter(None, texts))) > 1:
            self._warnings.about(episode.label, "Has several prompts, but not one for each step, so the first is kept")
        exact = bool(exported and not self._choice.prompt)  # in an export, a step without a text has no prompt
        first = next(iter(texts) if exact else filter(None, texts), "")
        prompt = first or self._choice.prompt
        if not prompt and not exported:
            self._warnings.about(episode.label, "Without a prompt")
        return EpisodeInfo(
            task=task_name(episode.task or prompt) or self._default_task,
            prompt=prompt,
            prompts=_changes(first, texts[:steps], exact) if len(texts) >= steps else {},
            outcome=episode.outcome,
            lossy_frames=lossy or episode.lossy or bool(exported and exported.lossy_frames and self._cameras),
            source={"format": self._source.title, "episode": episode.label, **asdict(self._choice)},
        )


class _Camera:
    """One camera of one episode. The source holds its frames as a video, as picture files, or as bare pixels."""

    def __init__(self, episode: SourceEpisode, key: str, name: str, rows: int, opened: ExitStack) -> None:
        self.key, self.origin, self.lossy, self._rows = key, f"{key} in {episode.label}", False, rows
        self.steps: list[int] = []  # that have a frame
        self._span = episode.video(key)
        self._pictures: Iterator[bytes | None] | None = None
        self._pixels: Iterator[np.ndarray | None] = iter(())
        if self._span:
            self._span = self._span.before(rows)
            self.origin, self.lossy, size = self._span.name, self._span.lossy, (self._span.height, self._span.width)
            if not self._span.steps:
                raise _LeftOut(f"having no frames of {key}")
        elif (pictures := episode.pictures(key)) is not None:
            self._pictures, first = self._peek(opened.enter_context(closing(pictures)))
            with reading(self.origin):
                size = open_picture(first).size[::-1]
        else:
            frames = episode.frames(key)
            self._pixels, pixels = self._peek(opened.enter_context(closing(frames)) if frames else iter(()))
            size = pixels.shape[:2]
        self.spec = CameraSpec(name=name, height=size[0], width=size[1])

    def next_pixels(self, step: int) -> np.ndarray | None:
        """None also if its frames are kept as they are encoded."""
        if (pixels := next(self._pixels, None)) is not None:
            if pixels.shape[:2] != (self.spec.height, self.spec.width):
                raise SourceError(f"Cannot read {self.origin}: its frames change size.")
            self.steps.append(step)
        return pixels

    def keep(self, target: Path, control_dt: float) -> bool:
        """Writes its frames, if they are encoded already."""
        if self._span:
            kept_frames.copy_span(self._span, target, control_dt)
            self.steps = list(self._span.steps.values())
        elif self._pictures:
            numbered = ((step, data) for step, data in enumerate(self._pictures) if data and step < self._rows)
            self.steps, self.lossy = kept_frames.write_pictures(numbered, target, control_dt)
        return bool(self._span or self._pictures)

    def _peek(self, frames: Iterator[Frame | None]) -> tuple[Iterator[Frame | None], Frame]:
        """The same frames, and the first that is there."""
        for absent, frame in enumerate(frames):
            if frame is not None and absent < self._rows and (len(frame) if isinstance(frame, bytes) else frame.size):
                return chain([None] * absent, [frame], frames), frame
        raise _LeftOut(f"having no frames of {self.key}")


def task_name(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())[:_TASK_LENGTH]


def require_length(label: str, steps: int) -> None:
    if steps > MAX_STEPS:
        raise SourceError(f"{label} has {steps:,} steps, and an episode may have at most {MAX_STEPS:,}. Split it.")


def _changes(prompt: str, texts: list[str], exact: bool) -> dict[int, str]:
    """Step → the prompt that takes over there. A step without a text keeps the one before it, unless `exact`."""
    changes = {}
    for step, text in enumerate(texts):
        if (text or exact) and text != prompt:
            changes[step] = prompt = text
    return changes


def _per_step(episode: SourceEpisode, key: str, rows: int) -> np.ndarray | None:
    """An optional column, or None unless it covers the whole episode."""
    values = episode.vector(key) if key else None
    return values if values is not None and len(values) >= rows and values.size else None
